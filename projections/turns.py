"""Queues of turns. Runs take turns at a thread, and at a case, through a stream of its own.

q <stream> <ticket>    a run in the queue; the first has the turn
t <stream>             the last run that had the turn
"""

from collections.abc import Iterator
from itertools import groupby

import msgspec
from msgspec import Struct

from refold.events.ids import RunId, derive
from refold.events.shared import TurnEnded, TurnQueued
from refold.events.values import to_foreign
from refold.projections.index import walk
from refold.store.interface import Store

decode_queued = msgspec.json.Decoder(TurnQueued, dec_hook=to_foreign).decode


def thread_stream(account: str | None, thread: str) -> bytes:
    return derive("thread", account, thread).bytes


def case_stream(account: str | None, workflow: str, case_id: str) -> bytes:
    return derive("case", account, workflow, case_id).bytes


def case_queue_stream(account: str | None, workflow: str, case_id: str) -> bytes:
    return derive("case queue", account, workflow, case_id).bytes


def turn_rows(stream: bytes, seq: int, event: TurnQueued | TurnEnded) -> dict[bytes, bytes | None]:
    """The fold of a queue's stream: how one event changes its rows."""
    if isinstance(event, TurnQueued):
        return {b"q" + stream + seq.to_bytes(8): msgspec.json.encode(event)}
    rows: dict[bytes, bytes | None] = {b"q" + stream + event.ticket.to_bytes(8): None}
    if event.taken:
        rows[b"t" + stream] = event.run_id.bytes
    if event.erased:
        rows[b"t" + stream] = None
    return rows


class Queue(Struct, frozen=True):
    """The front of a queue. An append that expects `seq` succeeds only if this is still true."""

    stream: bytes
    seq: int
    holder: TurnQueued | None
    next: TurnQueued | None
    last: RunId | None


def read_queue(store: Store, stream: bytes) -> Queue:
    seq = store.head(stream)  # first, so that the rows are at least as new
    if seq == 0:
        return Queue(stream, 0, None, None, None)
    front = [decode_queued(row) for _, row in store.rows(b"q" + stream, b"q" + stream + b"\xff", 2)]
    last = store.row(b"t" + stream)
    holder, following, *_ = (*front, None, None)
    return Queue(stream, seq, holder, following, None if last is None else RunId(bytes=last))


def all_queues(store: Store) -> Iterator[tuple[bytes, dict[int, TurnQueued]]]:
    """The stream of each queue that is not empty, with its turns by ticket, in order."""
    for stream, rows in groupby(walk(store, b"q", b"r"), lambda row: row[0][1:17]):
        yield stream, {int.from_bytes(key[17:]): decode_queued(row) for key, row in rows}
