"""Reading a view as it is now: its stored rows, under the fold of whatever they do not hold yet.

A reader never writes. It reads the checkpoint before and after, and if a worker has committed in
between it reads again; once the worker has passed the reader's position, nothing is left to fold.
"""

import threading
import time
from bisect import bisect_left
from collections.abc import Callable, Iterator
from heapq import merge
from itertools import groupby, islice
from typing import Any, Generic, TypeVar, overload
from uuid import UUID
from weakref import WeakKeyDictionary

from refold.events.errors import InvalidInput
from refold.events.ids import RunId
from refold.projections.arguments import check_count, check_type
from refold.projections.index import walk
from refold.projections.loading import Loader
from refold.projections.log import Log, reader_of
from refold.projections.results import read_summary
from refold.projections.state import micros
from refold.projections.threads import in_thread
from refold.projections.views.definition import Projection, ProjectionFailed
from refold.projections.views.folding import BATCH_SECONDS, Folder
from refold.projections.views.layout import Changes, Standing
from refold.projections.views.rows import (
    HEAD_BYTES,
    PARTITION_BYTES,
    Row,
    account_partition,
    key_bytes,
    key_tail,
    key_text,
    partition_of,
    thread_partition,
)
from refold.projections.views.selecting import Run
from refold.store.interface import Store

V = TypeVar("V")
D = TypeVar("D")
T = TypeVar("T")
FAR_BEHIND = 20_000
"""A worker with more records than this to go is waited for, rather than raced."""
_END = b"\xff" * 200
_NO_GENERATION = bytes(6)


class _Present:
    """The rows of one projection, for all the readers of one log in this process."""

    def __init__(self, store: Store, projection: Projection[Any]) -> None:
        self._store, self._projection = store, projection
        self._lock = threading.Lock()
        self._base = b"", 0
        self._folder: Folder | None = None
        self._changes: Changes = {}
        self._sorted: list[bytes] | None = None

    def read(self, query: Callable[[], T]) -> T:
        """The result of a query that calls `row` and `rows`."""
        until = self._store.size()
        with self._lock:
            self._rebase()
            while True:
                prefix, start = self._base
                try:
                    if self._fold(until):
                        result = query()
                        if not self._rebase() or (self._base[0] == prefix and start >= until):
                            return result
                except ProjectionFailed:
                    if not self._rebase():
                        raise
                self._let_the_worker_pass(until)

    def row(self, place: bytes) -> bytes | None:
        key = self._base[0] + place
        return self._changes[key] if key in self._changes else self._store.row(key)

    def rows(self, start: bytes, stop: bytes, reverse: bool) -> Iterator[tuple[bytes, bytes]]:
        prefix, changes = self._base[0], self._changes
        start, stop = prefix + start, prefix + stop
        if self._sorted is None:
            self._sorted = sorted(changes)
        keys = self._sorted
        span = range(bisect_left(keys, start), bisect_left(keys, stop))
        changed = ((keys[at], changes[keys[at]]) for at in (reversed(span) if reverse else span))
        stored = walk(self._store, start, stop, reverse=reverse)
        kept = (row for row in stored if row[0] not in changes)
        for key, value in merge(kept, changed, reverse=reverse):
            if value is not None:
                yield key[len(prefix) :], value

    def _rebase(self) -> bool:
        """Whether the stored rows have changed. If so, what was folded over them is dropped."""
        standing = Standing.read(self._store, self._projection.name)
        base = standing.home.rows(_NO_GENERATION), 0
        for generation in (standing.slots.get("next"), standing.slots.get("live")):
            if generation and generation.shards == 1 and self._projection.made(generation):
                base = standing.home.rows(generation.id), standing.checkpoint(generation).position
        if base == self._base:
            return False
        self._base, self._folder, self._changes, self._sorted = base, None, {}, None
        return True

    def _fold(self, until: int) -> bool:
        """Whether it got there before the stored rows changed."""
        if self._base[1] >= until:
            return True
        folder = self._folder = self._folder or Folder(self._store, self._projection, *self._base)
        self._changes = folder.changes
        while folder.position < until:
            self._sorted = None
            folder.fold_batch(until)
            if folder.position < until and self._rebase():
                return False
        return True

    def _let_the_worker_pass(self, until: int) -> None:
        moved = time.monotonic()
        while until - self._base[1] > FAR_BEHIND and time.monotonic() - moved < 4 * BATCH_SECONDS:
            time.sleep(0.02)
            if self._rebase():
                moved = time.monotonic()


_presents: WeakKeyDictionary[Loader, dict[Projection[Any], _Present]] = WeakKeyDictionary()


class View(Generic[V]):
    """A projection's rows, as far as the log's account may see them.

    Every read reflects all that was acknowledged before it, or raises `ProjectionFailed`.
    """

    def __init__(
        self,
        log: Log,
        projection: Projection[V],
        *,
        thread: str | None = None,
        run_id: UUID | str | None = None,
    ) -> None:
        if not (isinstance(log, Log) and isinstance(projection, Projection)):
            raise InvalidInput("a view takes a log, such as `rt.log`, and a projection")
        reader = reader_of(log)
        loader, account = reader.loader, reader.account
        name, per = projection.name, projection.per
        if per == "log" and account is not None:
            raise InvalidInput(f"{name!r} covers all accounts, so it needs the whole log")
        if (thread is not None and (per != "thread" or run_id is not None)) or (
            run_id is not None and per not in ("run", "thread")
        ):
            raise InvalidInput(f"{name!r} has a view per {per}, so it cannot be narrowed like that")
        self._store, self._projection = loader.store, projection
        self._account, self._thread = account, thread
        self._run_id = None if run_id is None else RunId.of(run_id, account)
        self._present = _presents.setdefault(loader, {}).setdefault(
            projection, _Present(loader.store, projection)
        )

    @overload
    def get(self, key: str) -> V | None: ...
    @overload
    def get(self, key: str, default: D) -> V | D: ...
    def get(self, key: str, default: Any = None) -> Any:
        """One value. In the whole log, it is that of the runs without an account."""
        partition = self._partition(self._account, self._thread, self._run_id)
        if partition is None:
            per = self._projection.per
            wanted = "run_id" if per == "run" else per
            raise InvalidInput(f"{self._projection.name!r} has a view per {per}: give a `{wanted}`")
        tail = key_tail(key)
        stored = self._read(lambda: self._present.row(partition + tail))
        return default if stored is None else self._projection.codec.row(tail, stored).value

    def scan(
        self,
        prefix: str = "",
        *,
        start: str | None = None,
        stop: str | None = None,
        after: Row[V] | None = None,
        limit: int | None = None,
        reverse: bool = False,
    ) -> list[Row[V]]:
        """The rows whose keys have a prefix and lie from `start` up to `stop`, by key within each
        account, thread or run. For the next page, pass the last row as `after`."""
        check_count("limit", limit)
        check_type("after", after, Row | None, "the last row of the page before")
        width = PARTITION_BYTES[self._projection.per]
        low = max(key_bytes(prefix), key_bytes(start or ""))
        high = min(key_bytes(prefix) + _END, _END if stop is None else key_bytes(stop))
        scope = self._scope()
        first, last = scope, scope + _END
        if len(scope) == width:
            first, last = scope + low[:HEAD_BYTES], scope + high[:HEAD_BYTES] + _END
        passed = None
        if after is not None:
            partition = self._partition(after.account, after.thread, after.run_id) or b""
            passed = partition + key_bytes(after.key)
            head = passed[: width + HEAD_BYTES]
            first, last = (first, min(last, head + _END)) if reverse else (max(first, head), last)

        def found() -> Iterator[tuple[bytes, bytes]]:
            rows = self._present.rows(first, last, reverse)
            for whole, tail, stored in _in_order(rows, width, reverse):
                behind = passed is not None and (whole >= passed if reverse else whole <= passed)
                if not behind and low <= whole[width:] < high:
                    yield tail, stored
                elif len(scope) == width and not reverse and whole[width:] >= high:
                    return

        page = self._read(lambda: list(islice(found(), limit)))
        return [self._projection.codec.row(tail, stored) for tail, stored in page]

    async def aget(self, key: str, default: Any = None) -> Any:
        return await in_thread(self.get, key, default)

    async def ascan(self, prefix: str = "", **options: Any) -> list[Row[V]]:
        return await in_thread(self.scan, prefix, **options)

    def _read(self, query: Callable[[], T]) -> T:
        try:
            return self._present.read(query)
        except ProjectionFailed as failure:
            if self._account is None:
                raise
            name, position = failure.name, failure.position
        # The error may quote what another account said.
        raise ProjectionFailed(name, position, "read the whole log to see why")

    def _scope(self) -> bytes:
        """The start of the keys of all partitions that this view covers."""
        if self._thread is not None or self._run_id is not None:
            return self._partition(self._account, self._thread, self._run_id) or b""
        return b"" if self._account is None else account_partition(self._account)

    def _partition(
        self, account: str | None, thread: str | None, run_id: RunId | None
    ) -> bytes | None:
        per = self._projection.per
        if run_id is not None:
            s = read_summary(self._store, run_id, self._account)
            return partition_of(
                per, Run(run_id, s.thread, s.account, s.agent, micros(s.started_at))
            )
        if thread is not None:
            return thread_partition(account, thread)
        if per in ("run", "thread"):
            return None
        return account_partition(account)[: PARTITION_BYTES[per]]


def _in_order(
    rows: Iterator[tuple[bytes, bytes]], width: int, reverse: bool
) -> Iterator[tuple[bytes, bytes, bytes]]:
    """Each row's partition with its whole key, its stored key's tail, and its stored value."""
    for _, alike in groupby(rows, key=lambda row: row[0][: width + HEAD_BYTES]):
        keyed = [
            (place[:width] + key_bytes(key_text(place[width:], stored)), place[width:], stored)
            for place, stored in alike
        ]
        yield from sorted(keyed, reverse=reverse)
