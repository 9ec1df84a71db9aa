"""Whose a stream is, as its first event says. Nothing else of the record is built."""

import msgspec
from msgspec import Struct

from refold.events.codec import EVENT_TYPES, UnreadableRecord
from refold.events.ids import RunId
from refold.events.values import to_foreign
from refold.store.interface import Record


class _Parent(Struct, gc=False):
    run_id: RunId


class _Fork(Struct, gc=False):
    source: RunId


class Opening(Struct, gc=False):
    type: str
    """The event's tag. The other fields are those of a run's start, where it has them."""
    agent: str = ""
    thread: str | None = None
    account: str | None = None
    ticket: int | None = None
    parent: _Parent | None = None
    fork: _Fork | None = None
    run_id: RunId | None = None
    """Of the run that queued a delivery."""


_split = msgspec.json.Decoder(list[msgspec.Raw]).decode
_decode = msgspec.json.Decoder(Opening, dec_hook=to_foreign).decode


def opening_of(first: Record) -> Opening:
    try:
        opening = _decode(_split(first.body)[0])
        if opening.type not in EVENT_TYPES:
            raise ValueError(f"no event has the type {opening.type[:64]!r}")
    except (ValueError, IndexError, RecursionError) as error:
        raise unreadable(first, error) from None
    return opening


def unreadable(record: Record, error: Exception) -> UnreadableRecord:
    return UnreadableRecord(
        f"record {record.position} is damaged or was written by a newer release of refold: {error}"
    )
