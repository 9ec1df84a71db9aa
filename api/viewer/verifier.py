"""Verifies the log in the background, giving way to every page."""

import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager
from datetime import UTC, datetime
from typing import Any, cast

from msgspec import Struct
from msgspec.structs import replace

from refold.events.errors import RefoldError
from refold.store.interface import Store
from refold.store.verify import Verdict, verify

FRESH_SECONDS = 30
"""A verdict stands this long, or ten times as long as it took if that is more."""


class Verification(Struct, frozen=True):
    verdict: Verdict | None = None
    at: datetime | None = None
    """When the check that gave the verdict began."""
    progress: tuple[int, int] | None = None
    """Of the check under way."""


class _Closed(Exception):
    pass


class Verifier:
    def __init__(self, store: Store) -> None:
        self._store, self._status = store, Verification()
        self._changed = threading.Condition()
        self._pages, self._closed, self._stale_at = 0, False, 0.0
        self._thread: threading.Thread | None = None

    def status(self) -> Verification:
        """What is known now. If that is old, a new check starts."""
        with self._changed:
            if time.monotonic() >= self._stale_at and not self._closed:
                self._stale_at = float("inf")
                self._progress(0, self._store.size())
                self._thread = threading.Thread(target=self._check, name="refold-verifier")
                self._thread.start()
            return self._status

    @contextmanager
    def paused(self) -> Iterator[None]:
        """A busy thread would take the interpreter from a page at each of the page's reads."""
        with self._changed:
            self._pages += 1
        try:
            yield
        finally:
            with self._changed:
                self._pages -= 1
                self._changed.notify_all()

    def give_way(self) -> None:
        with self._changed:
            self._changed.wait_for(lambda: self._closed or not self._pages)
            if self._closed:
                raise _Closed

    def close(self) -> None:
        with self._changed:
            self._closed = True
            self._changed.notify_all()
        if self._thread is not None:
            self._thread.join()

    def _progress(self, done: int, total: int) -> None:
        self._status = replace(self._status, progress=(done, total))

    def _check(self) -> None:
        at, began = datetime.now(UTC), time.monotonic()
        try:
            verdict = verify(cast(Store, _Yielding(self._store, self)), self._progress)
        except _Closed:
            return
        except RefoldError as error:
            verdict = Verdict(False, 0, 0, problem=str(error))
        ended = time.monotonic()
        self._status = Verification(verdict, at)
        self._stale_at = ended + max(FRESH_SECONDS, 10 * (ended - began))


class _Yielding:
    """A store that gives way before each read."""

    def __init__(self, store: Store, verifier: Verifier) -> None:
        self._store, self._verifier = store, verifier

    def __getattr__(self, name: str) -> Any:
        self._verifier.give_way()
        return getattr(self._store, name)
