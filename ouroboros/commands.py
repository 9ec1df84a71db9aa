"""Running a check's command: no shell, a time limit, bounded output, and nothing left behind."""

import os
import re
import select
import signal
import subprocess
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress

from msgspec import Struct

KEPT_BYTES = 4_000
_POLL_SECONDS = 0.02
_CONTEXT = 2
"""The bytes on each side of a text that tell whether it stands whole."""
_SECRET_NAME = re.compile("KEY|TOKEN|SECRET|PASSWORD|CREDENTIAL|REFOLD_LOG|DATABASE_URL", re.I)


class Outcome(Struct, frozen=True):
    status: int | None
    """None if it was stopped before it ended."""
    tail: str
    """The end of all that it printed, without the environment's credentials."""
    printed_expected: bool


def whole(text: str) -> re.Pattern[bytes]:
    """Matches a text, but not within a word or a number: `0 failed` is not in `10 failed`."""
    wanted = text.encode()
    before = rb"(?<!\w)" if wanted[:1].isalnum() else b""
    after = rb"(?!\w)" if wanted[-1:].isalnum() else b""
    if wanted[:1].isdigit():
        before += rb"(?<!\d\.)(?<!(?<!\w)-)"
    if wanted[-1:].isdigit():
        after += rb"(?!\.\d)"
    return re.compile(before + re.escape(wanted) + after)


@contextmanager
def _process_group() -> Iterator[int]:
    """A group that ends with this block, or with this process, even if that is killed."""
    guard = ["/bin/sh", "-c", "read line; kill -s KILL 0"]
    with subprocess.Popen(guard, stdin=subprocess.PIPE, process_group=0) as leader:
        try:
            yield leader.pid
        finally:
            _end(leader.pid)


def _end(group: int) -> None:
    with suppress(ProcessLookupError, PermissionError):  # macOS says the latter of a dead group
        os.killpg(group, signal.SIGKILL)


def run_command(
    arguments: Sequence[str],
    folder: str,
    seconds: float,
    expected: str = "",
    cancelled: Callable[[], bool] = lambda: False,
) -> Outcome:
    """Blocks. Raises `OSError` if the program cannot be started."""
    deadline, wanted = time.monotonic() + seconds, expected.encode()
    secrets = [v for name, v in os.environ.items() if len(v) >= 8 and _SECRET_NAME.search(name)]
    # More is held than is kept, so that neither a secret nor the expected text is cut in two.
    held = KEPT_BYTES + max(map(len, [wanted, *map(os.fsencode, secrets)]))
    tail, found, pattern = b"\n" * _CONTEXT, not wanted, whole(expected)
    with (
        _process_group() as group,
        subprocess.Popen(
            arguments,
            cwd=folder,
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            process_group=group,
        ) as process,
    ):
        try:
            for piece in _output(
                process, group, lambda: cancelled() or time.monotonic() > deadline
            ):
                tail = tail[-held:] + piece
                found = found or _holds(tail, wanted, pattern)
            status = process.poll()
        finally:
            _end(group)
            process.kill()  # it may have left the group
    found = found or _holds(tail + b"\n" * _CONTEXT, wanted, pattern)
    for secret in map(os.fsencode, secrets):
        tail = tail.replace(secret, b"*" * len(secret))
    return Outcome(status, tail[-KEPT_BYTES:].decode(errors="replace").lstrip("\n"), found)


def _holds(window: bytes, wanted: bytes, pattern: re.Pattern[bytes]) -> bool:
    """A match at the edge of a window counts only in the window that shows its neighbours."""
    match = pattern.search(window, _CONTEXT) if wanted in window else None
    return match is not None and match.end() <= len(window) - _CONTEXT


def _output(
    process: "subprocess.Popen[bytes]", group: int, over: Callable[[], bool]
) -> Iterator[bytes]:
    """What it prints until it ends. What it started may hold the pipe open for longer."""
    poller, pipe = select.poll(), process.stdout.fileno() if process.stdout else -1
    poller.register(pipe, select.POLLIN)
    while not over():
        if ended := process.poll() is not None:
            _end(group)
        if not poller.poll(0 if ended else _POLL_SECONDS * 1000):
            if ended:
                return
        elif piece := os.read(pipe, 2**16):
            yield piece
        elif ended:
            return
        else:
            with suppress(subprocess.TimeoutExpired):
                process.wait(_POLL_SECONDS)
