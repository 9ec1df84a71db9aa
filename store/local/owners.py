"""Who is alive. An owner holds a POSIX lock on a file of its own, which dies with its process.

Such a lock is not inherited by a forked child. But a process loses it by closing any descriptor
of the file, so the owners of this process are known from memory and their files never probed.
"""

import fcntl
import os
import secrets
from pathlib import Path


class Owners:
    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._descriptors: dict[int, int] = {}

    def begin(self) -> int:
        """Become a new owner."""
        owner = secrets.randbits(62) + 1
        self.renew(owner)
        return owner

    def renew(self, owner: int) -> None:
        """Take an owner's lock, in a new file if it was taken for dead and its old one removed."""
        self._folder.mkdir(mode=0o700, exist_ok=True)
        old = self._descriptors.get(owner)
        self._descriptors[owner] = os.open(self._file(owner), os.O_RDWR | os.O_CREAT, 0o600)
        if old is not None:
            os.close(old)
        fcntl.lockf(self._descriptors[owner], fcntl.LOCK_EX)

    def end(self, owner: int) -> None:
        self.forget(owner)
        os.close(self._descriptors.pop(owner))

    def forget(self, owner: int) -> None:
        self._file(owner).unlink(missing_ok=True)

    def alive(self, owner: int) -> bool:
        if owner in self._descriptors:
            return True
        try:
            with self._file(owner).open("rb", buffering=0) as file:
                fcntl.lockf(file, fcntl.LOCK_SH | fcntl.LOCK_NB)
        except FileNotFoundError:
            return False
        except (BlockingIOError, PermissionError):
            return True
        return False

    def _file(self, owner: int) -> Path:
        return self._folder / f"{owner:016x}"
