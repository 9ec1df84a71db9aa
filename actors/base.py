"""A pykka runtime without threads: all actors live on one asyncio loop."""

import asyncio
from collections import deque
from itertools import count
from typing import Any

import pykka

_numbers = count()


class _Flag:
    """Stands in for pykka's `threading.Event`, which costs more than all the rest of an actor."""

    __slots__ = ("_set",)

    def __init__(self) -> None:
        self._set = False

    def set(self) -> None:
        self._set = True

    def is_set(self) -> bool:
        return self._set


class LoopActor(pykka.Actor):
    """Handles a message as it is told, unless it is handling one: then straight after that.

    Handlers never block; slow work goes into a task that tells its outcome. These actors stay out
    of pykka's registry, which is process-wide, so a host's `stop_all()` does not reach them.
    """

    def __init__(self, supervisor: "LoopActor | None" = None) -> None:
        self.actor_urn = f"urn:refold:{next(_numbers)}"
        self.actor_inbox = self
        self.actor_stopped = _Flag()  # type: ignore[assignment]
        self._actor_ref = pykka.ActorRef(self)
        self._supervisor = supervisor
        self._envelopes: deque[Any] = deque()
        self._handling = False

    def put(self, envelope: Any, /) -> None:
        self._envelopes.append(envelope)
        if self._handling:
            return
        self._handling = True
        try:
            while self._envelopes and not self.actor_stopped.is_set():
                self.on_receive(self.get().message)
        except Exception as error:
            self.fail(error)
        finally:
            self._handling = False

    def get(self) -> Any:
        return self._envelopes.popleft()

    def empty(self) -> bool:
        return not self._envelopes

    def tell_supervisor(self, message: object) -> bool:
        """Whether the supervisor was still there to be told."""
        if self._supervisor is None or self._supervisor.actor_stopped.is_set():
            return False
        self._supervisor.actor_ref.tell(message)
        return True

    def fail(self, error: BaseException) -> None:
        """A fault of ours, not of user code. It goes up to the run's actor and no further."""
        if self._supervisor is not None:
            self._supervisor.fail(error)

    def stop(self) -> None:
        if not self.actor_stopped.is_set():
            self.actor_stopped.set()
            self.on_stop()
            # An actor is its own inbox. Undoing that cycle frees it now, with all that it holds.
            del self.actor_inbox, self._actor_ref

    @staticmethod
    def _create_actor_inbox() -> Any:
        raise TypeError("a loop actor is its own inbox")

    @staticmethod
    def _create_future() -> Any:
        raise TypeError("asking would block the loop: tell the actor instead")

    def _start_actor_loop(self) -> None:
        """It runs from the moment that it is made."""


def is_interruption(error: BaseException) -> bool:
    """Whether this is our own cancelling of the current task, rather than user code failing."""
    if isinstance(error, asyncio.CancelledError):
        task = asyncio.current_task()
        return task is not None and task.cancelling() > 0
    return isinstance(error, GeneratorExit)
