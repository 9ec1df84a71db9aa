"""Giving blocked runs another chance, since the code or the log may have been mended.

Runs that were merely cut off need nothing here: when their owner dies they fall due, and the
dispatcher takes them like any other.
"""

import asyncio
from contextlib import suppress
from typing import TYPE_CHECKING

from refold.actors.services import Services
from refold.events.errors import NotFound, RefoldError
from refold.events.outbox import DeliveryQueued
from refold.events.run import Decided, RunStarted
from refold.projections.index import decode_item, facet, walk
from refold.projections.loading import Given, RunErased, fold_run, timeline_of
from refold.projections.outbox import outbox_queue
from refold.projections.results import FOREVER, MAX_STUCK, STUCK
from refold.projections.state import RunState
from refold.store.interface import ANY, Append, Claim, DamagedLog, Erased, StoreError

if TYPE_CHECKING:
    from refold.actors.dispatcher import Dispatcher


def set_aside(
    services: Services, stream: bytes, error: BaseException
) -> asyncio.Future[int] | None:
    """If trying again at once would only fail again, move a stream to the queue that nobody
    polls. There it is listed as blocked."""
    lasting = isinstance(error, DamagedLog | RunErased)  # the latter, of a fork's source
    if isinstance(error, StoreError | NotFound | Erased) and not lasting:
        return None
    aside = services.writer.append([Append(stream, ANY, 0, b"", None, Claim.RELEASE, (STUCK, 0))])
    aside.add_done_callback(lambda done: done.exception())
    return aside


async def retry_stuck(services: Services) -> None:
    """Put the streams that were set aside back in their queues."""

    def requeue() -> None:
        store = services.store
        for _, stream in store.due([STUCK], FOREVER, MAX_STUCK):
            with suppress(RefoldError):
                match timeline_of(store.read(stream))[0][1][0]:
                    case RunStarted(agent=queue):
                        pass
                    case DeliveryQueued(destination=destination):
                        queue = outbox_queue(destination)
                store.commit([[Append(stream, ANY, 0, b"", claim=Claim.RELEASE, wake=(queue, 0))]])

    await services.io.run(requeue)


async def retry_blocked(dispatcher: "Dispatcher") -> None:
    """Unblock the runs that lacked a tool or an agent which the code now has."""
    services = dispatcher.services
    for state in await services.io.run(_blocked_runs, services):
        if (missing := state.missing) is None or state.start.agent not in services.catalog.agents:
            continue
        name = missing.name if missing.kind == "agent" else state.agent.definition.name
        agent = services.catalog.find(state, name)
        if agent is not None and (missing.kind == "agent" or missing.name in agent.toolbox):
            number = next(n for n, item in state.items.items() if item.shown.kind == "blocked")
            with suppress(RefoldError):  # another process was quicker
                await dispatcher.send(state.id, Decided(number, "retry", "runtime"))


def _blocked_runs(services: Services) -> list[RunState]:
    prefix, loader, states = b"p" + facet("blocked"), services.loader, []
    for _, row in walk(services.store, prefix, prefix + b"\xff"):
        run_id = decode_item(row).run_id
        with suppress(RefoldError):
            states.append(
                fold_run(run_id, timeline_of(loader.checked(run_id.bytes)), Given(loader))
            )
    return states
