"""A log's directory and its LMDB environment, which all handles of one process share."""

import fcntl
import os
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TypeVar

import lmdb

from refold.store.interface import FORMAT_VERSION, DamagedLog, StoreError, check_version
from refold.store.local.owners import Owners
from refold.store.local.tables import STATE, State, Tables

DATA, MARKER = "data.mdb", "format"
MIN_MAP_BYTES = 16 * 2**30
"""Only addresses are reserved. A log that outgrows its map is mapped anew."""

_T = TypeVar("_T")
_DAMAGE = (
    lmdb.CorruptedError,
    lmdb.PageNotFoundError,
    lmdb.InvalidError,
    lmdb.VersionMismatchError,
)
_OWN_FILES = {DATA, "lock.mdb", MARKER + ".new", "lost+found"}

_registry_lock = threading.Lock()
_registry: dict[tuple[int, int], "Environment"] = {}
_inherited: list["Environment"] = []


class Environment:
    def __init__(self, path: Path, identity: tuple[int, int]) -> None:
        self.path = path
        self.owners = Owners(path)
        self.grew = threading.Condition()
        self.inherited = False
        self._identity = identity
        self._handles = 0
        self._map_bytes = MIN_MAP_BYTES
        self._lmdb: lmdb.Environment | None = None
        # Unmapping under a transaction would crash it, so transactions are counted.
        self._lock = threading.Lock()
        self._quiet = threading.Condition(self._lock)
        self._transactions = 0
        self._draining = False

    @classmethod
    def acquire(cls, path: Path, *, create: bool) -> "Environment":
        with _registry_lock, explained(path):
            while _inherited:
                _inherited.pop()._unmap()
            if create:
                path.mkdir(mode=0o700, parents=True, exist_ok=True)
            elif not (path / MARKER).exists():
                raise StoreError(f"there is no log at {path}")
            status = path.stat()
            identity = status.st_dev, status.st_ino
            if (environment := _registry.get(identity)) is None:
                environment = cls(path.resolve(), identity)
                try:
                    environment._open()
                except BaseException:
                    environment._unmap()
                    raise
                _registry[identity] = environment
            environment._handles += 1
            return environment

    def release(self) -> None:
        with _registry_lock:
            self._handles -= 1
            if not self._handles:
                del _registry[self._identity]
                with self._alone():
                    self._unmap()

    def transact(self, work: Callable[[Tables], _T], *, write: bool = False) -> _T:
        """Do some work in one transaction. It may be started again, and must not nest."""
        while True:
            env = self._enter()
            try:
                try:
                    with env.begin(write=write, buffers=True) as txn:
                        return work(Tables(txn))
                except lmdb.ReadersFullError:
                    if not env.reader_check():
                        raise
                    continue
                except (lmdb.MapFullError, lmdb.MapResizedError):
                    pass
            except (lmdb.Error, OSError) as error:
                raise _explain(self.path, error) from error
            finally:
                self._leave()
            with self._alone(), explained(self.path):
                if self._lmdb is env:
                    self._map_bytes *= 2
                    self._unmap()

    def _enter(self) -> lmdb.Environment:
        with self._lock:
            while self._draining:
                self._quiet.wait()
            if self._lmdb is None:
                if not self._handles:
                    raise StoreError(f"the log at {self.path} is closed")
                with explained(self.path), _locked(self.path):
                    self._lmdb = self._map()
            self._transactions += 1
            return self._lmdb

    def _leave(self) -> None:
        with self._lock:
            self._transactions -= 1
            if self._draining:
                self._quiet.notify_all()

    @contextmanager
    def _alone(self) -> Iterator[None]:
        with self._lock:
            self._quiet.wait_for(lambda: not self._draining)
            self._draining = True
            try:
                self._quiet.wait_for(lambda: not self._transactions)
                yield
            finally:
                self._draining = False
                self._quiet.notify_all()

    def _open(self) -> None:
        with _locked(self.path):
            if (self.path / MARKER).exists():
                _check_marker(self.path)
                self._lmdb = self._map()
            else:
                self._lmdb = self._create()
        with self._lmdb.begin(buffers=True) as txn:
            Tables(txn).state()

    def _create(self) -> lmdb.Environment:
        """The marker comes last, so that a log is either there in full or not yet."""
        if others := {entry.name for entry in self.path.iterdir()} - _OWN_FILES - {"owners"}:
            raise StoreError(f"{self.path} is not a log: it holds {min(others)!r}")
        self.path.chmod(0o700)
        (self.path / DATA).touch(0o600)
        self._lmdb = self._map()
        with self._lmdb.begin(write=True) as txn:
            if txn.get(STATE) is None:
                if txn.stat()["entries"]:
                    raise StoreError(f"{self.path} is not a log: it holds another database")
                Tables(txn).put_state(State())
        write_marker(self.path)
        return self._lmdb

    def _map(self) -> lmdb.Environment:
        self._map_bytes = max(self._map_bytes, 2 * (self.path / DATA).stat().st_size)
        env = lmdb.Environment(
            str(self.path), self._map_bytes, mode=0o700, max_readers=1024, lib_version=0
        )
        env.reader_check()
        return env

    def _unmap(self) -> None:
        if self._lmdb is not None:
            self._lmdb.close()
            self._lmdb = None


def write_marker(path: Path) -> None:
    draft = path / (MARKER + ".new")
    draft.touch(0o600)
    draft.write_text(f"refold log {FORMAT_VERSION}\n")
    sync(draft)
    draft.rename(path / MARKER)
    sync(path)
    sync(path.parent)


def sync(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


def _check_marker(path: Path) -> None:
    match (path / MARKER).read_bytes().split():
        case [b"refold", b"log", version] if version.isdigit():
            check_version(int(version), str(path))
        case _:
            raise DamagedLog(f"the log at {path} is damaged: its {MARKER!r} file is unreadable")
    # LMDB would take either for a new database.
    if not (path / DATA).exists() or not (path / DATA).stat().st_size:
        raise DamagedLog(f"the log at {path} is damaged: {DATA} is missing or empty")


@contextmanager
def _locked(path: Path) -> Iterator[None]:
    """One process at a time creates or maps a log."""
    descriptor = os.open(path, os.O_RDONLY)
    try:
        fcntl.flock(descriptor, fcntl.LOCK_EX)
        yield
    finally:
        fcntl.flock(descriptor, fcntl.LOCK_UN)
        os.close(descriptor)


@contextmanager
def explained(path: Path) -> Iterator[None]:
    try:
        yield
    except (lmdb.Error, OSError) as error:
        raise _explain(path, error) from error


def _explain(path: Path, error: Exception) -> StoreError:
    if isinstance(error, _DAMAGE):
        return DamagedLog(f"the log at {path} is damaged: {error}")
    return StoreError(f"cannot use the log at {path}: {error}")


def _after_fork() -> None:
    global _registry_lock
    _registry_lock = threading.Lock()
    for environment in _registry.values():
        environment.inherited = True
        _inherited.append(environment)
    _registry.clear()


os.register_at_fork(after_in_child=_after_fork)
