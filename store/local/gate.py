"""Many may pass at once, or one may have the place to itself."""

import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager

_PAUSE_SECONDS = 0.0005


class Gate:
    """Whoever enters calls `leave` in a `finally` clause that also covers `enter`."""

    def __init__(self) -> None:
        self._shut = threading.Lock()
        self._inside: set[object] = set()
        self._holding_back: set[object] = set()
        # No Python frame, so that a KeyboardInterrupt cannot keep anyone inside for ever.
        self.leave = self._inside.discard

    def enter(self, ticket: object) -> None:
        self._inside.add(ticket)
        while self._shut.locked() or self._holding_back:
            self.leave(ticket)
            time.sleep(_PAUSE_SECONDS)
            self._inside.add(ticket)

    def shut(self, timeout: float) -> bool:
        """Keep others out until `open`, once those inside have left. False if they did not."""
        if not self._shut.acquire(timeout=timeout):
            return False
        empty = False
        try:
            empty = self._drain(time.monotonic() + timeout)
        finally:
            if not empty:
                self.open()
        return empty

    def open(self) -> None:
        self._shut.release()

    @contextmanager
    def alone(self) -> Iterator[None]:
        with self._shut:
            self._drain(deadline=float("inf"))
            yield

    @contextmanager
    def held_back(self) -> Iterator[None]:
        """Keep newcomers out, from inside."""
        ticket = object()
        try:
            self._holding_back.add(ticket)
            yield
        finally:
            self._holding_back.discard(ticket)

    def _drain(self, deadline: float) -> bool:
        while self._inside:
            if time.monotonic() > deadline:
                return False
            time.sleep(_PAUSE_SECONDS)
        return True
