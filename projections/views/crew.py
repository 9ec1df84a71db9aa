"""Work on several cores, in fresh interpreters that are told their jobs in JSON.

They never import the host's main module, and share nothing with it but the log. A job must be
safe to do twice, because one whose process fails is done again in this one.
"""

import importlib
import os
import selectors
import subprocess
import sys
import threading
from collections.abc import Callable, Sequence
from contextlib import ExitStack, suppress
from typing import Any

import msgspec

from refold.events.errors import InvalidInput, RefoldError

Job = Callable[[Any, Callable[[int], None]], Any]
"""Takes its orders and a function to tell how far it is. Orders and result are JSON."""
MAX_WORKERS = 64
USUAL_WORKERS = 4
WORTH_A_CREW = 500_000
"""With fewer records than this, a simple fold gains less than starting interpreters costs."""

_START = (
    "import json, sys; job = json.loads(sys.stdin.buffer.readline()); sys.path[:] = job['path'];"
    f" import {__name__} as crew; crew.serve(job)"
)
_is_hand = False


def crew_size(workers: int | None, records: int) -> int:
    if workers is None:
        return min(os.cpu_count() or 1, USUAL_WORKERS) if records >= WORTH_A_CREW else 1
    if type(workers) is not int or not 1 <= workers <= MAX_WORKERS:
        raise InvalidInput(f"`workers` is a whole number from 1 to {MAX_WORKERS}")
    return workers


def refuse_in_a_hand() -> None:
    """A module that runs agents or rebuilds as it is imported must not do so again in a hand."""
    if _is_hand:
        raise RefoldError("this process only folds a part of a rebuild")


def work(
    job: Job, orders: Sequence[Any], alone: Job, progress: Callable[[int], None], *, spawn: bool
) -> list[Any]:
    """Each order's result: from `job` in a process of its own, or else from `alone` here.

    `progress` is told the sum of how far they all are.
    """
    done = [0] * len(orders)

    def teller(index: int) -> Callable[[int], None]:
        def tell(amount: int) -> None:
            done[index] = amount
            progress(sum(done))

        return tell

    results = _delegate(job, orders, teller) if spawn and sys.executable else {}
    return [
        results[index] if index in results else alone(order, teller(index))
        for index, order in enumerate(orders)
    ]


def _delegate(
    job: Job, orders: Sequence[Any], teller: Callable[[int], Callable[[int], None]]
) -> dict[int, Any]:
    results: dict[int, Any] = {}
    with ExitStack() as stack:
        selector = stack.enter_context(selectors.DefaultSelector())
        for index, order in enumerate(orders):
            with suppress(OSError):
                selector.register(
                    _hire(stack, job, order), selectors.EVENT_READ, (index, bytearray())
                )
        while selector.get_map():
            for key, _ in selector.select():
                index, unread = key.data
                if not (data := os.read(key.fd, 65_536)):
                    selector.unregister(key.fd)
                *lines, unread[:] = (unread + data).split(b"\n")
                for line in lines:
                    kind, value = msgspec.json.decode(line)
                    if kind == "result":
                        results[index] = value
                    else:
                        teller(index)(value)
    return results


def _hire(stack: ExitStack, job: Job, order: Any) -> int:
    """Start a hand, and return the descriptor on which it reports."""
    reports, theirs = os.pipe()
    stack.callback(os.close, reports)
    try:
        process = subprocess.Popen(
            [sys.executable, "-P", "-c", _START],
            stdin=subprocess.PIPE,
            stdout=subprocess.DEVNULL,
            stderr=subprocess.DEVNULL,
            pass_fds=[theirs],
            bufsize=0,
        )
    finally:
        os.close(theirs)
    stack.enter_context(process)
    stack.callback(process.kill)
    # On stdin, since a log's URL may hold a password and anyone can read a command line.
    path = [str(each) for each in sys.path]
    brief = {"path": path, "job": [job.__module__, job.__name__], "order": order, "reports": theirs}
    if process.stdin is not None:
        process.stdin.write(msgspec.json.encode(brief) + b"\n")
    return reports


def serve(brief: dict[str, Any]) -> None:
    """The life of a hand. It ends with its job, or with the process that hired it."""
    global _is_hand
    _is_hand = True
    os.nice(10)
    hirer = os.dup(0)
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)

    def end_with_hirer() -> None:
        os.read(hirer, 1)
        os._exit(1)

    def report(kind: str, value: Any) -> None:
        reports.write(msgspec.json.encode([kind, value]) + b"\n")
        reports.flush()

    threading.Thread(target=end_with_hirer, daemon=True).start()
    try:
        with os.fdopen(brief["reports"], "wb") as reports:
            module, name = brief["job"]
            job: Job = getattr(importlib.import_module(module), name)
            report("result", job(brief["order"], lambda done: report("progress", done)))
    finally:
        os._exit(0)  # whatever threads the user's module has started
