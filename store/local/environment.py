"""A log's LMDB environment: mapping it, and running transactions in it."""

import threading
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import TypeVar, cast

import lmdb

from refold.store.interface import StoreError
from refold.store.local import directory, pages
from refold.store.local.directory import DATA, MARKER, OWNERS, explain, explained, locked
from refold.store.local.gate import Gate
from refold.store.local.owners import Owners
from refold.store.local.tables import STATE, State, Tables

MIN_MAP_BYTES = 16 * 2**30
"""Only addresses are reserved. A log that outgrows its map is mapped anew."""
MAX_READERS = 1024
READER_CHECK_SECONDS = 1.0

_T = TypeVar("_T")


class Environment:
    def __init__(self, path: Path, *, copying: bool) -> None:
        """Open the log, creating it if there is none."""
        self.path = path
        self.owners = Owners(path / OWNERS)
        self.grew = threading.Condition()
        self.gate = Gate()
        """Every transaction passes through it, since unmapping under one would crash it."""
        self.handles = 0
        self.inherited = False
        self._closed = False
        self._map_bytes = MIN_MAP_BYTES
        self._lmdb: lmdb.Environment | None = None
        self._epoch: int | None = None
        self._next_reader_check = 0.0
        try:
            with locked(path):
                if (path / MARKER).exists():
                    directory.check_marker(path)
                else:
                    self._create(State(copying=copying))
            self.transact(lambda _: pages.check(path / DATA))
        except BaseException:
            self.close()
            raise

    def close(self) -> None:
        with self.gate.alone():
            self._closed = True
            self._unmap()

    def discard(self) -> None:
        if self._lmdb is not None:
            self._lmdb.close()
        self._lmdb = self._epoch = None

    def transact(self, work: Callable[[Tables], _T], *, write: bool = False) -> _T:
        """Do some work in one transaction. It may be started again, and must not nest."""
        ticket = object()
        while True:
            try:
                env, tables = self._begin(ticket, write)
                if not write:
                    with tables.txn:
                        return work(tables)
                with self._committing(tables):
                    if self._buffers_are_clean(tables):
                        return work(tables)
                growth = 1
            except lmdb.MapFullError:
                growth = 2
            except (lmdb.Error, OSError) as error:
                raise explain(self.path, error) from error
            finally:
                self.gate.leave(ticket)
            self._remap(env, growth)

    @contextmanager
    def pinned(self) -> Iterator[Tables]:
        ticket = object()
        try:
            with explained(self.path):
                _, tables = self._begin(ticket, write=False)
                with tables.txn:
                    yield tables
        finally:
            self.gate.leave(ticket)

    def readers_before(self, transaction: int) -> set[int]:
        """The live processes that read an earlier snapshot. The caller holds a transaction."""
        env = cast(lmdb.Environment, self._lmdb)
        env.reader_check()
        slots = (line.split() for line in env.readers().splitlines()[1:])
        return {int(pid) for pid, _, read in slots if read != "-" and int(read) < transaction}

    @contextmanager
    def _committing(self, tables: Tables) -> Iterator[None]:
        try:
            yield
        except BaseException:
            # py-lmdb aborts only at a moment when no thread is reading, which might never come.
            with self.gate.held_back():
                tables.txn.abort()
            raise
        tables.txn.commit()

    def _buffers_are_clean(self, tables: Tables) -> bool:
        """LMDB reuses page buffers uncleared, and would write erased content back as padding."""
        if self._epoch is None:
            self._epoch = tables.state().epoch
        return self._epoch == tables.state().epoch

    def _begin(self, ticket: object, write: bool) -> tuple[lmdb.Environment, Tables]:
        while True:
            self.gate.enter(ticket)
            env = self._lmdb or self._map_again()
            if write and time.monotonic() > self._next_reader_check:
                # A killed reader's slot would keep every later page from being reused.
                self._next_reader_check = time.monotonic() + READER_CHECK_SECONDS
                env.reader_check()
            try:
                return env, Tables(env.begin(write=write, buffers=True))
            except lmdb.ReadersFullError:
                if not env.reader_check():
                    raise
            except lmdb.MapResizedError:
                self.gate.leave(ticket)
                self._remap(env, growth=2)

    def _remap(self, env: lmdb.Environment, growth: int) -> None:
        """The next transaction maps the file anew."""
        with self.gate.alone():
            if self._lmdb is env:
                self._map_bytes *= growth
                self._unmap()

    def _map_again(self) -> lmdb.Environment:
        if self._closed:
            raise StoreError(f"the log at {self.path} is closed")
        with locked(self.path):  # which keeps out this process's other threads too
            self._lmdb = self._lmdb or self._map()
            return self._lmdb

    def _create(self, initial: State) -> None:
        """The marker comes last, so that a log is either there in full or not yet."""
        directory.prepare(self.path)
        self._lmdb = self._map()
        with self._lmdb.begin(write=True) as txn:
            if txn.get(STATE) is None:
                if txn.stat()["entries"]:
                    raise StoreError(f"{self.path} is not a log: it holds another database")
                Tables(txn).put_state(initial)
        directory.write_marker(self.path)

    def _map(self) -> lmdb.Environment:
        self._map_bytes = max(self._map_bytes, 2 * (self.path / DATA).stat().st_size)
        env = lmdb.Environment(
            str(self.path), self._map_bytes, mode=0o700, max_readers=MAX_READERS, lib_version=0
        )
        env.reader_check()
        return env

    def _unmap(self) -> None:
        # The last process to close destroys LMDB's mutexes, even under one that is just opening.
        with ExitStack() as stack:
            with suppress(OSError):  # the directory may be gone
                stack.enter_context(locked(self.path))
            self.discard()
