"""What all the actors of one runtime share."""

import asyncio
import time
from collections import OrderedDict
from collections.abc import Callable, Collection, Sequence
from contextlib import suppress
from threading import Lock, Thread
from typing import Any
from weakref import WeakSet

from refold.actors.catalog import Catalog, family
from refold.actors.logs import log_failure
from refold.actors.observers import Observer
from refold.actors.stragglers import Stragglers
from refold.agents.agent import Agent
from refold.agents.pool import Pool
from refold.events import codec
from refold.events.ids import RunId
from refold.events.shared import AgentDefined
from refold.projections.cases import Cases
from refold.projections.loading import Heritage, Loader, bequest
from refold.projections.log import Log
from refold.projections.state import Recorded, RunState
from refold.store.interface import Append, Conflict, Store
from refold.store.writer import Writer

SHELF_RUNS = 512
SHELF_TOKENS = 8_000_000
READERS = 4


class Shelf:
    """The states of runs lately put down, so that the next turn or decision need not fold them.

    A state is taken off the shelf to be used, so no two users ever share one.
    """

    def __init__(self, loader: Loader) -> None:
        self.definition, self.prefix = loader.definition, loader.prefix
        self._loader = loader
        self._states: OrderedDict[RunId, tuple[RunState, int, int]] = OrderedDict()
        self._tokens = 0
        self._lock = Lock()

    def put(self, state: RunState, seq: int) -> None:
        self.take(state.id)
        tokens = state.history.tokens()
        with self._lock:
            self._states[state.id] = state, seq, tokens
            self._tokens += tokens
            while len(self._states) > SHELF_RUNS or self._tokens > SHELF_TOKENS:
                self._tokens -= self._states.popitem(last=False)[1][2]

    def take(self, run_id: RunId) -> tuple[RunState | None, int]:
        with self._lock:
            state, seq, tokens = self._states.pop(run_id, (None, 0, 0))
            self._tokens -= tokens
        return state, seq

    def heritage(self, previous: RunId) -> Heritage:
        state, _ = self.take(previous)
        return bequest(state) if state and state.finished else self._loader.heritage(previous)


class Services:
    def __init__(
        self,
        store: Store,
        deps: Any,
        max_threads: int,
        observers: Sequence[Observer],
        own_loop: bool,
    ) -> None:
        self.store, self.deps, self.observers = store, deps, observers
        self.loop = asyncio.get_running_loop()
        self.writer = Writer(store, loop_may_block=own_loop)
        self.loader = Loader(store)
        self.log = Log(self.loader)
        self.shelf = Shelf(self.loader)
        self.cases = Cases(self.loader)
        self.catalog = Catalog()
        self.pool = Pool(max_threads, "refold-worker")
        self.io = Pool(READERS, "refold-reader")
        """Reading has threads of its own, which slow tools cannot use up."""
        self.destinations: Collection[str] = ()
        self.stragglers = Stragglers(self.writer)
        self._defined: set[str] = set()
        self._admitted: WeakSet[Agent] = WeakSet()
        self._admitting = asyncio.Lock()
        self._time = 0

    def now(self) -> int:
        """Microseconds since the epoch. It never repeats, so runs list in the order they began."""
        self._time = max(time.time_ns() // 1000, self._time + 1)
        return self._time

    def observe(self, tell: Callable[[Observer], None]) -> None:
        for observer in self.observers:
            try:
                tell(observer)
            except Exception as error:
                log_failure("an observer raised", error)

    async def admit(self, agent: Agent) -> list[str]:
        """Serve an agent and its family, and return the names that are new to this runtime."""
        if agent in self._admitted:
            return []
        async with self._admitting:
            names = self.catalog.add(agent)
            for member in family(agent):
                await self.io.run(self.store.serve, member.name)
            self._admitted.add(agent)
        return names

    async def define(self, agent: Recorded) -> None:
        """Make sure that the log has a definition, before anything refers to it."""
        if agent.digest in self._defined:
            return
        async with self._admitting:
            if agent.digest not in self._defined:
                stream = codec.definition_stream(agent.digest)
                body = codec.encode([AgentDefined(agent.definition)])
                with suppress(Conflict):
                    await self.writer.append([Append(stream, 0, self.now(), body)])
                self.loader.know(agent)
                self._defined.add(agent.digest)

    async def close(self, *, linger: bool) -> None:
        for task in self.stragglers.tasks:
            task.cancel()
        await self.catalog.close()
        await self.io.run(self.let_go, linger=linger)

    def let_go(self, *, linger: bool) -> None:
        """Blocks. End the threads, and leave whatever is still held to other processes.

        If an effect may still be under way in a thread, the store lingers, and with it the claims
        that keep others from repeating that effect.
        """

        def outlast() -> None:
            self.pool.join()
            self.store.close()

        self.pool.close()
        self.io.close()
        self.writer.close()
        if linger:
            Thread(target=outlast, name="refold-lingerer", daemon=True).start()
        else:
            self.store.close()
