"""One handle on a log in a directory."""

import heapq
import threading
import time
from collections.abc import Callable, Collection, Sequence
from itertools import islice
from pathlib import Path
from typing import TypeVar

from msgspec.structs import replace

from refold.store.interface import (
    SCAN_BYTES,
    Append,
    DamagedLog,
    Head,
    Link,
    Record,
    Refusal,
    StoreError,
)
from refold.store.local import blocks
from refold.store.local.environment import Environment, explained
from refold.store.local.tables import HELD, RESTING, ROW, Tables
from refold.store.plan import Plan, holds, queue_bytes

POLL_SECONDS = 0.01
"""How soon `wait` notices a commit of another process."""

_T = TypeVar("_T")


class LocalStore:
    """Implements `Store`, where its methods are described."""

    def __init__(self, path: Path, *, create: bool) -> None:
        self._environment = Environment.acquire(path, create=create)
        self._lock = threading.Lock()
        self._closed = False
        self._owner = 0
        self._queues: set[bytes] = set()

    def commit(self, batches: Sequence[Sequence[Append]]) -> list[int | Refusal]:
        if not self._owner and holds(batches):
            self._become_owner()
        streams = {append.stream for batch in batches for append in batch}
        environment = self._environment

        def work(tables: Tables) -> list[int | Refusal]:
            state = tables.state()
            plan = Plan(state.size, tables.heads(streams), self._owner, environment.owners.alive)
            results = plan.add(batches)
            tables.write(state, plan)
            return results

        results = self._transact(work, write=True)
        with environment.grew:
            environment.grew.notify_all()
        return results

    def size(self) -> int:
        return self._transact(Tables.state).size

    def head(self, stream: bytes) -> int:
        head = self._transact(lambda tables: tables.heads([stream])).get(stream)
        return head.seq if head else 0

    def read(self, stream: bytes, after: int = 0) -> list[Record]:
        def work(tables: Tables) -> list[Record]:
            head = tables.heads([stream]).get(stream)
            return tables.chain(head, after) if head else []

        return self._transact(work)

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

        return self._transact(work)

    def links(self, positions: Collection[int]) -> dict[int, Link]:
        def link(tables: Tables, position: int) -> Link:
            block, first, _ = tables.block(position)
            record = blocks.record_at(block, first, position)
            return Link(position, record.stream, record.seq, record.hash)

        return self._transact(lambda tables: {at: link(tables, at) for at in positions})

    def heads(self, after: bytes, limit: int) -> list[Head]:
        def work(tables: Tables) -> list[Head]:
            both = tables.heads_in(HELD, after), tables.heads_in(RESTING, after)
            return list(islice(heapq.merge(*both, key=lambda head: head.stream), limit))

        return self._transact(work)

    def wait(self, after: int, timeout: float) -> int:
        deadline = time.monotonic() + timeout
        grew = self._environment.grew
        while (size := self.size()) <= after and (left := deadline - time.monotonic()) > 0:
            with grew:
                grew.wait(min(left, POLL_SECONDS))
        return size

    def row(self, key: bytes) -> bytes | None:
        def work(tables: Tables) -> bytes | None:
            value = tables.txn.get(ROW + key)
            return None if value is None else bytes(value)

        return self._transact(work)

    def rows(
        self, start: bytes, stop: bytes, limit: int, *, reverse: bool = False
    ) -> list[tuple[bytes, bytes]]:
        def work(tables: Tables) -> list[tuple[bytes, bytes]]:
            found = tables.between(ROW + start, ROW + stop, reverse=reverse)
            return [(key[1:], value) for key, value in islice(found, limit)]

        return self._transact(work)

    def serve(self, queue: str) -> None:
        name = queue_bytes(queue)
        self._become_owner()
        self._queues.add(name)
        self._transact(lambda tables: tables.put_owner(self._owner, self._queues), write=True)

    def served(self, queue: str) -> bool:
        name, alive = queue_bytes(queue), self._environment.owners.alive
        return self._transact(
            lambda tables: any(name in names and alive(o) for o, names in tables.owners().items())
        )

    def queues(self) -> list[str]:
        self._release_the_dead()
        return self._transact(lambda tables: sorted(tables.queues()))

    def due(self, queues: Collection[str], now: int, limit: int) -> list[tuple[str, bytes]]:
        def work(tables: Tables) -> list[tuple[str, bytes]]:
            wakes = heapq.merge(*(tables.wakes(queue, now) for queue in set(queues)))
            return [(queue, stream) for _, queue, stream in islice(wakes, limit)]

        self._release_the_dead()
        return self._transact(work)

    def poked(self) -> list[bytes]:
        return self._transact(lambda tables: tables.pokes(self._owner))

    def close(self) -> None:
        if self._environment.inherited:
            return  # it is the parent's to close
        with self._lock:
            if self._closed:
                return
            self._closed = True
        try:
            if self._owner:
                with explained(self._environment.path):
                    self._environment.owners.end(self._owner)
        finally:
            self._environment.release()

    def _transact(self, work: Callable[[Tables], _T], *, write: bool = False) -> _T:
        self._check_open()
        return self._environment.transact(work, write=write)

    def _check_open(self) -> None:
        if self._environment.inherited:
            raise StoreError(
                f"the log at {self._environment.path} was opened before this process forked:"
                " open it again in the child"
            )
        if self._closed:
            raise StoreError(f"the log at {self._environment.path} is closed")

    def _become_owner(self) -> None:
        self._check_open()
        owners = self._environment.owners
        with self._lock, explained(self._environment.path):
            if self._owner:
                return
            owner = owners.begin()
            try:
                self._transact(lambda tables: tables.put_owner(owner, ()), write=True)
            except BaseException:
                owners.end(owner)
                raise
            self._owner = owner

    def _release_the_dead(self) -> None:
        """Put what dead owners held to rest, where its wakes are indexed."""
        owners = self._environment.owners
        dead = self._transact(lambda tables: {o for o in tables.owners() if not owners.alive(o)})

        def work(tables: Tables) -> None:
            state = tables.state()
            held = {head.stream: head for head in tables.heads_in(HELD) if head.owner in dead}
            plan = Plan(state.size, held, self._owner, owners.alive)
            plan.heads = {s: replace(head, owner=0, poked=False) for s, head in held.items()}
            tables.write(state, plan)
            for owner in dead:
                tables.delete_owner(owner)
                owners.forget(owner)

        if dead:
            self._transact(work, write=True)
