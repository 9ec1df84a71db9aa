"""The records by which the log remembers that streams were erased."""

from collections.abc import Iterable
from typing import Literal
from uuid import UUID

import msgspec

from refold.store.hashes import describe
from refold.store.interface import DamagedLog, Record


class _Erasure(msgspec.Struct):
    type: Literal["streams_erased"]
    streams: list[UUID]


def erasure_body(streams: Iterable[bytes]) -> bytes:
    return msgspec.json.encode([_Erasure("streams_erased", [UUID(bytes=s) for s in streams])])


def erased_by(record: Record) -> list[bytes]:
    try:
        erasures = msgspec.json.decode(record.body, type=list[_Erasure])
    except (ValueError, RecursionError):
        problem = f"{describe(record)} is damaged: it is not an erasure"
        raise DamagedLog(problem, record.position) from None
    return [stream.bytes for erasure in erasures for stream in erasure.streams]
