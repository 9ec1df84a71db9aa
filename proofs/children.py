"""Child processes, forked from a server that has refold loaded so that each starts at once."""

import asyncio
import multiprocessing
import signal
from collections.abc import Awaitable, Callable
from multiprocessing.process import BaseProcess

processes = multiprocessing.get_context("forkserver")


def preload() -> None:
    processes.set_forkserver_preload(["__main__", "proofs.world", "refold.store.local.store"])


def start(work: Callable[..., Awaitable[None]], *arguments: object) -> BaseProcess:
    child = processes.Process(target=_run, args=(work, *arguments), daemon=True)
    child.start()
    return child


def _run(work: Callable[..., Awaitable[None]], *arguments: object) -> None:
    asyncio.run(work(*arguments))


def kill(child: BaseProcess) -> list[str]:
    """A worker never ends by itself, so one that did is a violation."""
    child.kill()
    child.join()
    return [] if child.exitcode == -signal.SIGKILL else [f"a worker ended with {child.exitcode}"]
