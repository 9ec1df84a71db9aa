"""Digests and record hashes, as `docs/log-format.md` specifies them."""

import struct
from collections.abc import Sequence
from hashlib import sha256
from uuid import UUID

from refold.store.interface import DamagedLog, Record

JSON_CODEC = 1
SALT_BYTES = 16
NO_HASH = bytes(32)
"""Stands for the previous hash in a stream's first record."""

_preimage = struct.Struct(">Q16sQqB32s32s").pack


def body_digest(salt: bytes, body: bytes) -> bytes:
    return sha256(salt + body).digest()


def record_hash(
    position: int, stream: bytes, seq: int, time: int, codec: int, digest: bytes, previous: bytes
) -> bytes:
    return sha256(_preimage(position, stream, seq, time, codec, digest, previous)).digest()


def flaw(record: Record, previous_hash: bytes) -> str | None:
    """What is wrong with a record, if anything. A body that is gone is the caller's to judge."""
    r = record
    if (r.body or r.salt) and (
        len(r.salt) != SALT_BYTES or body_digest(r.salt, r.body) != r.digest
    ):
        return "its body does not match its digest"
    try:
        found = record_hash(r.position, r.stream, r.seq, r.time, r.codec, r.digest, previous_hash)
    except struct.error:
        return "its header is malformed"
    if found != r.hash or len(r.stream) != 16 or len(r.digest) != 32:
        return "its hash does not match its header and the record before it"
    return None


def check_stream(records: Sequence[Record]) -> None:
    """Raise `DamagedLog` at the first bad record of a whole stream.

    A stream that is erased throughout passes: only `verify` can tell whether that was recorded.
    """
    previous_hash = NO_HASH
    for seq, record in enumerate(records, 1):
        if record.seq != seq:
            problem = f"it stands where number {seq} should"
        elif bool(record.body) != bool(records[0].body):
            problem = "only a part of its stream has bodies"
        elif (found := flaw(record, previous_hash)) is None:
            previous_hash = record.hash
            continue
        else:
            problem = found
        raise DamagedLog(f"{describe(record)} is damaged: {problem}", record.position)


def broken_chain(stream: bytes, seq: int) -> DamagedLog:
    return DamagedLog(f"stream {stream_name(stream)} is damaged: its chain breaks at number {seq}")


def describe(record: Record) -> str:
    return f"record {record.position} (number {record.seq} of stream {stream_name(record.stream)})"


def stream_name(stream: bytes) -> str:
    return str(UUID(bytes=stream)) if len(stream) == 16 else stream.hex()
