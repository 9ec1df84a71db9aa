"""Building a view anew beside the live one: to take its place, or to be compared with it."""

import importlib
import os
import sys
from collections.abc import Callable, Iterator
from contextlib import closing, suppress
from heapq import merge
from itertools import groupby
from math import inf
from typing import Any

import msgspec
from msgspec import Struct
from msgspec.structs import replace

from refold.events.errors import NotFound, RefoldError
from refold.projections.index import walk
from refold.projections.views import crew
from refold.projections.views.definition import Projection
from refold.projections.views.keeping import (
    Seat,
    advance,
    seat_at,
    standing_of,
    sweep,
)
from refold.projections.views.layout import (
    Changes,
    Checkpoint,
    Generation,
    Home,
    Slot,
    Standing,
    name_key,
    seat,
)
from refold.projections.views.rows import PARTITION_BYTES, key_text
from refold.store.interface import Store
from refold.store.opening import open_store
from refold.store.paging import Progress

MAX_EXAMPLES = 10
SWEEP_PATIENCE = 5
"""Seconds to wait for the worker of the old generation, which otherwise removes it itself."""
_encode = msgspec.json.encode


class Comparison(Struct):
    """How a view compares with a rebuild of it."""

    name: str
    rows: int = 0
    """How many it should have."""
    differences: int = 0
    examples: list[str] = []
    """The first few differences."""
    unreadable: int = 0
    """How many of the differences are streams that cannot be folded, which no rebuild mends."""

    def note(self, difference: str) -> None:
        self.differences += 1
        if len(self.examples) < MAX_EXAMPLES:
            self.examples.append(difference)


def begin(
    held: Seat, home: Home, slot: Slot, version: int, shape: str, shards: int = 1
) -> Generation:
    generation = Generation(os.urandom(6), version, shape, shards)
    rows: Changes = {
        name_key(home.name): home.name.encode(),
        home.slot(slot): _encode(generation),
        home.checkpoint(generation.id): _encode(Checkpoint()),
    }
    held.commit(rows, home)
    return generation


class Builder:
    """`store` is a handle on the log at `location` that no other worker uses."""

    def __init__(
        self,
        store: Store,
        location: str,
        projection: Projection[Any],
        workers: int | None,
        progress: Progress,
    ) -> None:
        self._store, self._location, self._projection = store, location, projection
        self._name, self._progress = projection.name, progress
        self._workers = workers

    def build(self, *, on_demand: bool) -> None:
        """Begin or resume the next generation, and switch over to it.

        On demand it waits for whoever else is building, and does not resume what was parked.
        """
        store, name = self._store, self._name
        patience = inf if on_demand else 0
        with Seat(store, seat(name, "build")).take(patience, self._report_the_next) as held:
            standing = Standing.read(store, name)
            home, generation = standing.home, standing.slots.get("next")
            if not on_demand and generation is None and self._is_live(standing):
                return  # another was quicker
            if (
                generation is None
                or not self._projection.made(generation)
                or (on_demand and standing.failure(generation))
            ):
                generation = self._begin(held, home, "next")
            until = store.size()
            self._fold(generation, until, spawn=True)
            switch: Changes = {
                home.checkpoint(generation.id, shard): None for shard in range(generation.shards)
            }
            switch[home.checkpoint(generation.id)] = _encode(Checkpoint(until))
            switch[home.slot("live")] = _encode(replace(generation, shards=1))
            switch[home.slot("next")] = None
            held.commit(switch, home)
        self._progress(until, until)
        sweep(store, name, min(patience, SWEEP_PATIENCE))

    def check(self) -> Comparison:
        """Compare the live generation with a trial that is folded to the same position."""
        store, name = self._store, self._name
        with Seat(store, seat(name, "check")).take(inf) as held:
            standing = Standing.read(store, name)
            if not self._is_live(standing):
                version = self._projection.version
                raise NotFound(f"the log has no live view of {name!r}, version {version}")
            home, live = standing.home, standing.slots["live"]
            trial = self._begin(held, home, "trial")
            try:
                self._fold(trial, standing.checkpoint(live).position, spawn=True)
                with seat_at(store, name, live.id).take(inf):
                    position = standing_of(store, name, live).checkpoint(live).position
                    self._fold(trial, position, spawn=False)
                    comparison = self._compare(home.rows(live.id), home.rows(trial.id))
                    standing_of(store, name, live)
                    return comparison
            finally:
                held.commit({home.slot("trial"): None})
                sweep(store, name)

    def _is_live(self, standing: Standing) -> bool:
        return "live" in standing.slots and self._projection.made(standing.slots["live"])

    def _report_the_next(self) -> None:
        standing = Standing.read(self._store, self._name)
        if generation := standing.slots.get("next"):
            self._progress(standing.progress(generation), self._store.size())

    def _begin(self, held: Seat, home: Home, slot: Slot) -> Generation:
        projection = self._projection
        shards = crew.crew_size(self._workers, self._store.size())
        if projection.per not in ("run", "thread") or _address(projection) is None:
            shards = 1
        return begin(held, home, slot, projection.version, projection.shape, shards)

    def _fold(self, generation: Generation, until: int, *, spawn: bool) -> None:
        shards, address = generation.shards, _address(self._projection)
        orders = [
            _Order(self._location, address, self._name, generation, shard, until)
            for shard in range(shards)
        ]

        def alone(order: _Order, tell: Callable[[int], None]) -> None:
            _fold_shard(self._store, self._projection, order, tell)

        spawn = spawn and shards > 1 and address is not None and self._workers != 1
        crew.work(
            fold_shard, orders, alone, lambda done: self._progress(done // shards, until),
            spawn=spawn,
        )  # fmt: skip

    def _compare(self, live: bytes, trial: bytes) -> Comparison:
        def rows(prefix: bytes) -> Iterator[tuple[bytes, bytes, bytes]]:
            for key, stored in walk(self._store, prefix, prefix + b"\xff" * 200):
                yield key[len(prefix) :], prefix, stored

        comparison, codec = Comparison(self._name), self._projection.codec
        for place, both in groupby(merge(rows(live), rows(trial)), key=lambda row: row[0]):
            found = {prefix: stored for _, prefix, stored in both}
            has, should = found.get(live), found.get(trial)
            comparison.rows += should is not None
            if has == should:
                continue
            tail = place[PARTITION_BYTES[self._projection.per] :]
            with suppress(ValueError):  # sets, for one, have no fixed order in JSON
                if has and should and codec.row(tail, has) == codec.row(tail, should):
                    continue
            comparison.note(_difference(tail, has, should))
        return comparison


def _difference(tail: bytes, has: bytes | None, should: bytes | None) -> str:
    def shown(stored: bytes | None) -> str:
        value = b"nothing" if stored is None else stored.rpartition(b"\n")[2]
        return value[:200].decode(errors="replace")

    key = repr(tail)
    with suppress(ValueError, IndexError):
        key = repr(key_text(tail, should or has or b""))
    owner = (should or has or b"").partition(b"\n")[0][:200].decode(errors="replace")
    return f"{key[:200]} of {owner}: the view has {shown(has)}, a rebuild has {shown(should)}"


class _Order(Struct):
    location: str
    address: tuple[str, str] | None
    name: str
    generation: Generation
    shard: int
    until: int


def _address(projection: Projection[Any]) -> tuple[str, str] | None:
    """The module and the name by which another process can import a projection, if it can."""
    module = sys.modules.get(getattr(projection.fold, "__module__", ""))
    spec = getattr(module, "__spec__", None)
    # A main module, or one whose import has got as far as this, would do its work all over again.
    if spec is None or module is None or module.__name__ in ("__main__", "__mp_main__"):
        return None
    if getattr(spec, "_initializing", False):
        return None
    names = [name for name, value in vars(module).items() if value is projection]
    return (module.__name__, names[0]) if names else None


def _fold_shard(
    store: Store, projection: Projection[Any], order: _Order, tell: Callable[[int], None]
) -> None:
    generation, until = order.generation, order.until
    advance(
        store, projection, generation, until, lambda done, _: tell(done), order.shard, patience=inf
    )
    tell(until)


def fold_shard(data: Any, tell: Callable[[int], None]) -> None:
    """A hand's job. If it raises, the process that hired it meets the same error and reports it."""
    order = msgspec.convert(data, _Order)
    module, name = order.address or ("", "")
    projection = getattr(importlib.import_module(module), name)
    if projection.name != order.name or not projection.made(order.generation):
        raise RefoldError(f"{module} has changed since the rebuild imported it")
    with closing(open_store(order.location, create=False)) as store:
        _fold_shard(store, projection, order, tell)
