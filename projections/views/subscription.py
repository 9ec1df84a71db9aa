"""Durable subscriptions: events for another system, at least once, from a cursor in the log.

S <account and name>    the cursor
"""

import asyncio
import threading
import time
from collections import deque
from collections.abc import AsyncIterator, Iterable, Iterator
from contextlib import closing, suppress
from typing import Self

import msgspec
from msgspec import Struct
from msgspec.structs import replace

from refold.events.codec import EVENT_TYPES
from refold.events.errors import InvalidInput, RefoldError
from refold.events.ids import derive
from refold.events.run import Event
from refold.events.shared import AgentDefined
from refold.projections.arguments import check_location
from refold.projections.index import walk
from refold.projections.threads import SLICE_SECONDS, in_thread
from refold.projections.views.definition import check_view_name
from refold.projections.views.folding import page_after
from refold.projections.views.keeping import Seat
from refold.projections.views.pacing import Pace
from refold.projections.views.selecting import Origin, Selector, event_types
from refold.store.interface import Held, Store, StoreError
from refold.store.opening import Location, open_store

SAVE_SECONDS = 1.0


class SubscriptionBusy(RefoldError):
    """Another consumer has the subscription."""


class Cursor(Struct, frozen=True):
    name: str
    account: str | None
    position: int = 0
    """The last record that is done with."""
    index: int = 0
    """How many events of the next record are."""


class Notice(Struct, frozen=True):
    """One event, as a subscription hands it out."""

    event: Event
    at: Origin
    index: int
    """Its place in its record."""

    @property
    def id(self) -> str:
        """The same whenever the event is handed out, so a receiver can drop repeats."""
        return f"{self.at.position}.{self.index}"


def cursors(store: Store) -> list[Cursor]:
    found = [msgspec.json.decode(row, type=Cursor) for _, row in walk(store, b"S", b"T")]
    return sorted(found, key=lambda cursor: (cursor.name, cursor.account or ""))


class Subscription:
    """The events of a log in order, from after the last that was acknowledged under this name.

    It has one consumer at a time, in all processes, for as long as its `with` block lasts.
    """

    def __init__(
        self,
        log: Location,
        name: str,
        *,
        events: Iterable[type[Event]] | None = None,
        account: str | None = None,
    ) -> None:
        check_location(log)
        check_view_name("a subscription", name)
        if account is not None and not (isinstance(account, str) and account):
            raise InvalidInput("an account's name is a string that is not empty")
        everything = (kind for kind in EVENT_TYPES.values() if kind is not AgentDefined)
        self._kinds = event_types(everything if events is None else events)
        self._location, self._saved = log, Cursor(name, account)
        self._stream = derive("subscription", account, name).bytes
        self._lock = threading.Lock()
        self._store: Store | None = None
        self._fetched: deque[Notice] = deque()
        self._scanned = 0
        self._newest = self._handed_out = 0, 0
        self._saved_at = 0.0

    def __enter__(self) -> Self:
        if self._store is not None:
            raise RefoldError("this subscription is already open")
        name, account = self._saved.name, self._saved.account
        store = open_store(self._location, create=False)
        try:
            self._seat = Seat(store, self._stream).take()
            if row := store.row(b"S" + self._stream):
                self._saved = msgspec.json.decode(row, type=Cursor)
            else:
                self._save(0, 0)
        except BaseException as error:
            store.close()
            if isinstance(error, Held):
                raise SubscriptionBusy(f"the subscription {name!r} has a consumer") from None
            raise
        self._selector = Selector(store, self._kinds, lambda run: account in (None, run.account))
        self._fetched.clear()
        self._store, self._scanned = store, self._saved.position
        self._newest = self._handed_out = self._place
        return self

    def __exit__(self, *exception: object) -> None:
        with self._lock:
            if self._store is None:
                return
            try:
                with suppress(SubscriptionBusy, StoreError):
                    self._skip_the_unwanted()
                self._seat.leave()
            finally:
                self._store.close()
                self._store = None

    async def __aenter__(self) -> Self:
        opening = asyncio.ensure_future(in_thread(self.__enter__))
        try:
            return await asyncio.shield(opening)
        except asyncio.CancelledError:
            with suppress(RefoldError):
                await opening
                await self.__aexit__()
            raise

    async def __aexit__(self, *exception: object) -> None:
        await in_thread(self.__exit__)

    def poll(self, timeout: float | None = None, limit: int = 1000) -> list[Notice]:
        """The next events, as soon as there are any; or none, if `timeout` seconds bring none."""
        deadline = _deadline(timeout, limit)
        while not self._fetched and self._fetch(deadline):
            pass
        return self._hand_out(limit)

    async def apoll(self, timeout: float | None = None, limit: int = 1000) -> list[Notice]:
        deadline = _deadline(timeout, limit)
        # The thread only fetches, so a poll that is cancelled loses nothing.
        while not self._fetched and await in_thread(self._fetch, deadline):
            pass
        return self._hand_out(limit)

    def __iter__(self) -> Iterator[Notice]:
        while True:
            yield from self.poll(limit=1)

    async def __aiter__(self) -> AsyncIterator[Notice]:
        while True:
            for notice in await self.apoll(limit=1):
                yield notice

    def ack(self, notice: Notice) -> None:
        """Record on disk that this event, and every one before it, need not come again."""
        place = _after(notice)
        with self._lock:
            self._open_store()
            if place > self._handed_out:
                raise InvalidInput(f"this subscription has not handed out event {notice.id}")
            if place == self._newest:
                place = self._scanned, 0
            if place > self._place:
                self._save(*place)

    async def aack(self, notice: Notice) -> None:
        await in_thread(self.ack, notice)

    def forget(self) -> None:
        """Remove the cursor and close. The next consumer of this name starts from the beginning."""
        with self._lock:
            store, self._store = self._open_store(), None
            with closing(store), self._seat:
                self._seat.commit({b"S" + self._stream: None})

    async def aforget(self) -> None:
        await in_thread(self.forget)

    @property
    def _place(self) -> tuple[int, int]:
        return self._saved.position, self._saved.index

    def _open_store(self) -> Store:
        if self._store is None:
            raise RefoldError("the subscription is not open: use `with`, or `async with`")
        return self._store

    def _hand_out(self, limit: int) -> list[Notice]:
        self._open_store()
        notices = [self._fetched.popleft() for _ in range(min(limit, len(self._fetched)))]
        if notices:
            self._handed_out = _after(notices[-1])
        return notices

    def _fetch(self, deadline: float) -> bool:
        """Look for events for a short while, and say whether to look on if there were none."""
        store, pace, started = self._open_store(), Pace(), time.monotonic()
        size = store.wait(self._scanned, max(0, min(deadline - started, SLICE_SECONDS)))
        with self._lock:
            self._open_store()
            while self._scanned < size and not self._fetched:
                records, notices = page_after(store, self._scanned, size), []
                for run, record, event, index in self._selector.select(records):
                    names = run.id, run.thread, run.account, run.agent
                    notices.append(
                        Notice(event, Origin(*names, record.position, record.time), index)
                    )
                self._scanned = records[-1].position
                if notices := [each for each in notices if _after(each) > self._place]:
                    self._newest = _after(notices[-1])
                    self._fetched.extend(notices)
                pace.rest()
                if time.monotonic() - started > SLICE_SECONDS:
                    break
            if time.monotonic() - self._saved_at > SAVE_SECONDS:
                self._skip_the_unwanted()
        return self._scanned < size or time.monotonic() < deadline

    def _skip_the_unwanted(self) -> None:
        if self._newest <= self._place < (self._scanned, 0):
            self._save(self._scanned, 0)

    def _save(self, position: int, index: int) -> None:
        cursor = replace(self._saved, position=position, index=index)
        try:
            self._seat.commit({b"S" + self._stream: msgspec.json.encode(cursor)})
        except Held:
            raise SubscriptionBusy(f"another consumer has taken over {cursor.name!r}") from None
        self._saved, self._saved_at = cursor, time.monotonic()


def _after(notice: Notice) -> tuple[int, int]:
    return notice.at.position - 1, notice.index + 1


def _deadline(timeout: float | None, limit: int) -> float:
    if type(limit) is not int or limit < 1:
        raise InvalidInput(f"a limit is a whole number from 1, not {limit!r}")
    return time.monotonic() + (float("inf") if timeout is None else timeout)
