"""The files of a log's directory, and what to say when they fail."""

import errno
import fcntl
import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import lmdb

from refold.store.guards import check_version
from refold.store.interface import FORMAT_VERSION, DamagedLog, StoreError

DATA, MARKER, OWNERS = "data.mdb", "format", "owners"

_DAMAGE = (
    lmdb.CorruptedError,
    lmdb.PageNotFoundError,
    lmdb.InvalidError,
    lmdb.VersionMismatchError,
)
_OWN_FILES = {DATA, "lock.mdb", MARKER + ".new", OWNERS, "lost+found"}


def prepare(path: Path) -> None:
    """Make an empty directory ready for a new log, or one in which creating it was cut off."""
    if others := {entry.name for entry in path.iterdir()} - _OWN_FILES:
        raise StoreError(f"{path} is not a log: it holds {min(others)!r}")
    path.chmod(0o700)
    (path / DATA).touch(0o600)


def write_marker(path: Path) -> None:
    draft = path / (MARKER + ".new")
    draft.touch(0o600)
    draft.write_text(f"refold log {FORMAT_VERSION}\n")
    _sync(draft)
    draft.rename(path / MARKER)
    _sync(path)
    _sync(path.parent)


def _sync(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


def check_marker(path: Path) -> None:
    match (path / MARKER).read_bytes().split():
        case [b"refold", b"log", version] if version.isdigit():
            check_version(int(version), str(path))
        case _:
            raise DamagedLog(f"the log at {path} is damaged: its {MARKER!r} file is unreadable")
    # LMDB would take either for a new database.
    if not (path / DATA).exists() or not (path / DATA).stat().st_size:
        raise DamagedLog(f"the log at {path} is damaged: {DATA} is missing or empty")


@contextmanager
def locked(path: Path) -> Iterator[None]:
    """One process at a time creates, maps or unmaps a log."""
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
        raise explain(path, error) from error


def explain(path: Path, error: Exception) -> StoreError:
    if isinstance(error, _DAMAGE):
        return DamagedLog(f"the log at {path} is damaged: {error}")
    # LMDB reports a write that fell short as an I/O error.
    short_write = isinstance(error, lmdb.Error) and getattr(error, "code", 0) == errno.EIO
    hint = " (is the disk full?)" if short_write else ""
    return StoreError(f"cannot use the log at {path}: {error}{hint}")
