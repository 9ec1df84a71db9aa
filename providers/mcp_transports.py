"""The two ways to an MCP server. Each says what it can of whether a request got there."""

import asyncio
import logging
import os
import threading
from base64 import b64encode
from collections import deque
from collections.abc import AsyncIterator, Callable, Mapping, Sequence
from contextlib import asynccontextmanager
from contextvars import ContextVar
from typing import Any
from urllib.parse import parse_qsl, unquote, urlsplit

from refold.events.errors import InvalidInput
from refold.events.masking import tokens_in
from refold.events.values import MAX_BYTES
from refold.providers.mcp_tools import Secrets

statuses: ContextVar[list[int]] = ContextVar("refold mcp statuses")
"""Collects the HTTP statuses of a call, which the SDK leaves out of its errors."""

_logger = logging.getLogger("refold.mcp")


class Stdio:
    def __init__(
        self,
        command: Sequence[str | os.PathLike[str]],
        env: Mapping[str, str],
        cwd: str | os.PathLike[str] | None,
    ) -> None:
        if isinstance(command, str) or not command:
            raise InvalidInput("a command is a list: the program, then each of its arguments")
        self._command = [os.fspath(word) for word in command]
        self._env = _text("environment variable", env)
        self._cwd = None if cwd is None else os.fspath(cwd)
        self._stderr: deque[str] = deque(maxlen=10)
        self.secrets = Secrets(self._env.items())

    @property
    def last_words(self) -> str:
        """The end of what the child wrote to stderr."""
        return "\n".join(self._stderr.copy())

    @asynccontextmanager
    async def open(self, on_end: Callable[[], None]) -> AsyncIterator[Any]:
        import anyio
        from mcp.client.stdio import StdioServerParameters, stdio_client

        async def relay(source: Any, sink: Any) -> None:
            """Only the end of its output tells that an idle child has died."""
            with sink:
                try:
                    async for message in source:
                        await sink.send(message)
                except (anyio.BrokenResourceError, anyio.ClosedResourceError):
                    pass
                on_end()

        program, *args = self._command
        child = StdioServerParameters(command=program, args=args, env=self._env, cwd=self._cwd)
        readable, writable = os.pipe()
        listener = threading.Thread(
            target=self._listen, args=(readable,), name="refold-mcp-stderr", daemon=True
        )
        listener.start()
        sink, relayed = anyio.create_memory_object_stream[Any]()
        try:
            with os.fdopen(writable, "w") as stderr, sink, relayed:
                async with stdio_client(child, stderr) as (read, write):
                    relaying = asyncio.create_task(relay(read, sink))
                    try:
                        yield relayed, write
                    finally:
                        relaying.cancel()
        finally:
            listener.join(0.2)  # for its last words, unless a grandchild holds the pipe open

    def _listen(self, descriptor: int) -> None:
        with os.fdopen(descriptor, errors="replace") as pipe:
            while line := pipe.readline(4096):
                self._stderr.append(line := self.secrets.hide_all(line.rstrip()))
                _logger.debug("%s: %r", self._command[0], line)


class Http:
    last_words = ""

    def __init__(self, url: str, headers: Mapping[str, str]) -> None:
        try:
            parts = urlsplit(url.strip())
            usable = parts.scheme in ("http", "https") and parts.hostname and parts.port != 0
        except ValueError:
            usable = False
        if not usable:
            raise InvalidInput("an MCP server's URL is http:// or https://, a host and a path")
        self._headers = {k: v.strip() for k, v in _text("header", headers).items()}
        given = [*self._headers.items(), *parse_qsl(parts.query), ("", url), ("", parts.path)]
        given += [("token", token) for token in tokens_in(parts.path)]
        # The SDK and its HTTP client write the URL to their loggers.
        userinfo, _, host = parts.netloc.rpartition("@")
        self._url = parts._replace(netloc=host).geturl()
        if userinfo:
            login = unquote(userinfo if ":" in userinfo else f"{userinfo}:")
            basic = f"Basic {b64encode(login.encode()).decode()}"
            self._headers["Authorization"] = basic
            given += [("auth", basic), ("auth", userinfo)]
        self.secrets = Secrets(given)

    @asynccontextmanager
    async def open(self, on_end: Callable[[], None]) -> AsyncIterator[Any]:
        """Here only a request can find out that the server is gone, so `on_end` is not called."""
        import httpx2
        from mcp.client.streamable_http import streamable_http_client

        async def note(response: httpx2.Response) -> None:
            if response.request.method == "POST":
                statuses.get([]).append(response.status_code)

        async with (
            httpx2.AsyncClient(
                headers=self._headers,
                timeout=httpx2.Timeout(10, read=None),
                # A request on a connection that the server is just closing would be in doubt.
                limits=httpx2.Limits(max_connections=None, keepalive_expiry=1),
                event_hooks={"response": [note]},
            ) as client,
            streamable_http_client(
                self._url,
                http_client=client,
                max_sse_event_size=MAX_BYTES,
                keep_open_on_network_error=True,
            ) as streams,
        ):
            yield streams


def _text(what: str, values: Mapping[str, str]) -> dict[str, str]:
    for name, value in values.items():
        if not isinstance(value, str):
            raise InvalidInput(f"the {what} {name} must be text, not {type(value).__name__}")
    return dict(values)
