"""What an operator does to views, on a log that other processes may be writing."""

import os
import time
from collections.abc import Iterable
from contextlib import closing, suppress
from math import inf
from typing import Any, Literal

from msgspec import Struct

from refold.events.errors import InvalidInput, NotFound
from refold.projections.arguments import check_location
from refold.projections.threads import awaitable
from refold.projections.views import crew
from refold.projections.views.building import SWEEP_PATIENCE, Builder, Comparison, begin
from refold.projections.views.definition import BUILT_IN, Projection, ProjectionFailed
from refold.projections.views.keeping import RETRY_SECONDS, Outdated, Seat, sweep, unheard
from refold.projections.views.layout import Generation, Standing, name_key, names, queue, seat
from refold.projections.views.mending import mend
from refold.projections.views.subscription import cursors
from refold.store.interface import DamagedLog, Held, Store
from refold.store.opening import Location, open_store
from refold.store.paging import Progress


class ViewStatus(Struct, frozen=True):
    """One version of a projection, or one subscription."""

    name: str
    state: Literal["live", "building", "parked", "unbuilt", "subscription"]
    position: int
    """Of the last record that it has taken in. If it is parked, the next one is the cause."""
    lag: int
    """How many records it is behind."""
    version: int | None = None
    followed: bool | None = None
    """Whether an open runtime has this version's code."""
    error: str | None = None
    account: str | None = None
    """The one account that a subscription covers."""


def status_of(store: Store, standing: Standing, generation: Generation) -> ViewStatus:
    name, failure = standing.home.name, standing.failure(generation)
    position = failure.position if failure else standing.progress(generation)
    live = generation == standing.slots.get("live")
    return ViewStatus(
        name,
        "parked" if failure else "live" if live else "building",
        position,
        store.size() - position,
        generation.version,
        store.served(queue(name, generation.version)),
        failure.error if failure else None,
    )


def view_status(log: Location) -> list[ViewStatus]:
    """How far each projection and each subscription of a log has come."""
    found = []
    with _opened(log) as store:
        for name in names(store):
            standing = Standing.read(store, name)
            slots = [g for g in (standing.slots.get("live"), standing.slots.get("next")) if g]
            found += [status_of(store, standing, generation) for generation in slots]
            if not slots:
                found.append(ViewStatus(name, "unbuilt", 0, store.size()))
        for cursor in cursors(store):
            at, lag = cursor.position, store.size() - cursor.position
            found.append(ViewStatus(cursor.name, "subscription", at, lag, account=cursor.account))
    return found


def rebuild(
    log: Location,
    view: Projection[Any] | str,
    *,
    workers: int | None = None,
    progress: Progress = unheard,
) -> None:
    """Build a view anew from the log, and return once readers use the new one.

    `view` is a projection; the name of one that an open runtime has, which then does the work; or
    "runs", "queues" or "outbox". `progress` is told the records done and in all.
    """
    crew.refuse_in_a_hand()
    if view in BUILT_IN:
        if (found := built_in(log, [str(view)], workers, progress, repair=True)[0]).unreadable:
            first = next((each for each in found.examples if "cannot be read" in each), "")
            raise DamagedLog(f"{found.unreadable:,} streams could not be rebuilt. {first}")
        return None
    with _opened(log) as store:
        while True:
            with suppress(Outdated):  # an erasure came between, so it starts over
                if isinstance(view, str):
                    return _have_rebuilt(store, view, progress)
                builder = Builder(store, os.fspath(log), _projection(view), workers, progress)
                return builder.build(on_demand=True)


def check(
    log: Location,
    view: Projection[Any] | str,
    *,
    workers: int | None = None,
    progress: Progress = unheard,
) -> Comparison:
    """Compare a projection's view, or a built-in one, with a rebuild. The view stays as it is."""
    crew.refuse_in_a_hand()
    if view in BUILT_IN:
        return built_in(log, [str(view)], workers, progress, repair=False)[0]
    with _opened(log) as store:
        return Builder(store, os.fspath(log), _projection(view), workers, progress).check()


def built_in(
    log: Location, views: Iterable[str], workers: int | None, progress: Progress, *, repair: bool
) -> list[Comparison]:
    with _opened(log) as store:
        return mend(store, os.fspath(log), list(views), workers, progress, repair=repair)


def drop(log: Location, name: str) -> None:
    """Remove the view of a projection that no runtime has any more."""
    with _opened(log) as store:
        _need(store, name)
        with Seat(store, seat(name, "build")).take(inf) as held:
            standing = Standing.read(store, name)
            if any(store.served(queue(name, each.version)) for each in standing.slots.values()):
                raise InvalidInput(f"an open runtime has {name!r}, and would build it again")
            held.commit({standing.home.slot(slot): None for slot in standing.slots})
            sweep(store, name, SWEEP_PATIENCE)
            held.commit({name_key(name): None})


aview_status = awaitable(view_status)
arebuild = awaitable(rebuild)
acheck = awaitable(check)
adrop = awaitable(drop)


def _opened(log: Location) -> closing[Store]:
    check_location(log)
    return closing(open_store(log, create=False))


def _projection(view: object) -> Projection[Any]:
    if not isinstance(view, Projection):
        raise InvalidInput(f"{view!r} is neither a projection nor one of: {', '.join(BUILT_IN)}")
    return view


def _need(store: Store, name: str) -> None:
    if name not in (known := names(store)):
        raise NotFound(f"the log has no projection {name!r}; it has: {', '.join(known) or 'none'}")


def _followed(store: Store, standing: Standing) -> Generation:
    name = standing.home.name
    for generation in (standing.slots.get("next"), standing.slots.get("live")):
        if generation and store.served(queue(name, generation.version)):
            return generation
    raise InvalidInput(f"no open runtime has the code of {name!r}: name it as MODULE:PROJECTION")


def _have_rebuilt(store: Store, name: str, progress: Progress) -> None:
    """Begin a generation, which the runtimes that have the code take up, and watch it grow."""
    _need(store, name)
    wanted = None
    while True:
        standing = Standing.read(store, name)
        model, live = _followed(store, standing), standing.slots.get("live")
        following = standing.slots.get("next")
        if wanted is None:
            try:
                with Seat(store, seat(name, "build")).take() as held:
                    wanted = begin(held, standing.home, "next", model.version, model.shape)
            except Held:
                wanted = following
        elif live and live.id == wanted.id:
            return sweep(store, name, SWEEP_PATIENCE)
        elif following != wanted:
            raise Outdated(f"another rebuild of {name!r} has replaced this one")
        elif failure := standing.failure(wanted):
            raise ProjectionFailed(name, failure.position + 1, failure.error or "")
        else:
            progress(standing.progress(wanted), store.size())
        time.sleep(RETRY_SECONDS)
