"""Reading records, heads and rows of a log in a directory."""

import heapq
from collections.abc import Callable, Collection
from itertools import islice
from typing import TypeVar

from refold.store.interface import SCAN_BYTES, DamagedLog, Head, Link, Record
from refold.store.local import blocks
from refold.store.local.tables import HELD, RESTING, ROW, Tables

_T = TypeVar("_T")


class Reader:
    """The reading half of `Store`. Subclasses say which transaction it reads in."""

    def _read(self, work: Callable[[Tables], _T]) -> _T:
        raise NotImplementedError

    def size(self) -> int:
        return self._read(Tables.state).size

    def head(self, stream: bytes) -> int:
        head = self._read(lambda tables: tables.heads([stream])).get(stream)
        return head.seq if head else 0

    def read(self, stream: bytes, after: int = 0) -> list[Record]:
        def work(tables: Tables) -> list[Record]:
            head = tables.heads([stream]).get(stream)
            return tables.chain(head, after) if head else []

        return self._read(work)

    def scan(self, after: int, limit: int) -> list[Record]:
        def work(tables: Tables) -> list[Record]:
            records: list[Record] = []
            total = 0
            try:
                for record in tables.records(after + 1, min(tables.state().size, after + limit)):
                    records.append(record)
                    total += len(record.body)
                    if total >= SCAN_BYTES:
                        break
            except DamagedLog:
                if not records:  # otherwise the next scan reports it, after what precedes it
                    raise
            return records

        return self._read(work)

    def links(self, positions: Collection[int]) -> dict[int, Link]:
        def link(tables: Tables, position: int) -> Link:
            block, first, _ = tables.block(position)
            record = blocks.record_at(block, first, position)
            return Link(position, record.stream, record.seq, record.hash)

        return self._read(lambda tables: {at: link(tables, at) for at in positions})

    def heads(self, after: bytes, limit: int) -> list[Head]:
        def work(tables: Tables) -> list[Head]:
            both = tables.heads_in(HELD, after), tables.heads_in(RESTING, after)
            return list(islice(heapq.merge(*both, key=lambda head: head.stream), limit))

        return self._read(work)

    def row(self, key: bytes) -> bytes | None:
        def work(tables: Tables) -> bytes | None:
            value = tables.txn.get(ROW + key)
            return None if value is None else bytes(value)

        return self._read(work)

    def rows(
        self, start: bytes, stop: bytes, limit: int, *, reverse: bool = False
    ) -> list[tuple[bytes, bytes]]:
        def work(tables: Tables) -> list[tuple[bytes, bytes]]:
            found = tables.between(ROW + start, ROW + stop, reverse=reverse)
            return [(key[1:], value) for key, value in islice(found, limit)]

        return self._read(work)

    def restored_at(self) -> int | None:
        return self._read(Tables.state).restored_at


class PinnedReader(Reader):
    def __init__(self, tables: Tables) -> None:
        self._tables = tables

    def _read(self, work: Callable[[Tables], _T]) -> _T:
        return work(self._tables)
