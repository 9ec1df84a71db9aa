"""Finding runs and pending items through the index, a page at a time."""

from collections.abc import Iterable, Iterator
from datetime import datetime
from heapq import merge
from typing import get_args

from msgspec import Struct

from refold.events.errors import InvalidInput
from refold.events.ids import RunId
from refold.projections.arguments import check_type
from refold.projections.index import (
    decode_item,
    decode_summary,
    facet,
    item_place,
    stamp,
    summary_key,
    walk,
)
from refold.projections.state import PendingItem, RunSummary, Status, micros
from refold.store.interface import Store

MAX_STRANDED = 10_000


class RunFilter(Struct, frozen=True):
    account: str | None
    thread: str | None
    agent: str | None
    status: Status | None
    tool: str | None
    prompt: str | tuple[str, str] | None
    since: datetime | None
    until: datetime | None

    def __post_init__(self) -> None:
        if self.status not in (None, *get_args(Status)):
            raise InvalidInput(f"a status is one of: {', '.join(get_args(Status))}")
        for name in ("thread", "agent", "tool"):
            check_type(name, getattr(self, name), str | None, "a name")
        for name in ("since", "until"):
            check_type(name, getattr(self, name), datetime | None, "a datetime")
        match self.prompt:
            case (str(), str()):
                pass
            case prompt:
                check_type("prompt", prompt, str | None, "a name, or a name and a version")

    def facets(self) -> list[bytes]:
        """The lists of the index that a run must be in."""
        prompt = (self.prompt,) if isinstance(self.prompt, str) else self.prompt
        shared: list[tuple[str | None, ...]] = [
            ("thread", self.thread),
            ("account", self.account),
            ("status", self.status),
            ("prompt", *(prompt or (None,))),
            ("tool", self.tool),
            ("agent", self.agent),
        ]
        return [facet(*each) for each in shared if each[-1] is not None] or [facet()]


def listed_in(
    store: Store, facets: list[bytes], low: bytes, high: bytes, *, reverse: bool
) -> Iterator[bytes]:
    """The places that all lists hold. Each list leaps to where the last one stood, so the work
    follows the shortest of them."""
    prefixes = [b"l" + each for each in facets]
    if len(prefixes) == 1:
        for key, _ in walk(store, prefixes[0] + low, prefixes[0] + high, reverse=reverse):
            yield key[len(prefixes[0]) :]
        return
    place, agreed = b"", 0
    while True:
        for prefix in prefixes:
            if not (rows := store.rows(prefix + low, prefix + high, 1, reverse=reverse)):
                return
            found = rows[0][0][len(prefix) :]
            place, agreed = found, agreed + 1 if found == place else 1
            passed = agreed == len(prefixes)
            if passed:
                yield place
            if reverse:
                high = place if passed else place + b"\0"
            else:
                low = place + b"\0" if passed else place


def find_runs(
    store: Store, wanted: RunFilter, last: RunSummary | None, reverse: bool
) -> Iterator[RunSummary]:
    low = b"" if wanted.since is None else stamp(micros(wanted.since))
    high = b"\xff" if wanted.until is None else stamp(micros(wanted.until))
    if last is not None:
        place = stamp(micros(last.started_at)) + last.run_id.bytes
        low, high = (low, min(high, place)) if reverse else (max(low, place + b"\0"), high)
    for place in listed_in(store, wanted.facets(), low, high, reverse=reverse):
        if (row := store.row(summary_key(RunId(bytes=place[-16:])))) is not None:
            summary = decode_summary(row)
            # The run may have moved on since its list was read; and accounts never rest on a hash.
            if wanted.status in (None, summary.status) and wanted.account in (
                None,
                summary.account,
            ):
                yield summary


def find_pending(
    store: Store, account: str | None, stranded: Iterable[PendingItem], after: PendingItem | None
) -> Iterator[PendingItem]:
    low = b"" if after is None else item_place(after) + b"\0"
    prefix = b"p" + (facet() if account is None else facet("account", account))
    listed = (decode_item(row) for _, row in walk(store, prefix + low, prefix + b"\xff"))
    lost = sorted((item for item in stranded if item_place(item) >= low), key=item_place)
    return (item for item in merge(listed, lost, key=item_place) if account in (None, item.account))
