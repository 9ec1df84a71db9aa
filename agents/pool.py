"""Calling user code, sync or async, from an event loop."""

import asyncio
import inspect
import threading
from collections import deque
from collections.abc import Awaitable, Callable
from contextlib import suppress
from contextvars import Context, ContextVar, copy_context
from functools import partial
from queue import SimpleQueue
from typing import Any, ParamSpec, TypeVar

P = ParamSpec("P")
T = TypeVar("T")
_Job = tuple[asyncio.Future[Any], Context, Callable[..., Any], tuple[Any, ...], dict[str, Any]]


class Pool:
    """At most `size` threads for blocking calls, started as they are needed.

    Unlike an executor's, they are daemons, so a call that hangs cannot hang the exit; and results
    that are ready together wake the loop once.
    """

    def __init__(self, size: int, name: str) -> None:
        self._size, self._name = size, name
        self._loop = asyncio.get_running_loop()
        self._jobs: SimpleQueue[_Job | None] = SimpleQueue()
        self._done: deque[tuple[asyncio.Future[Any], Any, BaseException | None]] = deque()
        self._threads: list[threading.Thread] = []
        self._busy = 0
        self._signalled = False

    def run(
        self, function: Callable[P, T], /, *args: P.args, **kwargs: P.kwargs
    ) -> asyncio.Future[T]:
        future: asyncio.Future[T] = self._loop.create_future()
        if len(self._threads) <= min(self._busy, self._size - 1):
            thread = threading.Thread(target=self._work, name=self._name, daemon=True)
            thread.start()
            self._threads.append(thread)
        self._busy += 1
        self._jobs.put((future, copy_context(), function, args, kwargs))
        return future

    @property
    def busy(self) -> bool:
        return self._busy > len(self._done)

    def close(self) -> None:
        for _ in self._threads:
            self._jobs.put(None)

    def join(self) -> None:
        """After `close`, block until every call is over."""
        for thread in self._threads:
            thread.join()

    def _work(self) -> None:
        while job := self._jobs.get():
            self._perform(*job)
            del job  # an idle thread keeps nothing alive

    def _perform(
        self,
        future: asyncio.Future[Any],
        context: Context,
        function: Callable[..., Any],
        args: tuple[Any, ...],
        kwargs: dict[str, Any],
    ) -> None:
        try:
            value = None if future.cancelled() else context.run(function, *args, **kwargs)
            self._done.append((future, value, None))
        except StopIteration:  # the one exception that a future cannot carry
            self._done.append((future, None, RuntimeError("StopIteration")))
        except BaseException as error:
            self._done.append((future, None, error))
        if not self._signalled:
            self._signalled = True
            with suppress(RuntimeError):  # the loop has closed, so nobody waits
                self._loop.call_soon_threadsafe(self._resolve)

    def _resolve(self) -> None:
        self._signalled = False
        while self._done:
            future, value, error = self._done.popleft()
            self._busy -= 1
            if future.done():
                continue
            if error is None:
                future.set_result(value)
            else:
                future.set_exception(error)


current_pool: ContextVar[Pool] = ContextVar("refold pool")
"""Set in the context of each run, and nowhere else."""


async def _in_thread(call: Callable[[], Any]) -> Any:
    pool = current_pool.get(None)
    value = await (pool.run(call) if pool else asyncio.to_thread(call))
    # A plain wrapper round an async function looks sync, and hands back its coroutine.
    return await value if inspect.iscoroutine(value) else value


class Callback:
    """A user's function: awaited if it is async, and run in the pool if it is not."""

    __slots__ = ("function", "is_async")

    def __init__(self, function: Callable[..., Any]) -> None:
        self.function = function
        self.is_async = inspect.iscoroutinefunction(function) or inspect.iscoroutinefunction(
            type(function).__call__
        )

    def __call__(self, /, *args: Any, **kwargs: Any) -> Awaitable[Any]:
        if self.is_async:
            return self.function(*args, **kwargs)  # type: ignore[no-any-return]
        return _in_thread(partial(self.function, *args, **kwargs))
