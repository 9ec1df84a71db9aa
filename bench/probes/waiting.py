"""Runs that wait for a person."""

import queue
import statistics
import threading
import time
from pathlib import Path

from bench.harness import command_ms
from bench.probes.common import expect, private_mb, run_many, timed
from refold import Agent, Runtime, tool
from refold.testing import Call, Reply, ScriptedModel

PAGE = 100
called: queue.SimpleQueue[float] = queue.SimpleQueue()


@tool(approval=True)
async def refund(order: str, cents: int) -> str:
    called.put(time.time())
    return "Refunded."


script = [Reply(calls=[Call("refund", {"order": "A7", "cents": 4200})]), "Done."]
agent = Agent("support", ScriptedModel(script), tools=[refund])


async def fill(log: str, runs: int) -> dict[str, float]:
    async with Runtime(log, [agent]) as rt:
        began = time.perf_counter()
        await run_many(rt, agent, "Refund A7.", runs, at_once=256, status="waiting")
        return {"seconds": time.perf_counter() - began, "mb": private_mb()}


def reopen(log: str, runs: int) -> dict[str, float]:
    began = time.perf_counter()
    with Runtime(log, [agent]) as rt:
        opened = time.perf_counter()
        first = rt.log.pending(limit=PAGE)
        pages = [time.perf_counter() - opened]
        if len(first) != min(runs, PAGE):
            raise RuntimeError(f"the first page has {len(first)} items")
        if first:
            pages.append(timed(lambda: rt.log.pending(after=first[-1], limit=PAGE)))
        time.sleep(0.2)  # for whatever opening has set going
        found = {"open_ms": (opened - began) * 1000, "page_ms": max(pages) * 1000}
        return found | {"mb": private_mb(), "threads": threading.active_count()}


def decide(log: str, runs: int) -> dict[str, float]:
    """A decision's time is that of its record, which is stamped before the commit."""
    from_record, from_launch = [], []
    with Runtime(log, [agent]) as rt:
        for _ in range(runs):
            result = rt.run(agent, "Refund A7.")
            launched = time.time()
            command_ms(Path(log), "approve", result.pending[0].id, "--by", "bench")
            resumed = called.get(timeout=60)
            expect(rt.get(result.run_id).wait())
            (decided,) = (e for e in rt.log.events(result.run_id) if e.event.tag == "decided")
            from_record.append((resumed - decided.time.timestamp()) * 1000)
            from_launch.append((resumed - launched) * 1000)
    median, launch = statistics.median(from_record), statistics.median(from_launch)
    return {"median_ms": median, "worst_ms": max(from_record), "launch_ms": launch}
