"""How a run actor's task sleeps, is woken, and is called away from slow work."""

import asyncio
from collections.abc import Awaitable, Callable
from typing import Any, TypeVar

T = TypeVar("T")


class Attention:
    __slots__ = ("_alarm", "_busy", "_clock", "_interrupted", "_loop", "_woken")

    def __init__(self, loop: asyncio.AbstractEventLoop, clock: Callable[[], int]) -> None:
        self._loop, self._clock = loop, clock
        self._woken: asyncio.Future[None] | None = None
        self._alarm: tuple[int, asyncio.TimerHandle] | None = None
        self._busy: asyncio.Task[Any] | None = None
        self._interrupted = False

    def sleep(self) -> asyncio.Future[None]:
        self._woken = self._loop.create_future()
        return self._woken

    def wake(self) -> None:
        if self._woken is not None and not self._woken.done():
            self._woken.set_result(None)

    def interrupt(self) -> None:
        """Wake it, and cut short whatever it does `interruptibly`."""
        if self._busy is not None and not self._interrupted:
            self._interrupted = True
            self._busy.cancel()
        self.wake()

    async def interruptibly(self, task: asyncio.Task[Any], work: Awaitable[T]) -> T | None:
        """The result of some work of the current task, or None if it was interrupted."""
        self._busy = task
        try:
            return await work
        except asyncio.CancelledError:
            if not self._interrupted:
                raise
            return None
        finally:
            self._busy = None
            if self._interrupted:
                self._interrupted = False
                task.uncancel()

    def set_alarm(self, time: int | None, *, interrupting: bool = False) -> None:
        if self._alarm is not None and self._alarm[0] != time:
            self._alarm[1].cancel()
            self._alarm = None
        if self._alarm is None and time is not None:
            delay = (time - self._clock()) / 1e6 + 0.001
            self._alarm = time, self._loop.call_later(delay, self._ring, interrupting)

    def _ring(self, interrupting: bool) -> None:
        self._alarm = None
        (self.interrupt if interrupting else self.wake)()
