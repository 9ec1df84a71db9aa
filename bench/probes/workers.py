"""Worker processes that share a queue of runs."""

import asyncio
import multiprocessing
import time
from multiprocessing.synchronize import Barrier, Event

from bench.probes.agents import stepping
from bench.probes.common import expect
from refold import Runtime, open_log

PATIENCE = 120


def work(log: str, capacity: int, delay: float, ready: Barrier, done: Event) -> None:
    agent = stepping("async", delay=delay)
    ready.wait(PATIENCE)
    with Runtime(log, [agent], max_active=capacity):
        done.wait(PATIENCE)


async def enqueue(log: str, runs: int, steps: int, delay: float) -> None:
    """Leave runs in the log: this runtime has one slot, and closes without finishing them."""
    agent = stepping("async", delay=delay)
    async with Runtime(log, [agent], max_active=1, close_timeout=0) as rt:
        await asyncio.gather(*(rt.astart(agent, str(steps)) for _ in range(runs)))


def share(
    log: str, workers: int, runs: int, steps: int, capacity: int, delay: float
) -> dict[str, float]:
    """The time runs from when the workers open the log to when the last run has ended."""
    asyncio.run(enqueue(log, runs, steps, delay))
    processes = multiprocessing.get_context("spawn")
    ready, done = processes.Barrier(workers + 1), processes.Event()
    arguments = (log, capacity, delay, ready, done)
    crew = [processes.Process(target=work, args=arguments, daemon=True) for _ in range(workers)]
    with open_log(log) as opened:
        queued = opened.size()
        for worker in crew:
            worker.start()
        ready.wait(PATIENCE)
        began = time.time()
        while opened.runs(status="running", limit=1) and time.time() < began + PATIENCE:
            time.sleep(0.1)
        done.set()
        for summary in (ended := opened.runs()):
            expect(summary)
        replies = sum(e.event.tag == "model_replied" for e in opened.follow(queued, timeout=0))
    for worker in crew:
        worker.join()
    seconds = max(summary.updated_at for summary in ended).timestamp() - began
    return {"replies_per_s": replies / seconds}
