"""Three workers on a private PostgreSQL server, which are killed and frozen while it restarts.

Every run must end or wait on an unknown outcome. Once no worker is left that could still act, those
are settled from the ledger, and all must complete.
"""

import asyncio
import os
import random
import signal
import time
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import replace
from multiprocessing.process import BaseProcess
from pathlib import Path

from proofs import checks, children
from proofs.world import Ledger, World
from refold import Log, StoreError, open_log
from tests.postgres import PostgresServer

WORKERS, CAPACITY, LEASE, PATIENCE = 3, 16, 2, 120


async def work(world: World, tickets: range) -> None:
    """A successor submits again what was not acknowledged, as a client would."""
    agent, acknowledged = world.agent(), world.ledger.read("acknowledged")
    left = [ticket for ticket in reversed(tickets) if ticket not in acknowledged]
    rt = None
    while True:
        with suppress(StoreError):  # the server is away: try again
            rt = rt or await world.runtime(agent, max_active=CAPACITY).aopen()
            await world.attend(rt)
            room = WORKERS * CAPACITY - len(await rt.log.aruns(status="running", limit=100))
            for _ in range(min(8, room, len(left))):
                await world.submit(rt, agent, left[-1])
                left.pop()
        await asyncio.sleep(0.05)


def eventually(condition: Callable[[], object]) -> bool:
    deadline = time.monotonic() + PATIENCE
    while not condition():
        if time.monotonic() > deadline:
            return False
        time.sleep(0.02)
    return True


def freeze(worker: BaseProcess, log: Log) -> Iterator[str]:
    """Thaw it only after every run that was under way has moved on or come to wait."""
    os.kill(worker.pid, signal.SIGSTOP)
    time.sleep(LEASE)
    held = {run.run_id: len(log.events(run.run_id)) for run in log.runs(status="running")}

    def taken_over() -> bool:
        stuck = (run for run in log.runs(status="running") if run.run_id in held)
        return not any(len(log.events(run.run_id)) == held[run.run_id] for run in stuck)

    if not eventually(taken_over):
        yield "P3: the runs of a frozen worker were not taken over"
    os.kill(worker.pid, signal.SIGCONT)


def at_rest(log: Log, runs: int) -> bool:
    size = log.size()
    if log.runs(status="running", limit=1) or len(log.runs()) < runs:
        return False
    return all(item.kind == "unknown_outcome" for item in log.pending()) and log.size() == size


def afflict(server: PostgresServer, world: World, log: Log, runs: int) -> Iterator[str]:
    def worker(lane: int) -> BaseProcess:
        return children.start(work, world, range(lane, runs, WORKERS))

    kills = ["kill"] * max(1, runs // 300)
    faults = [*kills, "freeze", *kills, "restart", *kills]
    workers = [worker(lane) for lane in range(WORKERS)]
    try:
        for number, fault in enumerate(faults, 1):
            due = runs * number / (len(faults) + 2)
            if not eventually(lambda due=due: len(world.ledger.read("look")) >= due):
                yield f"P3: the workers stalled before run {due:.0f}"
                return
            lane = random.randrange(WORKERS)
            if fault == "kill":
                yield from children.kill(workers[lane])
                workers[lane] = worker(lane)
            elif fault == "freeze":
                yield from freeze(workers[lane], log)
            else:
                server.restart(crash=True)
        if not eventually(lambda: at_rest(log, runs)):
            yield "P3: some runs neither ended nor came to wait on an unknown outcome"
        print(f"{3 * len(kills)} kills, a freeze and a restart left {len(log.pending())} in doubt")
    finally:
        ended = [problem for each in workers for problem in children.kill(each)]
    yield from ended


def world_on(server: PostgresServer, folder: Path) -> World:
    return World(f"{server.new_database()}?lease={LEASE}", Ledger(folder), 0.02, reconciles=False)


def prove_on(server: PostgresServer, world: World, runs: int) -> Iterator[str]:
    asyncio.run(world.finish())  # which creates the log
    with open_log(world.location) as log:
        yield from afflict(server, world, log, runs)
    asyncio.run(replace(world, reconciles=True).finish())
    yield from checks.violations(world, frozen=True)


def prove(folder: Path, runs: int) -> Iterator[str]:
    with PostgresServer() as server:
        yield from prove_on(server, world_on(server, folder), runs)


if __name__ == "__main__":
    children.preload()
    checks.main(prove, __doc__, "runs", 2000)
