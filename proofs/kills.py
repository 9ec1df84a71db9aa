"""SIGKILL at random moments, opening and recovery included, while two workers share a log."""

import asyncio
import random
import time
from collections.abc import Iterator
from contextlib import AsyncExitStack
from pathlib import Path

from proofs import checks, children
from proofs.world import Ledger, World

WORKERS, UNFINISHED, TICKETS_EACH = 2, 32, 10_000
LONGEST_GAP = 0.35


async def work(world: World, generation: int) -> None:
    agent, ticket = world.agent(), generation * TICKETS_EACH
    async with AsyncExitStack() as stack:
        rt = world.runtime(agent)
        # Every other worker has the runtime on a loop of its own.
        stack.enter_context(rt) if generation % 2 else await stack.enter_async_context(rt)
        while True:
            await world.attend(rt)
            busy = [await rt.log.aruns(status=s, limit=UNFINISHED) for s in ("running", "waiting")]
            for _ in range(min(4, UNFINISHED - sum(map(len, busy)))):
                await world.submit(rt, agent, ticket := ticket + 1)
            await asyncio.sleep(0.005)


def world_in(folder: Path) -> World:
    return World(str(folder / "log"), Ledger(folder))


def prove(folder: Path, kills: int) -> Iterator[str]:
    world, began = world_in(folder), time.monotonic()
    workers = [children.start(work, world, number) for number in range(WORKERS)]
    try:
        while not world.ledger.read("ship") and all(worker.is_alive() for worker in workers):
            time.sleep(0.05)  # so that even a few kills fall under load
        for generation in range(WORKERS, WORKERS + kills):
            time.sleep(random.uniform(0, LONGEST_GAP))
            victim = random.randrange(WORKERS)
            yield from children.kill(workers[victim])
            workers[victim] = children.start(work, world, generation)
    finally:
        ended = [problem for worker in workers for problem in children.kill(worker)]
    yield from ended
    print(f"{kills + WORKERS:,} kills in {time.monotonic() - began:.0f} s")
    asyncio.run(world.finish())
    yield from checks.violations(world)


if __name__ == "__main__":
    children.preload()
    checks.main(prove, __doc__, "kills", 1000)
