"""Large shapes, through the sync and the async interface."""

import asyncio
import resource
import statistics
import time
from concurrent.futures import ThreadPoolExecutor

from bench.probes.agents import SHAPES, chatting, stepping, text
from bench.probes.common import expect, run_many, timed
from refold import Agent, Runtime


def one_by_one(
    log: str, interface: str, agent: Agent, prompts: list[str], **options
) -> list[float]:
    """The seconds that each run takes."""
    if interface == "sync":
        with Runtime(log, [agent]) as rt:
            return [timed(lambda p=p: expect(rt.run(agent, p, **options))) for p in prompts]

    async def awaited() -> list[float]:
        taken = []
        async with Runtime(log, [agent]) as rt:
            for prompt in prompts:
                began = time.perf_counter()
                expect(await rt.arun(agent, prompt, **options))
                taken.append(time.perf_counter() - began)
        return taken

    return asyncio.run(awaited())


def turns(log: str, interface: str, thread: str, count: int) -> dict[str, float]:
    taken = one_by_one(log, interface, chatting(interface), [text(200)] * count, thread=thread)
    tenth = max(1, count // 10)
    first, last = statistics.median(taken[:tenth]), statistics.median(taken[-tenth:])
    return {"first_ms": first * 1000, "last_ms": last * 1000}


def steps(log: str, interface: str, agent: str, count: int) -> dict[str, float]:
    taken = one_by_one(log, interface, stepping(interface, **SHAPES[agent]), [str(count)] * 3)
    return {"step_ms": statistics.median(taken) * 1000 / count}


def crowd(log: str, interface: str, runs: int, delay: float) -> dict[str, float]:
    """Each run asks the model, calls a tool, and asks again."""
    agent = stepping(interface, delay=delay)

    def blocking() -> None:
        with Runtime(log, [agent]) as rt, ThreadPoolExecutor(64) as callers:
            for handle in list(callers.map(lambda _: rt.start(agent, "1"), range(runs))):
                expect(handle.wait())

    async def awaited() -> None:
        async with Runtime(log, [agent]) as rt:
            await run_many(rt, agent, "1", runs, at_once=runs)

    seconds = timed(blocking if interface == "sync" else lambda: asyncio.run(awaited()))
    return {
        "seconds": seconds,
        "peak_mb": resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024,
    }
