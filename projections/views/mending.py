"""Checking and rebuilding the built-in views in place, while runs go on.

Their rows are a function of one stream and commit with its appends. So each stream is folded and
compared on its own, and what differs is written under the sequence number that was folded.

That leaves rows that should not be there at all. The keys that belong are summed up by bucket, as
are the keys that exist, and only the streams of the buckets that disagree are folded again.
"""

import time
from array import array
from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import closing, suppress
from typing import Any

import msgspec
from msgspec import Struct

from refold.events.errors import RefoldError
from refold.events.values import describe
from refold.projections.index import walk
from refold.projections.loading import Loader
from refold.projections.views import crew
from refold.projections.views.building import MAX_EXAMPLES, Comparison
from refold.projections.views.definition import BUILT_IN
from refold.projections.views.deriving import TABLES, Derived, stream_of
from refold.projections.views.layout import Changes
from refold.projections.views.pacing import Pace
from refold.store.hashes import stream_name
from refold.store.interface import (
    ANY,
    ERASURES,
    Append,
    Claim,
    Conflict,
    DamagedLog,
    Head,
    Held,
    Refusal,
    Store,
    StoreError,
)
from refold.store.opening import open_store
from refold.store.paging import Progress

PAGE = 256
GROUP_BYTES = 2 * 2**20
MAX_BUCKETS = 2**20
SUSPECT_KEYS = 50_000
COST_IN_SIMPLE_FOLDS = 5


class _Order(Struct):
    location: str
    views: list[str]
    repair: bool
    first: int
    """Of the streams whose first byte lies from `first` up to `stop`."""
    stop: int


class _Mender:
    def __init__(self, store: Store, order: _Order) -> None:
        self.found = {view: Comparison(view) for view in order.views}
        self._store, self._order, self._loader = store, order, Loader(store)
        self._buckets = array("q", bytes(8 * min(store.size() + 1, MAX_BUCKETS)))
        self._pace = Pace()

    def work(self, tell: Callable[[int], None]) -> None:
        done = 0
        for group in self._groups():
            self._settle([(derived, head, ()) for derived, head in group])
            for derived, head in group:
                done += head.seq
                self._tally(head.stream, derived.rows)
                if derived.view in self.found:
                    self.found[derived.view].rows += len(derived.rows)
            tell(done)
        for stream, key in self._keys():
            self._tally(stream, (key,))
        if any(self._buckets):
            self._remove_strays()

    def _groups(self) -> Iterator[list[tuple[Derived, Head]]]:
        """Folded streams: enough to share a commit, and few enough to keep in memory."""
        first, stop = self._order.first, self._order.stop
        after = bytes([first - 1]) + b"\xff" * 15 if first else b""
        while heads := [h for h in self._store.heads(after, PAGE) if h.stream[0] < stop]:
            group, weight, after = [], 0, heads[-1].stream
            for head in heads:
                if head.seq and head.stream != ERASURES and (each := self._derive(head.stream)):
                    group.append((each, head))
                    if (weight := weight + each.bytes_read) > GROUP_BYTES:
                        yield group
                        group, weight = [], 0
            yield group

    def _keys(self) -> Iterator[tuple[bytes, bytes]]:
        for table in TABLES:
            for count, (key, _) in enumerate(walk(self._store, table, bytes([table[0] + 1]))):
                if not count % PAGE:
                    self._pace.rest()
                if self._order.first <= (stream := stream_of(key))[0] < self._order.stop:
                    yield stream, key

    def _tally(self, stream: bytes, keys: Collection[bytes]) -> None:
        bucket = hash(stream) % len(self._buckets)
        for key in keys:
            self._buckets[bucket] ^= hash(key)

    def _remove_strays(self) -> None:
        suspects: dict[bytes, list[bytes]] = {}

        def judge() -> None:
            for stream, keys in suspects.items():
                if each := self._derive(stream, quietly=True):
                    self._settle([(each, None, keys)])
            suspects.clear()

        count = 0
        for stream, key in self._keys():
            if self._buckets[hash(stream) % len(self._buckets)]:
                suspects.setdefault(stream, []).append(key)
                if not (count := count + 1) % SUSPECT_KEYS:
                    judge()
        judge()

    def _derive(self, stream: bytes, *, quietly: bool = False) -> Derived | None:
        """None if the stream cannot be folded. Its rows are then left as they are."""
        self._pace.rest()
        derived = Derived(self._loader, stream)
        try:
            derived.read_on()
        except RefoldError as error:
            if isinstance(error, StoreError) and not isinstance(error, DamagedLog):
                raise
            if not quietly:
                comparison = self.found[self._order.views[0]]
                comparison.note(f"stream {stream_name(stream)} cannot be read: {describe(error)}")
                comparison.unreadable += 1
            return None
        return derived

    def _settle(self, cases: list[tuple[Derived, Head | None, Sequence[bytes]]]) -> None:
        """Given a head, put a stream's rows and wake right; given keys, remove the strays."""
        while cases:
            faults = [(case, fault) for case in cases if (fault := self._fault(*case))]
            outcomes = self._apply([append for _, (append, _, _) in faults])
            cases = []
            for ((derived, head, keys), (append, view, what)), outcome in zip(
                faults, outcomes, strict=True
            ):
                if isinstance(outcome, Conflict | Held):  # it has moved on since it was read
                    derived.read_on()
                    cases.append((derived, head and self._head(append.stream), keys))
                elif isinstance(outcome, Refusal):
                    if not self._head(append.stream).erased:
                        raise outcome
                else:
                    for each in what:
                        self.found[view].note(f"stream {stream_name(derived.stream)}: {each}")

    def _fault(
        self, derived: Derived, head: Head | None, keys: Sequence[bytes]
    ) -> tuple[Append, str, list[str]] | None:
        stream, seq, row = derived.stream, derived.seq, self._store.row
        view = derived.view or ("queues" if keys and keys[0][:1] in b"qt" else "runs")
        if view not in self.found:
            return None
        rows: Changes = {k: None for k in keys if k not in derived.rows and row(k) is not None}
        what = [f"a row in table {chr(key[0])!r} does not belong" for key in rows]
        if head is None:
            if rows and self._head(stream).erased:  # it takes no appends, and will never move
                stream, seq = bytes(16), ANY
            return (Append(stream, seq, 0, b"", rows), view, what) if rows else None
        for key, value in derived.rows.items():
            if (stored := row(key)) != value:
                rows[key] = value
                problem = "is missing" if stored is None else "differs"
                what.append(f"a row in table {chr(key[0])!r} {problem}")
        now = time.time_ns() // 1000
        if derived.misses(head, now) and derived.misses(head := self._head(stream), now):
            what.append(f"its wake is {head.wake}, not {derived.wake}")
            claim = Claim.GUEST if head.owner else Claim.RELEASE
            return Append(stream, seq, 0, b"", rows, claim, derived.wake), view, what
        return (Append(stream, seq, 0, b"", rows), view, what) if rows else None

    def _apply(self, appends: list[Append]) -> Sequence[int | Refusal]:
        if self._order.repair:
            return self._store.commit([[append] for append in appends]) if appends else ()
        heads = [self._head(append.stream) for append in appends]
        return [
            0 if append.expected in (ANY, head.seq) and not head.erased else _moved(head)
            for append, head in zip(appends, heads, strict=True)
        ]

    def _head(self, stream: bytes) -> Head:
        before = b""
        with suppress(OverflowError):
            before = (int.from_bytes(stream) - 1).to_bytes(16)
        return next((h for h in self._store.heads(before, 1) if h.stream == stream), Head(stream))


def _moved(head: Head) -> Refusal:
    return (Refusal if head.erased else Conflict)(head.stream, "the stream has changed")


def mend_share(order: Any, tell: Callable[[int], None]) -> Any:
    """The job of one worker."""
    order = msgspec.convert(order, _Order)
    with closing(open_store(order.location, create=False)) as store:
        mender = _Mender(store, order)
        mender.work(tell)
    return msgspec.to_builtins(list(mender.found.values()))


def mend(
    store: Store,
    location: str,
    views: Collection[str],
    workers: int | None,
    progress: Progress,
    *,
    repair: bool,
) -> list[Comparison]:
    """How some built-in views differed from the log."""
    size = store.size()
    shares = crew.crew_size(workers, size * COST_IN_SIMPLE_FOLDS)
    chosen = [view for view in BUILT_IN if view in views]
    orders = [
        _Order(location, chosen, repair, 256 * share // shares, 256 * (share + 1) // shares)
        for share in range(shares)
    ]
    results = crew.work(
        mend_share, orders, mend_share, lambda done: progress(min(done, size), size),
        spawn=shares > 1,
    )  # fmt: skip
    return [
        Comparison(
            parts[0].name,
            sum(part.rows for part in parts),
            sum(part.differences for part in parts),
            [example for part in parts for example in part.examples][:MAX_EXAMPLES],
            sum(part.unreadable for part in parts),
        )
        for parts in zip(*msgspec.convert(results, list[list[Comparison]]), strict=True)
    ]
