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
MAX_THREADS = 64
SLICE_SECONDS = 0.1
"""The longest that a wait for records keeps its thread, and so a close or a cancel, waiting."""


class _Workers:
    """Daemons, so that a call that hangs cannot hang the exit. Each ends when no job is left."""

    def __init__(self) -> None:
        self._reset()
        os.register_at_fork(after_in_child=self._reset)

    def _reset(self) -> None:
        self._jobs: deque[tuple[Future[Any], Callable[[], Any]]] = deque()
        self._lock, self._threads = threading.Lock(), 0

    def submit(self, job: Callable[[], T]) -> Future[T]:
        future: Future[T] = Future()
        with self._lock:
            if self._threads < MAX_THREADS:
                threading.Thread(target=self._work, name="refold reader", daemon=True).start()
                self._threads += 1
            self._jobs.append((future, job))
        return future

    def _work(self) -> None:
        while True:
            with self._lock:
                if not self._jobs:
                    self._threads -= 1
                    return
                future, job = self._jobs.popleft()
            if future.set_running_or_notify_cancel():
                try:
                    future.set_result(job())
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
