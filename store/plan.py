"""What a commit changes. Every back end loads heads, plans here, and writes the plan down."""

import os
from collections.abc import Callable, Collection, Mapping, Sequence

from msgspec.structs import replace

from refold.events.errors import InvalidInput
from refold.store.erasures import erasure_body
from refold.store.hashes import JSON_CODEC, SALT_BYTES, body_digest, record_hash, stream_name
from refold.store.interface import (
    ANY,
    ERASURES,
    MAX_BODY_BYTES,
    MAX_NAME_BYTES,
    Append,
    Claim,
    Conflict,
    Erased,
    Head,
    Held,
    Record,
    Refusal,
)

_GUEST, _HOLD = Claim.GUEST, Claim.HOLD


class Plan:
    """The records, heads and rows that batches lead to, from the heads of their streams."""

    def __init__(
        self, size: int, before: Mapping[bytes, Head], owner: int, alive: Callable[[int], bool]
    ) -> None:
        self.size = size
        self.before = before
        self.records: list[Record] = []
        self.heads: dict[bytes, Head] = {}
        self.rows: dict[bytes, bytes | None] = {}
        self.lost: Collection[bytes] = ()
        """Streams that were taken from this owner without its knowing."""
        self._owner = owner
        self._alive = alive
        self._erasing = False

    def add(self, batches: Sequence[Sequence[Append]]) -> list[int | Refusal]:
        salts = os.urandom(SALT_BYTES * sum(map(len, batches)))
        used = 0
        results: list[int | Refusal] = []
        for batch in batches:
            heads: dict[bytes, Head] = {}
            size, kept = self.size, len(self.records)
            try:
                for append in batch:
                    stream = append.stream
                    head = heads.get(stream) or self.head(stream)
                    heads[stream] = self._apply(append, head, salts[used : used + SALT_BYTES])
                    used += SALT_BYTES
            except Refusal as refusal:
                self.size = size
                del self.records[kept:]
                results.append(refusal.with_traceback(None))
                continue
            self.heads.update(heads)
            for append in batch:
                if append.rows:
                    self.rows.update(append.rows)
            results.append(self.size)
        return results

    def erase(
        self,
        streams: Mapping[bytes, int],
        time: int,
        rows: Mapping[bytes, bytes | None] | None,
        batch: Sequence[Append],
    ) -> list[Head]:
        """Plan `Store.erase` or raise its refusal. Returns the heads whose records must go."""
        doomed = [stream for stream in streams if not self.head(stream).erased]
        self._add_or_raise([Append(s, streams[s], time, b"", None, Claim.RELEASE) for s in doomed])
        for stream in doomed:
            self.heads[stream] = replace(self.heads[stream], erased=True)
        self._add_or_raise(batch)
        self._erasing = True
        body = erasure_body(doomed) if doomed else b""
        self._add_or_raise([Append(ERASURES, ANY, time, body, rows)])
        return [self.heads[stream] for stream in doomed]

    def _add_or_raise(self, batch: Sequence[Append]) -> None:
        (result,) = self.add([batch])
        if isinstance(result, Refusal):
            raise result

    def head(self, stream: bytes) -> Head:
        return self.heads.get(stream) or self.before.get(stream) or Head(stream)

    def _apply(self, append: Append, head: Head, salt: bytes) -> Head:
        stream, claim, wake = append.stream, append.claim, append.wake
        seq, position, last_hash, owner = head.seq, head.position, head.hash, head.owner
        # An append that only checks the sequence number guards a view against an erasure.
        if (
            stream == ERASURES
            and not self._erasing
            and (append.body or wake or claim is not _GUEST)
        ):
            raise Refusal(stream, "only the store itself writes to its stream of erasures")
        if head.erased:
            raise Erased(stream, f"stream {stream_name(stream)} was erased")
        if claim is not _GUEST and owner and owner != self._owner and self._alive(owner):
            raise Held(stream, f"stream {stream_name(stream)} is held by another live owner")
        if claim is not _GUEST and stream in self.lost:
            raise Held(stream, f"stream {stream_name(stream)} was lost while its owner was cut off")
        if append.expected != seq and append.expected != ANY:
            name = stream_name(stream)
            raise Conflict(stream, f"stream {name} is at number {seq}, not {append.expected}")
        if problem := _invalid(append, head):
            raise Refusal(stream, f"cannot append to stream {stream_name(stream)}: {problem}")

        if body := append.body:
            previous, time = position, append.time
            self.size = position = self.size + 1
            seq += 1
            digest = body_digest(salt, body)
            last_hash = record_hash(position, stream, seq, time, JSON_CODEC, digest, last_hash)
            self.records.append(
                Record(
                    position, stream, seq, time, JSON_CODEC, digest, last_hash, salt, body, previous
                )
            )

        if claim is not _GUEST:
            return Head(
                stream, seq, position, last_hash, self._owner if claim is _HOLD else 0, wake
            )
        poked = head.poked or (wake is not None and owner != 0)
        if wake is None or (head.wake is not None and head.wake[1] <= wake[1]):
            wake = head.wake
        return Head(stream, seq, position, last_hash, owner, wake, poked)


def holds(batches: Sequence[Sequence[Append]]) -> bool:
    """Whether whoever commits these must be an owner."""
    return any(append.claim is _HOLD for batch in batches for append in batch)


def queue_bytes(queue: str) -> bytes:
    name = queue.encode(errors="surrogatepass")
    if len(name) > MAX_NAME_BYTES:
        raise InvalidInput(f"a queue's name has {len(name)} bytes; the limit is {MAX_NAME_BYTES}")
    return name


def _invalid(append: Append, head: Head) -> str | None:
    """Past a limit, an append is refused on its own, so that it cannot fail a whole group."""
    if len(append.stream) != 16:
        return "a stream is named by 16 bytes"
    if len(append.body) > MAX_BODY_BYTES:
        return f"the body has {len(append.body):,} bytes; the limit is {MAX_BODY_BYTES:,}"
    if not _is_time(append.time):
        return "its time is not a 64-bit integer"
    if append.rows and max(map(len, append.rows)) > MAX_NAME_BYTES:
        return f"a row's key is longer than {MAX_NAME_BYTES} bytes"
    if append.wake is not None and append.wake != head.wake:
        queue, time = append.wake
        if not _is_time(time):
            return "the time of its wake is not a 64-bit integer"
        try:
            queue.encode()
            queue_bytes(queue)
        except ValueError as error:
            return str(error)
    return None


def _is_time(value: int) -> bool:
    return type(value) is int and -(2**63) <= value < 2**63
