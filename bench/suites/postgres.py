"""All of them on one private PostgreSQL server, on loopback, with synchronous commit."""

from collections.abc import Iterator
from functools import partial
from importlib.util import find_spec

from bench.figures import Baseline, Figure, Target
from bench.harness import Harness, TrialFailed, probe
from bench.suites.beside import Skipped, both, race

PEERS = ("dbos default", "dbos default-async", "langgraph delta", "langgraph delta-async")


def postgres(harness: Harness) -> Iterator[Figure]:
    """On PostgreSQL: 64 runs at once and one; one, two and four workers on a 200 ms model."""
    if not (find_spec("psycopg") and find_spec("pytest")):
        raise Skipped("it needs refold's dev extra")
    from tests.postgres import PostgresServer, programs, sql

    if programs() is None:
        raise Skipped("it needs PostgreSQL's server (Debian: postgresql)")
    rounds = min(harness.rounds, 2)  # the peers are slow here
    with PostgresServer() as server:
        for setting in ("fsync", "synchronous_commit"):
            if sql(server.url("postgres"), f"SHOW {setting}") != [("on",)]:
                raise TrialFailed(f"the server's {setting} is not on")
        for name, runs, at_once, floor in (("64 at once", 64, 64, 5), ("one at a time", 10, 1, 1)):
            title, size = f"PostgreSQL, {name}", harness.size((runs, 10), (4, 1))
            options = {"runs": size[0], "steps": size[1], "concurrency": at_once}
            medians = race(harness, title, PEERS, rounds, database=server.new_database, **options)
            yield from both(medians, title, "steps_per_s", "steps/s", Target(floor))
        yield from _workers(harness, server.new_database)


def _workers(harness: Harness, new_database) -> Iterator[Figure]:
    """Each worker takes few enough runs that the model bounds one, rather than the processor."""
    runs, steps, capacity = harness.size((256, 4, 32), (4, 1, 1))
    share = partial(probe, "workers.share", runs=runs, steps=steps, capacity=capacity, delay=0.2)
    trials = {str(n): partial(share, log=new_database(), workers=n) for n in (1, 2, 4)}
    medians = harness.medians("workers", trials, rounds=1)
    for workers, found in medians.items():
        ideal = Baseline("the model's bound", int(workers) * capacity / 0.2)
        name = f"Workers of {capacity} runs on a 200 ms model: {workers}"
        yield Figure(name, found["replies_per_s"], "replies/s", ideal)
