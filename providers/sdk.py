"""One model call through an official SDK: what the three APIs have in common.

The SDK finds the server, signs the request and carries it. Bodies and events go through its
`post` as plain dicts, because its typed methods spend most of their time converting them.
"""

import hashlib
import importlib
import inspect
from abc import ABC, abstractmethod
from collections.abc import AsyncGenerator, Sequence
from contextlib import aclosing, nullcontext
from typing import Any, ClassVar, NamedTuple, Protocol

from refold.agents.model import ModelError
from refold.events.errors import InvalidInput, MissingExtra
from refold.events.requests import Completion, Delta, Request
from refold.providers import failures
from refold.providers.chat_format import Json
from refold.providers.clients import Clients


class Endpoint(NamedTuple):
    host: str
    provider: str
    """Marks the parts that go back to this API at this address alone. It is stored in logs."""

    @classmethod
    def of(cls, api: str, url: Any) -> "Endpoint":
        # The path is hashed, since some gateways put a token in it.
        place = hashlib.sha256(f"{url.port}{url.path.rstrip('/')}".encode()).hexdigest()[:8]
        return cls(url.host, f"{api}@{url.host}/{place}")

    def within(self, *domains: str) -> bool:
        return any(f".{self.host}".endswith(f".{domain}") for domain in domains)


class Reply(Protocol):
    """Assembles a reply from the events of its stream."""

    def feed(self, event: Any) -> Sequence[Delta]: ...

    def complete(self) -> Completion: ...


class SdkModel(ABC):
    api: ClassVar[str]
    """What a model's name starts with."""
    _package: ClassVar[str]
    """The SDK, and the extra that installs it."""
    _client_class: ClassVar[str]
    _path: ClassVar[str]
    _options: ClassVar[Json] = {}

    def __init__(self, model: str, client: Any = None) -> None:
        if not isinstance(model, str) or not model.strip():
            raise InvalidInput(f"{type(self).__name__} needs the name of a model")
        if client is not None:
            self._check(client)
        self._model = model
        self._ready = client
        self._clients = Clients(self._make_client)

    @property
    def name(self) -> str:
        return f"{self.api}:{self._model}"

    def __repr__(self) -> str:
        return f"{type(self).__name__}({self._model!r})"

    async def stream(self, request: Request) -> AsyncGenerator[Delta | Completion, None]:
        async with (
            self._clients.borrow() if self._ready is None else nullcontext(self._ready) as client
        ):
            endpoint = Endpoint.of(self.api, client.base_url)
            body = _merged(self._body(request, endpoint), request.settings.extra or {})
            reply, stream = self._reply(endpoint), None
            try:
                stream = await client.post(
                    self._path,
                    body=body,
                    cast_to=object,
                    stream=True,
                    stream_cls=self._sdk().AsyncStream[object],
                    options={"max_retries": 0, **self._options},
                )
                async with stream, aclosing(self._events(stream)) as events:
                    async for event in events:
                        for delta in reply.feed(event):
                            yield delta
                outcome: Completion | ModelError = reply.complete()
            except Exception as error:
                outcome = self._failure(error, client, stream and stream.response)
        if isinstance(outcome, ModelError):
            raise outcome  # out here it has no context, which could show a key in a traceback
        yield outcome

    async def aclose(self) -> None:
        """Close the client that was made for this loop. A ready client is left open."""
        await self._clients.aclose()

    @abstractmethod
    def _body(self, request: Request, endpoint: Endpoint) -> Json: ...

    @abstractmethod
    def _reply(self, endpoint: Endpoint) -> Reply: ...

    def _events(self, stream: Any) -> AsyncGenerator[Any, None]:
        events: AsyncGenerator[Any, None] = aiter(stream)
        return events

    def _sdk(self) -> Any:
        try:
            return importlib.import_module(self._package)
        except ModuleNotFoundError as error:
            raise MissingExtra(self._package) from error

    def _check(self, client: object) -> None:
        given = type(client)
        ours = any(base.__module__.split(".")[0] == self._package for base in given.__mro__)
        if not ours or not inspect.iscoroutinefunction(getattr(client, "post", None)):
            raise InvalidInput(
                f"{type(self).__name__} needs an async client of the {self._package} SDK, "
                f"such as {self._client_class}, not {given.__name__}"
            )

    def _make_client(self) -> Any:
        make = getattr(self._sdk(), self._client_class)
        try:
            return make(max_retries=0)
        except Exception as error:
            # A URL that does not parse is quoted in pieces, which no mask would recognise.
            bad_url = type(error).__name__ == "InvalidURL"
            cause = f"{self._package.upper()}_BASE_URL is not a URL" if bad_url else str(error)
        raise failures.without([], ModelError(cause, code="configuration"), self.name)

    def _failure(self, error: Exception, client: Any, response: Any) -> ModelError:
        secrets = failures.credentials(client.base_url, {})
        secrets += [key for key in [getattr(client, "api_key", None)] if isinstance(key, str)]
        if sent := response.request if response is not None else getattr(error, "request", None):
            secrets += failures.credentials(sent.url, sent.headers)
        return failures.without(secrets, self._classed(error, client, response), self.name)

    def _classed(self, error: Exception, client: Any, response: Any) -> ModelError:
        sdk = self._sdk()
        if isinstance(error, ModelError):
            return error
        if isinstance(error, sdk.APIStatusError) and response is None:
            return failures.reported(error.body, error.status_code, error.response.headers)
        if isinstance(error, sdk.APIConnectionError):
            cause = error.__cause__ or error
        elif isinstance(error, sdk.APIError):
            return failures.reported(error.body or error.message)
        else:
            cause = error
        kind = type(cause).__name__
        text = f"{kind}: {cause}".removesuffix(": ")
        sendable = kind not in ("UnsupportedProtocol", "LocalProtocolError")
        if not sendable or (
            response is None and cause is error and not isinstance(error, sdk.APIError)
        ):
            return ModelError(f"the request could not be sent ({text})", code="configuration")
        if response is not None and isinstance(
            cause, ValueError | LookupError | TypeError | AttributeError | RecursionError
        ):
            return ModelError(f"the stream is malformed ({text})", code="bad_stream", passing=True)
        code = "timeout" if "Timeout" in kind else "connection"
        message = f"the connection to {client.base_url.netloc.decode()} failed ({text})"
        return ModelError(message, code=code, passing=True)


def _merged(body: Json, extra: Json) -> Json:
    """Objects merge, `None` removes a key, and `tools` are added to the agent's own."""
    merged = dict(body)
    for key, value in extra.items():
        old = merged.get(key)
        if value is None:
            merged.pop(key, None)
        elif isinstance(value, dict) and isinstance(old, dict):
            merged[key] = _merged(old, value)
        elif key in ("tools", "include") and isinstance(old, list):
            merged[key] = [*old, *value]
        else:
            merged[key] = value
    return merged


def given(**fields: object) -> Json:
    """The fields that have a value."""
    return {key: value for key, value in fields.items() if value is not None}
