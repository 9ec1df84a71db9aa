"""Many may pass at once, or one may have the place to itself."""

import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager


class Gate:
    """Whoever enters calls `leave` in a `finally` clause that also covers `enter`."""

    def __init__(self) -> None:
        self._shut = threading.Lock()
        self._inside: set[object] = set()
        # No Python frame, so that a KeyboardInterrupt cannot keep anyone inside for ever.
        self.leave = self._inside.discard

    def enter(self, ticket: object) -> None:
        self._inside.add(ticket)
        if self._shut.locked():
            self.leave(ticket)
            with self._shut:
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
        """Keep newcomers out, from inside. Whoever else has shut the gate is waiting for us."""
        ours = self._shut.acquire(timeout=0.01)
        try:
            yield
        finally:
            if ours:
                self.open()

    def _drain(self, deadline: float) -> bool:
        while self._inside:
            if time.monotonic() > deadline:
                return False
            time.sleep(0.0005)
        return True
