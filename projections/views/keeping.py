"""Writing a generation: one worker at a time, and its rows together with its checkpoint."""

import time
from collections.abc import Callable
from contextlib import suppress
from typing import Any, Self

import msgspec

from refold.events.errors import RefoldError
from refold.projections.views.definition import Projection, ProjectionFailed
from refold.projections.views.folding import BATCH_ROWS, Folder
from refold.projections.views.layout import Changes, Checkpoint, Generation, Home, Standing, seat
from refold.store.interface import (
    ANY,
    ERASURES,
    Append,
    Claim,
    Held,
    Refusal,
    Store,
    StoreError,
)
from refold.store.paging import Progress

RETRY_SECONDS = 0.05


class Outdated(RefoldError):
    """The generation was replaced, or an erasure overtook it. Nothing of the step was written."""


def unheard(done: int, total: int) -> None:
    pass


class Seat:
    """The sole right to some work, until it is left or its process dies.

    The store tells workers apart by their handles, so each needs a handle of its own.
    """

    def __init__(self, store: Store, stream: bytes) -> None:
        self._store, self._stream = store, stream

    def take(self, patience: float = 0, waiting: Callable[[], None] = lambda: None) -> Self:
        """Raises `Held` if another still has it after `patience` seconds."""
        deadline = time.monotonic() + patience
        while True:
            try:
                self.commit({})
                return self
            except Held:
                if time.monotonic() >= deadline:
                    raise
            waiting()
            time.sleep(RETRY_SECONDS)

    def commit(self, rows: Changes, home: Home | None = None, claim: Claim = Claim.HOLD) -> None:
        """Given a home, nothing commits after an erasure: the rows may hold what it erased."""
        guard = [] if home is None else [Append(ERASURES, home.erasures, 0, b"")]
        (result,) = self._store.commit([[Append(self._stream, ANY, 0, b"", rows, claim), *guard]])
        if isinstance(result, Refusal):
            if home is not None and self._store.head(ERASURES) != home.erasures:
                raise Outdated(f"an erasure overtook the projection {home.name!r}")
            raise result

    def leave(self) -> None:
        with suppress(Held, StoreError):  # then it is lost already, or goes with the handle
            self.commit({}, claim=Claim.RELEASE)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.leave()


def seat_at(store: Store, name: str, generation: bytes, shard: int = 0) -> Seat:
    return Seat(store, seat(name, generation.hex(), shard))


def standing_of(store: Store, name: str, generation: Generation) -> Standing:
    standing = Standing.read(store, name)
    if generation not in standing.slots.values():
        raise Outdated(f"the view of {name!r} was replaced or erased meanwhile")
    return standing


def advance(
    store: Store,
    projection: Projection[Any],
    generation: Generation,
    until: int,
    progress: Progress,
    shard: int = 0,
    *,
    patience: float = 0,
) -> None:
    """Fold a generation up to a position, or park it and raise `ProjectionFailed`."""
    name = projection.name
    with seat_at(store, name, generation.id, shard).take(
        patience, lambda: progress(0, until)
    ) as held:
        standing = standing_of(store, name, generation)
        home, start = standing.home, standing.checkpoint(generation, shard).position
        prefix, key = home.rows(generation.id), home.checkpoint(generation.id, shard)
        folder = Folder(store, projection, prefix, start, shard, generation.shards)
        while folder.position < until:
            progress(folder.position, until)
            failure = None
            try:
                folder.fold_batch(until)
            except ProjectionFailed as error:
                failure = error
            checkpoint = Checkpoint(folder.position, failure.cause if failure else None)
            held.commit(folder.changes | {key: msgspec.json.encode(checkpoint)}, home)
            folder.changes = {}
            if failure is not None:
                raise failure
            standing_of(store, name, generation)


def sweep(store: Store, name: str, patience: float = 0) -> None:
    """Remove the generations that have no slot. Checkpoints go last, since they mark them."""
    standing = Standing.read(store, name)
    home = standing.home
    for generation in standing.rubbish():
        with suppress(Held), seat_at(store, name, generation).take(patience) as held:
            prefix = home.rows(generation)
            while page := store.rows(prefix, prefix + b"\xff" * 200, BATCH_ROWS // 4):
                started = time.monotonic()
                held.commit(dict.fromkeys(key for key, _ in page))
                time.sleep(2 * (time.monotonic() - started))  # or runs would seldom get to commit
            marks = (each for each in standing.checkpoints if each[0] == generation)
            held.commit(dict.fromkeys(home.checkpoint(*each) for each in marks))
