"""What probes share."""

import asyncio
import time
from collections.abc import Callable
from pathlib import Path

from refold import Agent, RunResult, Runtime


def private_mb() -> float:
    """Memory that no file backs, so the mapped log does not count. Linux only."""
    status = dict(line.split(":", 1) for line in Path("/proc/self/status").read_text().splitlines())
    return int(status["RssAnon"].split()[0]) / 1024


def timed(work: Callable[[], object]) -> float:
    began = time.perf_counter()
    work()
    return time.perf_counter() - began


def expect(result: RunResult, status: str = "completed") -> None:
    if result.status != status:
        raise RuntimeError(f"a run is {result.status}, not {status}: {result.reason}")


async def run_many(
    rt: Runtime, agent: Agent, prompt: str, runs: int, at_once: int, status: str = "completed"
) -> None:
    numbers = iter(range(runs))

    async def caller() -> None:
        for _ in numbers:
            expect(await rt.arun(agent, prompt), status)

    await asyncio.gather(*(caller() for _ in range(at_once)))
