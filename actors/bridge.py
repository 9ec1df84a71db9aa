"""Blocking and awaitable forms of one coroutine, which always runs on the runtime's loop."""

import asyncio
import os
import threading
from collections.abc import Callable, Coroutine
from functools import wraps
from typing import Any, Concatenate, ParamSpec, Protocol, TypeVar

from refold.events.errors import RefoldError, RuntimeClosed

T = TypeVar("T")
P = ParamSpec("P")


class Bridge:
    """The way to a runtime's loop: the host's, or one of its own on a thread of its own."""

    def __init__(self) -> None:
        self._loop: asyncio.AbstractEventLoop | None = None
        self._thread: threading.Thread | None = None
        self._pid = 0

    def borrow_loop(self) -> None:
        self._attach(asyncio.get_running_loop())

    def start_loop(self) -> None:
        ready = threading.Event()

        async def serve() -> None:
            self._attach(asyncio.get_running_loop())
            self._done = asyncio.Event()
            ready.set()
            await self._done.wait()

        self._refuse_if_open()
        self._thread = threading.Thread(
            target=lambda: asyncio.run(serve()), name="refold-loop", daemon=True
        )
        self._thread.start()
        ready.wait()

    def _refuse_if_open(self) -> None:
        if self._loop is not None:
            raise RefoldError("this runtime is already open")

    def _attach(self, loop: asyncio.AbstractEventLoop) -> None:
        self._refuse_if_open()
        self._loop, self._pid = loop, os.getpid()

    def detach(self) -> None:
        loop, thread = self._loop, self._thread
        self._loop = self._thread = None
        if loop is not None and thread is not None:
            loop.call_soon_threadsafe(self._done.set)
            thread.join(1)  # a tool that ignores its cancelling must not hang the host

    @property
    def owns_loop(self) -> bool:
        return self._thread is not None

    @property
    def is_open(self) -> bool:
        return self._loop is not None and self._pid == os.getpid()

    def _target(self) -> asyncio.AbstractEventLoop:
        if self._loop is None:
            raise RuntimeClosed("the runtime is not open: use `with Runtime(...)`, or `async with`")
        if self._pid != os.getpid():
            raise RefoldError("this runtime was opened before a fork: open one in each worker")
        return self._loop

    def block(
        self, function: Callable[P, Coroutine[Any, Any, T]], *args: P.args, **kwargs: P.kwargs
    ) -> T:
        loop = self._target()
        if asyncio._get_running_loop() is loop:
            raise RefoldError(
                "this call would block the runtime's own loop: use its awaitable form"
            )
        future = asyncio.run_coroutine_threadsafe(function(*args, **kwargs), loop)
        try:
            return future.result()
        finally:
            future.cancel()

    async def cross(
        self, function: Callable[P, Coroutine[Any, Any, T]], *args: P.args, **kwargs: P.kwargs
    ) -> T:
        loop = self._target()
        work = function(*args, **kwargs)
        if asyncio.get_running_loop() is loop:
            return await work
        return await asyncio.wrap_future(asyncio.run_coroutine_threadsafe(work, loop))


class Bridged(Protocol):
    _bridge: Bridge


B = TypeVar("B", bound=Bridged)
Method = Callable[Concatenate[B, P], Coroutine[Any, Any, T]]


def on_loop(method: Method[B, P, T]) -> Method[B, P, T]:
    """A method that can be awaited from any loop."""

    @wraps(method)
    async def crossing(self: B, /, *args: P.args, **kwargs: P.kwargs) -> T:
        return await self._bridge.cross(method, self, *args, **kwargs)

    return crossing


def blocking(method: Method[B, P, T]) -> Callable[Concatenate[B, P], T]:
    @wraps(method)
    def waiting(self: B, /, *args: P.args, **kwargs: P.kwargs) -> T:
        return self._bridge.block(method, self, *args, **kwargs)

    return waiting
