"""Runs of consecutive records, packed into one value: fixed-size headers, then the bodies.

A value per record would leave about a third of every page empty, and cost a call per record.
"""

import struct
import zlib
from collections.abc import Iterator, Sequence

from refold.store.interface import MAX_BODY_BYTES, DamagedLog, Record
from refold.store.paging import missing

HEADER = struct.Struct(">Q16sQqB32s32s16sQBII")
FULL_BYTES = 30 * 1024
"""From this size on, a block wastes little of its last page and is left as it is.

It is just short of whole pages, so that the record which crosses it seldom starts another.
"""
COMPRESS_FROM_BYTES = 4096

_PLAIN, _ZLIB, _ERASED = range(3)
_HEADER_BYTES = HEADER.size
_header_at = HEADER.unpack_from
position_at = struct.Struct(">Q").unpack_from

Block = bytes | memoryview


def pack(records: Sequence[Record]) -> bytes:
    headers, bodies = [], []
    offset = _HEADER_BYTES * len(records)
    for r in records:
        body, packing = r.body, _PLAIN
        if not body:
            packing = _ERASED
        elif len(body) >= COMPRESS_FROM_BYTES:
            body, packing = _compressed(body)
        headers.append(
            HEADER.pack(
                r.position, r.stream, r.seq, r.time, r.codec, r.digest, r.hash, r.salt,
                r.previous, packing, offset, len(body),
            )
        )  # fmt: skip
        bodies.append(body)
        offset += len(body)
    return b"".join(headers + bodies)


def split(records: Sequence[Record]) -> Iterator[Sequence[Record]]:
    """Cut a commit's records into blocks small enough to be rewritten by an erasure."""
    start = total = 0
    for end, record in enumerate(records, 1):
        total += _HEADER_BYTES + len(record.body)
        if total >= 4 * FULL_BYTES or end == len(records):
            yield records[start:end]
            start, total = end, 0


def first_position(block: Block) -> int:
    return position_at(block)[0] if len(block) >= _HEADER_BYTES else 0


def record_at(block: Block, first: int, position: int) -> Record:
    """The record at a position of the log, from a block that begins at position `first`."""
    try:
        found, stream, seq, time, codec, digest, hash_, salt, previous, packing, start, length = (
            _header_at(block, (position - first) * _HEADER_BYTES)
        )
    except (struct.error, OverflowError, IndexError):
        raise missing(position) from None
    if found != position:
        raise missing(position)
    body = b"" + block[start : start + length]  # a copy, and quicker than `bytes`
    if len(body) != length:
        raise _unreadable(position)
    if packing == _ZLIB:
        body = _decompressed(body, position)
    elif packing == _ERASED and not length and not any(salt):
        salt = b""
    elif packing != _PLAIN or not length:
        raise _unreadable(position)
    return Record(position, stream, seq, time, codec, digest, hash_, salt, body, previous)


def _unreadable(position: int) -> DamagedLog:
    return DamagedLog(f"record {position} is damaged: its body cannot be read", position)


def _compressed(body: bytes) -> tuple[bytes, int]:
    smaller = zlib.compress(body, 1)
    # Reading it back is several times slower, which a small saving does not pay for.
    return (smaller, _ZLIB) if len(smaller) <= len(body) * 2 // 3 else (body, _PLAIN)


def _decompressed(data: bytes, position: int) -> bytes:
    inflater = zlib.decompressobj()
    try:
        body = inflater.decompress(data, MAX_BODY_BYTES + 1)
    except zlib.error:
        raise _unreadable(position) from None
    if not inflater.eof or inflater.unused_data:
        raise _unreadable(position)
    return body
