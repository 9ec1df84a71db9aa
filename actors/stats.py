"""A runtime's gauges."""

import threading
from collections.abc import Sequence
from typing import Any

from msgspec import Struct

from refold.actors.dispatcher import Dispatcher
from refold.projections.index import decode_summary, facet, walk
from refold.projections.views.definition import Projection
from refold.projections.views.folding import page_after
from refold.projections.views.layout import Standing
from refold.store.erasures import erased_by
from refold.store.interface import ERASURES, Store

MAX_QUEUED = 10_000_000


class Stats(Struct, frozen=True):
    active: int
    """Runs that this runtime is driving."""
    queued: int
    """Runs of its agents that could go on, and that no process has taken yet."""
    waiting: int
    """Runs of the whole log that wait for a person, a turn or a sub-agent."""
    commit_seconds: float
    """A moving average of how long a commit takes."""
    projection_lag: dict[str, int]
    """How many records each of its projections is behind."""
    parked: dict[str, int]
    """For each of its projections that has raised, the position of the record."""


class Gauges:
    """Knows which runs wait, so that a reading costs no more than what has changed since the last.

    It costs nothing until it is first read.
    """

    def __init__(self, store: Store, projections: Sequence[Projection[Any]]) -> None:
        self._store, self._projections = store, projections
        self._lock = threading.Lock()
        self._waiting: set[bytes] = set()
        self._position = 0

    async def read(self, dispatcher: Dispatcher) -> Stats:
        services = dispatcher.services
        driven = {r.bytes for r, a in dispatcher.actors.items() if a.driving or a.summoned}
        agents, latency = list(services.catalog.agents), services.writer.latency
        return await services.io.run(self._read, agents, driven, services.now(), latency)

    def _read(self, agents: list[str], driven: set[bytes], now: int, latency: float) -> Stats:
        store = self._store
        queued = {stream for _, stream in store.due(agents, now, MAX_QUEUED)} - driven
        with self._lock:
            self._catch_up()
            # A run that another has woken is listed as waiting until it is driven.
            waiting = len(self._waiting) - len(self._waiting & (queued | driven))
        lag, parked = {}, {}
        for projection in self._projections:
            standing, position = Standing.read(store, projection.name), 0
            for generation in (standing.slots.get("next"), standing.slots.get("live")):
                if generation and projection.made(generation):
                    position = standing.progress(generation)
                    if failure := standing.failure(generation):
                        parked[projection.name] = failure.position + 1
            lag[projection.name] = store.size() - position
        return Stats(len(driven), len(queued), waiting, latency, lag, parked)

    def _catch_up(self) -> None:
        store, size, waiting = self._store, self._store.size(), self._waiting
        position = self._position
        if not position or size - position > len(waiting) // 2:
            listed = b"l" + facet("status", "waiting")
            self._waiting = {key[-16:] for key, _ in walk(store, listed, listed + b"\xff")}
        else:
            touched: set[bytes] = set()
            while position < size:
                records = page_after(store, position, size)
                position = records[-1].position
                for record in records:
                    if record.stream == ERASURES:
                        touched.update(waiting.intersection(erased_by(record)))
                    elif record.stream in waiting or b'"run_waiting"' in record.body:
                        touched.add(record.stream)
            for stream in touched:
                row = store.row(b"r" + stream)
                waits = row is not None and decode_summary(row).status == "waiting"
                (waiting.add if waits else waiting.discard)(stream)
        self._position = size
