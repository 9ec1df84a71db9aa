"""Which writers are alive.

A lost session does not prove a death: its process may be in the middle of a payment, and about to
reconnect. So a writer lives until a lease has passed since it was last heard, unless it has closed
the log or this machine can prove that its process is gone.
"""

import fcntl
import os
import tempfile
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

ROLL_CALL = """
SELECT id, mark, NOT pg_try_advisory_xact_lock_shared(id),
    clock_timestamp() < greatest(heard, pg_postmaster_start_time()) + lease
FROM refold_store.writers WHERE ended IS NULL
"""
_BOOT = Path("/proc/sys/kernel/random/boot_id")
_descriptors: dict[int, int] = {}


class Roll(NamedTuple):
    """The writers whose end is not yet recorded. No others hold streams."""

    living: list[int]
    dead: list[int]

    @classmethod
    def of(cls, answers: Iterable[tuple[Any, ...]]) -> "Roll":
        roll = cls([], [])
        for writer, mark, connected, leased in answers:
            alive = connected or (leased and not _is_gone(writer, mark))
            (roll.living if alive else roll.dead).append(writer)
        return roll


def make_mark(writer: int) -> str | None:
    """Lock a file for as long as this process lives, and say which. Without it, the lease rules."""
    try:
        _file(writer).parent.mkdir(mode=0o700, exist_ok=True)
        descriptor = os.open(_file(writer), os.O_RDWR | os.O_CREAT | os.O_EXCL, 0o600)
        _descriptors[writer] = descriptor
        fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
        return _identity(descriptor)
    except OSError:
        return None


def unlink_mark(writer: int) -> None:
    with suppress(OSError):
        _file(writer).unlink()


def remove_mark(writer: int) -> None:
    """Of a writer in this process."""
    unlink_mark(writer)
    if (descriptor := _descriptors.pop(writer, None)) is not None:
        os.close(descriptor)


def _is_gone(writer: int, mark: str | None) -> bool:
    """Only the very file that it locked, under the same kernel, is proof. A missing one is none."""
    try:
        with _file(writer).open("r+b", buffering=0) as file:
            fcntl.flock(file, fcntl.LOCK_SH | fcntl.LOCK_NB)
            return _identity(file.fileno()) == mark
    except OSError:
        return False


def _identity(descriptor: int) -> str:
    status = os.fstat(descriptor)
    return f"{_BOOT.read_text().strip()} {status.st_dev} {status.st_ino}"


def _file(writer: int) -> Path:
    return Path(tempfile.gettempdir(), f"refold-owners-{os.getuid()}", f"{writer:016x}")


def _after_fork() -> None:
    while _descriptors:  # the child would keep the locks after its parent's death
        os.close(_descriptors.popitem()[1])


os.register_at_fork(after_in_child=_after_fork)
