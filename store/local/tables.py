"""The keys and values of the log's one LMDB tree, as seen through one transaction.

The newest blocks, the state and the heads of held streams sort next to each other, so that
the usual commit dirties one path of the tree, however many streams are at rest.
"""

import struct
from collections.abc import Collection, Iterator, Mapping, Sequence
from typing import TYPE_CHECKING, Any, TypeVar

import msgspec
from msgspec import Struct
from msgspec.structs import replace

from refold.store.hashes import broken_chain
from refold.store.interface import DamagedLog, Head, Record
from refold.store.local import blocks
from refold.store.paging import missing
from refold.store.plan import Plan, queue_bytes

if TYPE_CHECKING:
    import lmdb

BLOCK, STATE, HELD, OWNER, POKE, RESTING, ROW, WAKE = (bytes([tag]) for tag in b"bchoprvw")

_T = TypeVar("_T")
_number = struct.Struct(">Q")
_block_key = struct.Struct(">cQ").pack
_encode = msgspec.msgpack.Encoder().encode


class State(Struct, array_like=True):
    size: int = 0
    loose_records: int = 0
    """How many of the last records are in small blocks that have yet to be joined."""
    loose_bytes: int = 0
    epoch: int = 0
    """Grows with each half of an erasure."""
    unscrubbed: bool = False
    copying: bool = False
    restored_at: int | None = None


_STATE = msgspec.msgpack.Decoder(State)
_HEAD = msgspec.msgpack.Decoder(Head)
_QUEUES = msgspec.msgpack.Decoder(list[bytes])


class Tables:
    """Nothing that it returns refers to the memory map."""

    def __init__(self, txn: "lmdb.Transaction[Any]") -> None:
        self.txn = txn
        self._state: State | None = None

    def state(self) -> State:
        if self._state is None:
            value = self.txn.get(STATE)
            if value is None:
                raise DamagedLog("the log has lost its state")
            self._state = _decode(_STATE, value)
        return self._state

    def mark_unscrubbed(self) -> None:
        state = self.state()
        state.unscrubbed = True
        state.epoch += 1
        self.put_state(state)

    def put_state(self, state: State) -> None:
        self.txn.put(STATE, _encode(state))

    def between(
        self, start: bytes, stop: bytes, *, reverse: bool = False
    ) -> Iterator[tuple[bytes, bytes]]:
        cursor = self.txn.cursor()
        if reverse:
            found = cursor.prev() if cursor.set_range(stop) else cursor.last()
        else:
            found = cursor.set_range(start)
        if found:
            for view, value in cursor.iterprev() if reverse else cursor.iternext():
                if not start <= (key := bytes(view)) < stop:
                    return
                yield key, bytes(value)

    def under(self, table: bytes, start: bytes = b"") -> Iterator[tuple[bytes, bytes]]:
        return self.between(table + start, bytes([table[0] + 1]))

    # Records

    def block(self, position: int) -> tuple[blocks.Block, int, int]:
        """The block that holds a position, and its first and last positions."""
        cursor = self.txn.cursor()
        if 0 < position < 2**64 and cursor.set_range(_block_key(BLOCK, position)):
            key, block = cursor.item()
            first = blocks.first_position(block)
            if len(key) == 9 and key[:1] == BLOCK and 0 < first <= position:
                return block, first, _number.unpack_from(key, 1)[0]
        raise missing(position)

    def records(self, start: int, end: int) -> Iterator[Record]:
        """From one position up to and including another."""
        while start <= end:
            block, first, last = self.block(start)
            for position in range(start, min(last, end) + 1):
                yield blocks.record_at(block, first, position)
            start = last + 1

    def chain(self, head: Head, after: int) -> list[Record]:
        """A stream's records after a sequence number, found backwards from its head."""
        stream, position = head.stream, head.position
        cursor, record_at, start_of = self.txn.cursor(), blocks.record_at, blocks.position_at
        seek, value = cursor.set_range, cursor.value
        block: blocks.Block = b""
        first = position + 1
        records = []
        for seq in range(head.seq, max(after, 0), -1):
            if position < first:
                found = position > 0 and seek(_block_key(BLOCK, position))
                if not found or len(block := value()) < 8:
                    raise broken_chain(stream, seq)
                (first,) = start_of(block)
            record = record_at(block, first, position)
            if record.seq != seq or record.stream != stream or record.previous >= position:
                raise broken_chain(stream, seq)
            records.append(record)
            position = record.previous
        if records and records[0].hash != head.hash:
            raise broken_chain(stream, head.seq)
        if after <= 0 and position:
            raise broken_chain(stream, 1)
        records.reverse()
        return records

    def add_records(self, records: Sequence[Record]) -> None:
        """Small blocks stay loose until together they fill one, and are then joined."""
        state = self.state()
        for part in blocks.split(records):
            block = blocks.pack(part)
            if state.loose_bytes + len(block) < blocks.FULL_BYTES:
                state.loose_records += len(part)
                state.loose_bytes += len(block)
            elif state.loose_records:
                start = state.size - state.loose_records + 1
                block = blocks.pack([*self.records(start, state.size), *part])
                for key, _ in list(self.under(BLOCK, _number.pack(start))):
                    self.txn.delete(key)
                state.loose_records = state.loose_bytes = 0
            state.size = part[-1].position
            self.txn.put(_block_key(BLOCK, state.size), block)
        self.put_state(state)

    def blank(self, heads: Collection[Head]) -> bool:
        """Rewrite streams' blocks without their bodies and salts. Says whether they had any."""
        streams = {head.stream for head in heads}
        positions = [r.position for head in heads for r in self.chain(head, 0) if r.body]
        last = 0
        for position in sorted(positions):
            if position > last:
                _, first, last = self.block(position)
                records = [
                    replace(record, salt=b"", body=b"") if record.stream in streams else record
                    for record in self.records(first, last)
                ]
                self.txn.put(_block_key(BLOCK, last), blocks.pack(records))
        return bool(positions)

    # Streams

    def heads(self, streams: Collection[bytes]) -> dict[bytes, Head]:
        heads: dict[bytes, Head] = {}
        cursor = self.txn.cursor()
        for table in HELD, RESTING:
            if keys := [table + stream for stream in streams if stream not in heads]:
                for key, value in cursor.getmulti(keys):
                    head = _decode(_HEAD, value)
                    if head.stream != key[1:]:
                        raise broken_chain(bytes(key[1:]), head.seq)
                    heads[head.stream] = head
        return heads

    def heads_in(self, table: bytes, after: bytes = b"") -> Iterator[Head]:
        for key, value in self.under(table, after + b"\0"):
            head = _decode(_HEAD, value)
            if head.stream != key[1:]:
                raise broken_chain(key[1:], head.seq)
            yield head

    def write(self, plan: Plan) -> None:
        if plan.records:
            self.add_records(plan.records)
        if plan.rows:
            self.change({ROW + key: value for key, value in plan.rows.items()})
        self.put_heads(plan.before, plan.heads)

    def put_heads(self, before: Mapping[bytes, Head], heads: Mapping[bytes, Head]) -> None:
        changes: dict[bytes, bytes | None] = {}
        for stream, head in heads.items():
            old = before.get(stream)
            if old and head.owner and head.owner == old.owner and head.poked == old.poked:
                changes[HELD + stream] = _encode(head)  # the usual case: no index changes
            elif old != head:
                changes.update(dict.fromkeys(_entries(old) if old else ()))
                changes.update(_entries(head))
        self.change(changes)

    def change(self, changes: Mapping[bytes, bytes | None]) -> None:
        puts = []
        for key, value in changes.items():
            if value is None:
                self.txn.delete(key)
            else:
                puts.append((key, value))
        self.txn.cursor().putmulti(puts)

    # Owners and wakes

    def owners(self) -> dict[int, list[bytes]]:
        """Owners that have not been found dead yet, and the queues that they serve."""
        return {int.from_bytes(key[1:]): _decode(_QUEUES, v) for key, v in self.under(OWNER)}

    def has_owner(self, owner: int) -> bool:
        return self.txn.get(OWNER + _number.pack(owner)) is not None

    def put_owner(self, owner: int, queues: Collection[bytes]) -> None:
        self.txn.put(OWNER + _number.pack(owner), _encode(list(queues)))

    def delete_owner(self, owner: int) -> None:
        self.txn.delete(OWNER + _number.pack(owner))

    def pokes(self, owner: int) -> list[bytes]:
        keys = self.between(POKE + _number.pack(owner), POKE + _number.pack(owner + 1))
        return [key[9:] for key, _ in keys]

    def wakes(self, queue: str, now: int) -> Iterator[tuple[int, str, bytes]]:
        prefix = _queue_prefix(queue)
        last = prefix + _time_key(min(now, 2**63 - 1)) + b"\xff" * 17
        for key, _ in self.between(prefix, last):
            yield int.from_bytes(key[-24:-16]), queue, key[-16:]

    def queues(self) -> Iterator[str]:
        start = b""
        while found := next(self.under(WAKE, start), None):
            prefix = found[0][1:-24]
            yield prefix[1:].decode(errors="replace")
            start = prefix + b"\xff" * 25


def _entries(head: Head) -> dict[bytes, bytes]:
    """Everything that the tree holds for a head."""
    stream = head.stream
    if head == Head(stream):
        return {}
    entries = {(HELD if head.owner else RESTING) + stream: _encode(head)}
    if head.owner and head.poked:
        entries[POKE + _number.pack(head.owner) + stream] = b""
    if not head.owner and head.wake:
        entries[_queue_prefix(head.wake[0]) + _time_key(head.wake[1]) + stream] = b""
    return entries


def _queue_prefix(queue: str) -> bytes:
    name = queue_bytes(queue)
    return WAKE + bytes([len(name)]) + name


def _time_key(time: int) -> bytes:
    return _number.pack(time + 2**63)


def _decode(decoder: "msgspec.msgpack.Decoder[_T]", value: blocks.Block) -> _T:
    try:
        return decoder.decode(value)
    except (ValueError, RecursionError) as error:
        raise DamagedLog(f"the log's bookkeeping is damaged: {error}") from None
