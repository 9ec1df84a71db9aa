"""Keeping the connections of a user's client to the event loop that made them.

The client outlives our loops. A connection left in its pool would carry another loop's request, to
be paid for, and then fail to read the answer. So ours are closed when their loop ends; and a client
that serves two loops at once keeps none from then on.
"""

import asyncio
import socket
import threading
from collections.abc import AsyncGenerator, Iterator
from contextlib import contextmanager, suppress
from typing import Any
from weakref import WeakKeyDictionary, WeakSet

_lock = threading.Lock()
_poolings: "WeakKeyDictionary[Any, Pooling]" = WeakKeyDictionary()


class Pooling:
    def __init__(self) -> None:
        self._loop: asyncio.AbstractEventLoop | None = None
        self._keeper: AsyncGenerator[None, None] | None = None
        self._idle: WeakSet[Any] = WeakSet()
        self._shared = False

    @staticmethod
    def of(client: Any) -> "Pooling":
        """Several models may have one client."""
        with _lock:
            return _poolings.setdefault(client, Pooling())

    async def headers(self) -> dict[str, str]:
        """For a request on the running loop."""
        loop, keeper = asyncio.get_running_loop(), None
        with _lock:
            if self._loop is None:
                self._loop = loop
                self._keeper = keeper = self._keep()
            self._shared |= self._loop is not loop
        if keeper is not None:
            await anext(keeper)
        self._spoil_if_shared()
        return {"Connection": "close"} if self._shared else {}

    @contextmanager
    def reading(self, response: Any) -> Iterator[None]:
        connection = response.extensions.get("network_stream")
        if connection is None:  # the client has a transport of another kind
            self._shared = True
            yield
            return
        with _lock:
            self._idle.discard(connection)
        try:
            yield
        finally:
            with _lock:
                self._idle.add(connection)
            self._spoil_if_shared()

    def _spoil_if_shared(self) -> None:
        """Any thread may shut a socket down, and a pool drops one that has been."""
        for connection in self._take_idle() if self._shared else ():
            with suppress(OSError, AttributeError):
                connection.get_extra_info("socket").shutdown(socket.SHUT_RDWR)

    def _take_idle(self) -> list[Any]:
        with _lock:
            idle, self._idle = list(self._idle), WeakSet()
        return idle

    async def _keep(self) -> AsyncGenerator[None, None]:
        """A generator, because a loop that shuts down closes those that were started on it."""
        try:
            yield
        finally:
            for connection in self._take_idle():
                with suppress(Exception):
                    await connection.aclose()
            self._loop = None
