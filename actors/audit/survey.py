"""Finding every run of a log from its records alone, since an audit cannot trust the index."""

import sqlite3
from collections.abc import Collection, Iterator
from contextlib import closing

from refold.events import codec
from refold.events.ids import RunId
from refold.projections.openings import opening_of
from refold.projections.turns import thread_stream
from refold.store.interface import ERASURES, Record, Store
from refold.store.paging import pages


def _place(record: Record, agents: Collection[str] | None) -> bytes | None:
    """What a run is grouped by, or None if the stream is known not to be a wanted run."""
    try:
        first = opening_of(record)
    except codec.UnreadableRecord:
        return b""  # whoever reads it will say that it is erased or damaged
    if first.type != "run_started" or (agents is not None and first.agent not in agents):
        return None
    if first.thread is None or first.ticket is None:
        return b""
    return thread_stream(first.account, first.thread)


def runs_by_thread(
    store: Store, agents: Collection[str] | None = None
) -> Iterator[tuple[RunId, int, int]]:
    """Each run with its number and their total. The turns of a thread come together, in order."""
    # A nameless database spills to a temporary file, so memory is bounded. It holds only ids.
    with closing(sqlite3.connect("", check_same_thread=False)) as sorter:
        sorter.execute("create table runs (place, position, stream)")
        placed = (
            (_place(record, agents), record.position, record.stream)
            for page in pages(store, store.size())
            for record in page
            if record.seq == 1 and record.stream != ERASURES
        )
        rows = (row for row in placed if row[0] is not None)
        total = sorter.executemany("insert into runs values (?, ?, ?)", rows).rowcount
        ordered = sorter.execute("select stream from runs order by place, position")
        for number, (stream,) in enumerate(ordered, 1):
            yield RunId(bytes=stream), number, total
