"""Keeping a runtime's projections up with the log, each on a thread and a handle of its own.

Nothing waits for these threads: runs do not, and a reader folds for itself what they have not.
Any number of processes may follow one projection. Whoever has its seat does the next stretch.
"""

import os
import threading
import time
from collections.abc import Iterable
from contextlib import suppress
from typing import Any

from refold.actors.logs import log_failure
from refold.events.errors import InvalidInput
from refold.projections.threads import in_thread
from refold.projections.views.building import Builder
from refold.projections.views.definition import Projection, ProjectionFailed
from refold.projections.views.keeping import Outdated, advance, sweep
from refold.projections.views.layout import Generation, Standing, queue
from refold.store.interface import Held, Store
from refold.store.opening import Location, open_store

TICK_SECONDS = 0.1
RETRY_SECONDS = 1.0
CLOSE_SECONDS = 2.0
LAST_STRETCH = 20_000
"""On closing, a projection that is at most this many records behind catches up first."""


class _Closing(Exception):
    pass


class _Follower:
    def __init__(self, store: Store, location: str, projection: Projection[Any]) -> None:
        self.closing = threading.Event()
        self.thread = threading.Thread(target=self._live, name="refold-projection", daemon=True)
        self.store, self._projection = store, projection
        self._builder = Builder(store, location, projection, 1, self._while_building)
        self._was_live = False
        self._failed: set[tuple[bytes, int]] = set()
        """The generations and positions at which this runtime's code has raised."""
        self._followed_at = 0.0

    def _live(self) -> None:
        pause = 0.0
        while True:
            last, pause = self.closing.wait(pause), TICK_SECONDS
            try:
                self._follow()
                self._build()
            except (Held, Outdated):
                pass
            except _Closing:
                return
            except Exception as error:
                if not self.closing.is_set():
                    log_failure("a projection could not be written, and will be again", error)
                pause = RETRY_SECONDS
            if last:
                return

    def _follow(self) -> None:
        store, projection = self.store, self._projection
        standing = Standing.read(store, projection.name)
        live, size = standing.slots.get("live"), store.size()
        if live and projection.made(live):
            self._was_live = True
            if standing.progress(live) < size and not self._is_parked(standing, live):
                try:
                    with suppress(Held, Outdated):
                        advance(store, projection, live, size, self._go_on)
                except ProjectionFailed as failure:
                    self._park(live, failure)
        if standing.rubbish():
            sweep(store, projection.name)
        self._followed_at = time.monotonic()

    def _build(self) -> None:
        standing = Standing.read(self.store, self._projection.name)
        if self._should_build(standing):
            try:
                self._builder.build(on_demand=False)
            except ProjectionFailed as failure:
                if parked := Standing.read(self.store, failure.name).slots.get("next"):
                    self._park(parked, failure)

    def _should_build(self, standing: Standing) -> bool:
        """Two versions that are deployed side by side must not keep replacing each other."""
        projection, slots = self._projection, standing.slots
        live, following = slots.get("live"), slots.get("next")
        if following and projection.made(following):
            return not self._is_parked(standing, following)
        if live and (self._was_live or projection.made(live)):
            return False
        return not any(
            other.version > projection.version
            and self.store.served(queue(projection.name, other.version))
            for other in (live, following)
            if other
        )

    def _is_parked(self, standing: Standing, generation: Generation) -> bool:
        failure = standing.failure(generation)
        return failure is not None and any(
            (generation.id, each.position + 1) in self._failed
            for each in standing.shards(generation)
        )

    def _park(self, generation: Generation, failure: ProjectionFailed) -> None:
        self._failed.add((generation.id, failure.position))
        log_failure("a projection raised, and is parked", failure)

    def _go_on(self, done: int, total: int) -> None:
        if self.closing.is_set() and total - done > LAST_STRETCH:
            raise _Closing

    def _while_building(self, done: int, total: int) -> None:
        self._go_on(done, total)
        if time.monotonic() - self._followed_at > TICK_SECONDS:
            self._follow()


class Projectors:
    def __init__(self, projections: Iterable[Projection[Any]]) -> None:
        named: dict[str, Projection[Any]] = {}
        for each in projections:
            if not isinstance(each, Projection):
                raise InvalidInput(f"{each!r} is not a projection: make one with @projection")
            if named.setdefault(each.name, each) is not each:
                raise InvalidInput(f"two projections are named {each.name!r}")
        self.projections = list(named.values())
        self._followers: list[_Follower] = []

    async def open(self, location: Location) -> None:
        if self.projections:
            await in_thread(self._open, os.fspath(location))

    async def close(self) -> None:
        if self._followers:
            await in_thread(self._close)

    def _open(self, location: str) -> None:
        for projection in self.projections:
            follower = _Follower(open_store(location, create=False), location, projection)
            self._followers.append(follower)
            follower.store.serve(queue(projection.name, projection.version))
            follower.thread.start()

    def _close(self) -> None:
        """A fold that hangs is left behind. Its handle is closed, so it can write nothing."""
        followers, self._followers = self._followers, []
        deadline = time.monotonic() + CLOSE_SECONDS
        for follower in followers:
            follower.closing.set()
        for follower in followers:
            if follower.thread.is_alive():
                follower.thread.join(max(0, deadline - time.monotonic()))
            follower.store.close()
