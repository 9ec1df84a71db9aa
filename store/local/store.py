"""One handle on a log in a directory."""

import heapq
import threading
import time
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from itertools import islice
from pathlib import Path
from typing import TypeVar

from msgspec.structs import replace

from refold.store.guards import check_finished, check_usable
from refold.store.interface import ERASURES, Append, Refusal, Snapshot, StoreError
from refold.store.local import scrubbing, sharing
from refold.store.local.directory import explained
from refold.store.local.reader import PinnedReader, Reader
from refold.store.local.tables import HELD, Tables
from refold.store.plan import Plan, holds, queue_bytes

POLL_SECONDS = 0.01
"""How soon `wait` notices a commit of another process."""

_T = TypeVar("_T")


class LocalStore(Reader):
    """Implements `Store`, where its methods are described."""

    local = True

    def __init__(self, path: Path, *, create: bool) -> None:
        self._environment = sharing.acquire(path, create=create)
        self._lock = threading.Lock()
        self._closed = False
        self._owner = 0
        self._queues: set[bytes] = set()
        try:
            state = self._read(Tables.state)
            check_finished(state.copying, str(path))
            if state.unscrubbed:
                with suppress(StoreError):  # it stays marked, and the log is usable meanwhile
                    scrubbing.scrub(self._environment, patience=0)
        except BaseException:
            self.close()
            raise

    def commit(self, batches: Sequence[Sequence[Append]]) -> list[int | Refusal]:
        if not self._owner and holds(batches):
            self._become_owner()
        streams = {append.stream for batch in batches for append in batch}

        def work(tables: Tables) -> list[int | Refusal]:
            plan = self._plan(tables, streams)
            results = plan.add(batches)
            tables.write(plan)
            return results

        results = self._write(work)
        with self._environment.grew:
            self._environment.grew.notify_all()
        return results

    def erase(
        self,
        streams: Mapping[bytes, int],
        time: int,
        rows: Mapping[bytes, bytes | None] | None = None,
        batch: Sequence[Append] = (),
    ) -> int:
        def work(tables: Tables) -> int:
            plan = self._plan(tables, {*streams, ERASURES, *(append.stream for append in batch)})
            doomed = plan.erase(streams, time, rows, batch)
            tables.write(plan)
            if tables.blank(doomed) or plan.rows:
                tables.mark_unscrubbed()
            return plan.size

        if holds([batch]):
            self._become_owner()
        size = self._write(work)
        scrubbing.scrub(self._environment, scrubbing.PATIENCE_SECONDS)
        return size

    @contextmanager
    def snapshot(self) -> Iterator[Snapshot]:
        self._check_open()
        with self._environment.pinned() as tables:
            yield PinnedReader(tables)

    def wait(self, after: int, timeout: float) -> int:
        deadline = time.monotonic() + timeout
        grew = self._environment.grew
        while (size := self.size()) <= after and (left := deadline - time.monotonic()) > 0:
            with grew:
                grew.wait(min(left, POLL_SECONDS))
        return size

    def serve(self, queue: str) -> None:
        name = queue_bytes(queue)
        self._become_owner()
        self._queues.add(name)
        self._write(lambda tables: tables.put_owner(self._owner, self._queues))

    def served(self, queue: str) -> bool:
        name, alive = queue_bytes(queue), self._environment.owners.alive
        return self._read(
            lambda tables: any(name in names and alive(o) for o, names in tables.owners().items())
        )

    def queues(self) -> list[str]:
        self._release_the_dead()
        return self._read(lambda tables: sorted(tables.queues()))

    def due(self, queues: Collection[str], now: int, limit: int) -> list[tuple[str, bytes]]:
        def work(tables: Tables) -> list[tuple[str, bytes]]:
            wakes = heapq.merge(*(tables.wakes(queue, now) for queue in set(queues)))
            return [(queue, stream) for _, queue, stream in islice(wakes, limit)]

        self._release_the_dead()
        return self._read(work)

    def poked(self) -> list[bytes]:
        return self._read(lambda tables: tables.pokes(self._owner))

    def busy(self) -> bool:
        def work(tables: Tables) -> bool:
            alive = self._environment.owners.alive
            live = {owner: queues for owner, queues in tables.owners().items() if alive(owner)}
            return any(live.values()) or any(head.owner in live for head in tables.heads_in(HELD))

        return self._read(work)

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
            sharing.release(self._environment)

    def _read(self, work: Callable[[Tables], _T]) -> _T:
        self._check_open()
        return self._environment.transact(work)

    def _write(self, work: Callable[[Tables], _T]) -> _T:
        self._check_open()
        return self._environment.transact(work, write=True)

    def _check_open(self) -> None:
        environment = self._environment
        check_usable(environment.path, inherited=environment.inherited, closed=self._closed)

    def _plan(self, tables: Tables, streams: Collection[bytes]) -> Plan:
        owners = self._environment.owners
        if self._owner and not tables.has_owner(self._owner):
            # Other code in this process has opened our file, and so dropped our lock.
            owners.renew(self._owner)
            tables.put_owner(self._owner, self._queues)
        return Plan(tables.state().size, tables.heads(streams), self._owner, owners.alive)

    def _become_owner(self) -> None:
        self._check_open()
        owners = self._environment.owners
        with self._lock, explained(self._environment.path):
            if self._owner:
                return
            owner = owners.begin()
            try:
                self._write(lambda tables: tables.put_owner(owner, ()))
            except BaseException:
                owners.end(owner)
                raise
            self._owner = owner

    def _release_the_dead(self) -> None:
        """Put what dead owners held to rest, where its wakes are indexed."""
        owners = self._environment.owners
        dead = self._read(lambda tables: {o for o in tables.owners() if not owners.alive(o)})

        def work(tables: Tables) -> None:
            held = {head.stream: head for head in tables.heads_in(HELD) if head.owner in dead}
            tables.put_heads(held, {s: replace(h, owner=0, poked=False) for s, h in held.items()})
            for owner in dead:
                tables.delete_owner(owner)
                owners.forget(owner)

        if dead:
            self._write(work)
