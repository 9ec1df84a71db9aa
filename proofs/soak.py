"""One process does mixed work for a long time. After a warm-up, nothing grows or slows down.

The runtime's bounded caches take about 50,000 steps to fill, and the warm-up is a tenth of the
size. So below 500,000 steps, memory is still growing.
"""

import asyncio
import gc
import json
import os
import time
from collections.abc import Iterator
from pathlib import Path

import pykka

from bench.probes.common import private_mb
from proofs import checks, children
from proofs.world import PLAN, Ledger, World, unfinished
from refold import Agent, Runtime

AT_ONCE, SLOWEST = 64, 0.9
SLACK = {"private_mb": 8, "threads": 2, "descriptors": 2, "actors": 0}
"""What a later tenth may have above the first: the allocator and the thread pools vary a little."""
Sample = dict[str, float]


async def handle(world: World, rt: Runtime, agent: Agent, tickets: range) -> None:
    queue = iter(tickets)

    async def client() -> None:
        for ticket in queue:
            run = await world.submit(rt, agent, ticket)
            while (result := await run).status == "waiting":
                await asyncio.gather(*(world.decide(rt, item) for item in result.pending))
                await asyncio.sleep(0 if result.pending else 0.01)

    await asyncio.gather(*(client() for _ in range(AT_ONCE)))
    while await asyncio.to_thread(unfinished, rt):
        await asyncio.sleep(0.01)


def resources() -> Sample:
    gc.collect()
    return {
        "private_mb": round(private_mb(), 1),
        "threads": len(os.listdir("/proc/self/task")),  # noqa: PTH208
        "descriptors": len(os.listdir("/proc/self/fd")),  # noqa: PTH208
        "actors": sum(issubclass(type(each), pykka.Actor) for each in gc.get_objects()),
    }


async def work(world: World, steps: int, report: Path) -> None:
    """An extra tenth comes first, as the warm-up."""
    agent, runs, samples = world.agent(), max(1, steps // 10 // len(PLAN)), []
    async with world.runtime(agent) as rt:
        for tenth in range(11):
            began, used = time.perf_counter(), time.process_time()
            await handle(world, rt, agent, range(tenth * runs, (tenth + 1) * runs))
            rate = runs * len(PLAN) / (time.perf_counter() - began)
            cpu = (time.process_time() - used) * 1e6 / (runs * len(PLAN))
            await asyncio.sleep(0.1)  # for the last actors to retire
            samples.append({"steps_per_s": round(rate), "cpu_us": round(cpu)} | resources())
            print(f"{tenth or 'warm-up':>7}", samples[-1], flush=True)
    report.write_text(json.dumps(samples[1:]))


def growth(samples: list[Sample]) -> Iterator[str]:
    for name, slack in SLACK.items():
        if (most := max(sample[name] for sample in samples)) > samples[0][name] + slack:
            yield f"P8: {name} grew from {samples[0][name]} to {most}"
    first, last = samples[0]["steps_per_s"], samples[-1]["steps_per_s"]
    if last < SLOWEST * first:
        yield f"P8: steps a second fell from {first} to {last}"


def soak(world: World, steps: int) -> list[Sample]:
    report = world.ledger.folder / "samples.json"
    child = children.start(work, world, steps, report)
    child.join()
    if child.exitcode:
        raise RuntimeError(f"the process ended with {child.exitcode}")
    return json.loads(report.read_text())


def world_in(folder: Path) -> World:
    return World(str(folder / "log"), Ledger(folder), pause=0)


def prove(folder: Path, steps: int) -> Iterator[str]:
    yield from growth(soak(world_in(folder), steps))
    yield from checks.violations(world_in(folder))


if __name__ == "__main__":
    children.preload()
    checks.main(prove, __doc__, "steps", 1_000_000)
