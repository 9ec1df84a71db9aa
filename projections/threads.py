"""Awaitable twins of blocking calls.

They run on threads of refold's own. In the loop's default executor, calls that wait out a database
outage would hold up all else that the host does there, such as looking up names.
"""

import asyncio
import os
import threading
from collections import deque
from collections.abc import Callable, Coroutine
from concurrent.futures import Future
from contextvars import copy_context
from functools import partial
from typing import Any, ParamSpec, TypeVar

P = ParamSpec("P")
T = TypeVar("T")
_Job = tuple[Future[Any], Callable[[], Any]]
MAX_THREADS = 64
IDLE_SECONDS = 1.0
SLICE_SECONDS = 0.1
"""The longest that a wait for records keeps its thread, and so a close or a cancel, waiting."""


class _Workers:
    """Daemons, so that a call that hangs cannot hang the exit. Each ends once it is idle."""

    def __init__(self) -> None:
        self._reset()
        os.register_at_fork(after_in_child=self._reset)

    def _reset(self) -> None:
        self._jobs: deque[_Job] = deque()
        self._arrived = threading.Condition()
        self._threads = self._idle = 0

    def submit(self, call: Callable[[], T]) -> Future[T]:
        future: Future[T] = Future()
        with self._arrived:
            if self._idle <= len(self._jobs) and self._threads < MAX_THREADS:
                threading.Thread(target=self._work, name="refold reader", daemon=True).start()
                self._threads += 1
            self._jobs.append((future, call))
            self._arrived.notify()
        return future

    def _work(self) -> None:
        while job := self._next():
            _perform(*job)
            del job  # an idle thread keeps nothing alive

    def _next(self) -> _Job | None:
        with self._arrived:
            self._idle += 1
            found = self._arrived.wait_for(lambda: bool(self._jobs), IDLE_SECONDS)
            self._idle -= 1
            self._threads -= not found
            return self._jobs.popleft() if found else None


def _perform(future: Future[Any], call: Callable[[], Any]) -> None:
    if future.set_running_or_notify_cancel():
        try:
            future.set_result(call())
        except BaseException as error:
            future.set_exception(error)


_workers = _Workers()


async def in_thread(function: Callable[P, T], /, *args: P.args, **kwargs: P.kwargs) -> T:
    job = partial(function, *args, **kwargs)
    return await asyncio.wrap_future(_workers.submit(partial(copy_context().run, job)))


def awaitable(function: Callable[P, T]) -> Callable[P, Coroutine[Any, Any, T]]:
    """The twin of a function or a method."""

    async def twin(*args: P.args, **kwargs: P.kwargs) -> T:
        return await in_thread(function, *args, **kwargs)

    twin.__doc__ = function.__doc__
    return twin
