"""LMDB lets a process open a log only once, so its handles share one environment.

A forked child inherits that environment, and must close it before it can open the log itself.
That is safe only if no transaction was under way, so a fork waits a moment for them to end.
"""

import os
import threading
from pathlib import Path

from refold.store.interface import StoreError
from refold.store.local.directory import MARKER, explained
from refold.store.local.environment import Environment

FORK_WAIT_SECONDS = 1.0

_Identity = tuple[int, int]

_lock = threading.Lock()
_open: dict[_Identity, Environment] = {}
_closable: list[Environment] = []
_stuck: dict[_Identity, Environment] = {}


class _Fork(threading.local):
    quiet: list[Environment] | None = None
    """What this thread has stopped for its fork, if it got the lock."""


_fork = _Fork()


def acquire(path: Path, *, create: bool, copying: bool = False) -> Environment:
    with _lock, explained(path):
        while _closable:
            _closable.pop().discard()
        if create:
            path.mkdir(mode=0o700, parents=True, exist_ok=True)
        elif not (path / MARKER).exists():
            raise StoreError(f"there is no log at {path}")
        status = path.stat()
        identity = status.st_dev, status.st_ino
        if identity in _stuck:
            raise StoreError(
                f"this process was forked in the middle of a long transaction on the log at {path},"
                " and so cannot open it: start it with the 'spawn' method instead"
            )
        if identity not in _open:
            _open[identity] = Environment(path.resolve(), copying=copying)
        _open[identity].handles += 1
        return _open[identity]


def release(environment: Environment) -> None:
    with _lock:
        environment.handles -= 1
        if not environment.handles:
            del _open[next(identity for identity in _open if _open[identity] is environment)]
            environment.close()


def _before_fork() -> None:
    _fork.quiet = None
    if _lock.acquire(timeout=FORK_WAIT_SECONDS):
        _fork.quiet = [env for env in _open.values() if env.gate.shut(FORK_WAIT_SECONDS)]


def _in_parent() -> None:
    if _fork.quiet is not None:
        for environment in _fork.quiet:
            environment.gate.open()
        _fork.quiet = None
        _lock.release()


def _in_child() -> None:
    global _lock
    _lock = threading.Lock()
    for identity, environment in _open.items():
        environment.inherited = True
        if environment in (_fork.quiet or ()):
            _closable.append(environment)
        else:
            _stuck[identity] = environment
    _open.clear()


os.register_at_fork(before=_before_fork, after_in_parent=_in_parent, after_in_child=_in_child)
