"""One model call through an official SDK: what the three APIs have in common.

The SDK finds the server, signs the request and carries it. Bodies and events go through its
`post` as plain dicts, because its typed methods spend most of their time converting them.
"""

import asyncio
import hashlib
import importlib
import inspect
from abc import ABC, abstractmethod
from collections.abc import AsyncGenerator, Sequence
from contextlib import aclosing, nullcontext, suppress
from typing import Any, ClassVar, NamedTuple, Protocol

from msgspec import json
from msgspec.structs import astuple, replace

from refold.agents.model import ModelError
from refold.events.errors import InvalidInput, MissingExtra
from refold.events.messages import Part, ToolCall, Usage
from refold.events.requests import Completion, Delta, FinishReason, Request, Settings
from refold.providers import failures
from refold.providers.chat_format import Json
from refold.providers.clients import Clients
from refold.providers.pooling import Pooling

BUDGETS = {"none": 0, "low": 2_000, "medium": 8_000, "high": 16_000, "max": 32_000}
"""The tokens of thinking that each level of reasoning stands for."""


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

    done: bool
    """The final event has come. What the connection does after it no longer matters."""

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
        self._pooling = None if client is None else Pooling.of(client)
        self._clients = Clients(self._make_client)

    @property
    def name(self) -> str:
        return f"{self.api}:{self._model}"

    def __repr__(self) -> str:
        return f"{type(self).__name__}({self._model!r})"

    async def stream(self, request: Request) -> AsyncGenerator[Delta | Completion, None]:
        lender = self._clients.borrow() if self._ready is None else nullcontext(self._ready)
        async with lender as client:
            endpoint = Endpoint.of(self.api, client.base_url)
            reply, response = self._reply(endpoint), None
            try:
                failures.check_keys(client)
                body = _merged(self._body(request, endpoint), request.settings.extra or {})
                stream = await self._post(client, body)
                response, event = stream.response, None
                with self._pooling.reading(response) if self._pooling else nullcontext():
                    async with stream, aclosing(self._events(stream)) as events:
                        await failures.check_is_stream(response)
                        async for event in events:
                            for delta in reply.feed(event):
                                yield delta
                            if reply.done:
                                await _finish_reading(events)
                                break
                if event is None:
                    raise failures.without_events(response)
                outcome: Completion | ModelError = reply.complete()
            except Exception as error:
                outcome = failures.classed(error, self._sdk(), response)
                secrets = failures.credentials(client, error, response)
                outcome = failures.without(secrets, outcome, self.name)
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

    async def _post(self, client: Any, body: Json) -> Any:
        options = {"max_retries": 0, **self._options}
        if self._pooling is None:
            payload: Json = {"content": json.encode(body)}  # which the SDK need not copy
        else:
            payload = {"body": body}  # Azure's and Bedrock's clients route by it
            options["headers"] = await self._pooling.headers()
        events = self._sdk().AsyncStream[object]
        return await client.post(
            self._path, cast_to=object, stream=True, stream_cls=events, options=options, **payload
        )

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


async def _finish_reading(events: AsyncGenerator[Any, None]) -> None:
    """Only a connection that was read to its end is used again. The reply is whole anyway."""
    with suppress(Exception):
        async with asyncio.timeout(0.1):
            async for _ in events:
                pass


def completion(
    parts: list[Part], finish: FinishReason, usage: Usage | None, id: object, word: str | None
) -> Completion:
    """A reply whose label agrees with its calls."""
    last = parts[-1] if parts else None
    if (
        finish in ("max_tokens", "refusal")
        and type(last) is ToolCall
        and not last.arguments.strip()
    ):
        # It was stopped before its arguments began. Empty text would run the tool without any.
        parts[-1] = replace(last, arguments="{")
    if finish == "end_turn" and any(type(part) is ToolCall for part in parts):
        finish = "tool_use"
    usage = usage and Usage(*(max(count, 0) for count in astuple(usage)))  # nothing earns budget
    return Completion(tuple(parts), finish, usage, str(id) if id else None, word)


def effort_level(settings: Settings) -> str | None:
    """The level of reasoning, for an API that takes no budget."""
    effort = settings.reasoning_effort
    if not isinstance(effort, int):
        return effort
    return next((level for level in ("none", "low", "medium") if effort <= BUDGETS[level]), "high")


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
            if not isinstance(value, list | tuple):
                raise ModelError(f"{key!r} in `extra` must be a list", code="configuration")
            merged[key] = [*old, *value]
        else:
            merged[key] = value
    return merged


def given(**fields: object) -> Json:
    """The fields that have a value."""
    return {key: value for key, value in fields.items() if value is not None}
