"""The run index: view rows that are a function of one stream's state, and commit with it.

    r <run>                          the run's summary
    l <facet> <started> <run>        the runs that share a facet, by age
    p <facet> <since> <item>         a pending item

A facet is the hash of what its rows share, so keys are short and hold no names.
"""

from collections.abc import Iterator
from functools import lru_cache
from hashlib import sha256

import msgspec

from refold.events.ids import RunId
from refold.events.values import to_foreign
from refold.projections.state import PendingItem, RunState, RunSummary, micros
from refold.store.interface import Store

Rows = dict[bytes, bytes]
PAGE = 256

_encode = msgspec.json.Encoder().encode
decode_summary = msgspec.json.Decoder(RunSummary, dec_hook=to_foreign).decode
decode_item = msgspec.json.Decoder(PendingItem, dec_hook=to_foreign).decode


@lru_cache(maxsize=1024)
def facet(*shared: str | None) -> bytes:
    return sha256(ascii(shared).encode()).digest()[:8]


def stamp(time: int) -> bytes:
    return max(time, 0).to_bytes(8)


def summary_key(run_id: RunId) -> bytes:
    return b"r" + run_id.bytes


def _facets(summary: RunSummary) -> Iterator[bytes]:
    yield facet()
    yield facet("status", summary.status)
    yield facet("agent", summary.agent)
    if summary.account is not None:
        yield facet("account", summary.account)
    if summary.thread is not None:
        yield facet("thread", summary.thread)
    for tool in summary.tools:
        yield facet("tool", tool)
    for name, version in summary.prompts:
        yield facet("prompt", name)
        yield facet("prompt", name, version)


def item_place(item: PendingItem) -> bytes:
    return stamp(micros(item.since)) + item.id.encode()


def item_rows(item: PendingItem) -> Rows:
    facets = [facet()]
    if item.account is not None:
        facets.append(facet("account", item.account))
    if item.kind == "blocked":
        facets.append(facet("blocked"))
    return dict.fromkeys((b"p" + each + item_place(item) for each in facets), _encode(item))


def summary_rows(summary: RunSummary) -> Rows:
    place = stamp(micros(summary.started_at)) + summary.run_id.bytes
    rows = {b"l" + each + place: b"" for each in _facets(summary)}
    rows[summary_key(summary.run_id)] = _encode(summary)
    return rows


def run_rows(state: RunState) -> Rows:
    if state.summary is None:
        return {}
    rows = summary_rows(state.summary)
    for item in state.items.values():
        rows |= item_rows(item.shown)
    return rows


def changed_rows(old: Rows, new: Rows) -> dict[bytes, bytes | None]:
    changes: dict[bytes, bytes | None] = dict.fromkeys(old.keys() - new.keys())
    changes.update({key: value for key, value in new.items() if old.get(key) != value})
    return changes


def walk(
    store: Store, start: bytes, stop: bytes, *, reverse: bool = False
) -> Iterator[tuple[bytes, bytes]]:
    """The rows from `start` up to `stop`, read a page at a time so that no snapshot stays open."""
    while page := store.rows(start, stop, PAGE, reverse=reverse):
        yield from page
        if len(page) < PAGE:
            return
        if reverse:
            stop = page[-1][0]
        else:
            start = page[-1][0] + b"\0"
