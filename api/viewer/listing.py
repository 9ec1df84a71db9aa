"""The pages that show several runs: the list, what is pending, and two side by side."""

from datetime import UTC, date, datetime, time
from typing import Any

from msgspec import Struct
from msgspec.structs import asdict

from refold.actors.audit.comparing import compare
from refold.events.ids import RunId
from refold.projections.log import Log, reader_of
from refold.projections.state import PendingItem, Status
from refold.viewer.reading import Window, read_run

RUNS, ITEMS, STEPS = 50, 50, 50
"""To a page."""


class Filters(Struct, frozen=True):
    status: Status | None = None
    agent: str | None = None
    thread: str | None = None
    account: str | None = None
    tool: str | None = None
    prompt: str | None = None
    since: date | None = None
    until: date | None = None
    """Both days are included."""


def runs_page(log: Log, filters: Filters, after: str | None) -> dict[str, Any]:
    scoped = log if filters.account is None else log.for_account(filters.account)
    since, until = filters.since, filters.until
    runs = scoped.runs(
        status=filters.status,
        agent=filters.agent,
        thread=filters.thread,
        tool=filters.tool,
        prompt=filters.prompt,
        since=datetime.combine(since, time.min, UTC) if since else None,
        until=datetime.combine(until, time.max, UTC) if until else None,
        after=after,
        limit=RUNS + 1,
        newest_first=True,
    )
    return {
        "runs": runs[:RUNS],
        "more": len(runs) > RUNS,
        "after": after,
        "filters": asdict(filters),
        **pending_page(scoped, Place()),
    }


class Place(Struct, frozen=True):
    """The last item of the page before, which may have been decided since."""

    after: str | None = None
    since: datetime | None = None


def pending_page(log: Log, place: Place) -> dict[str, Any]:
    last = None
    if place.after and place.since:
        last = PendingItem(place.after, "approval", RunId(int=0), place.since)
    items = log.pending(after=last, limit=ITEMS + 1)
    return {"pending": items[:ITEMS], "more_pending": len(items) > ITEMS, "first": last is None}


def comparison_page(log: Log, a: RunId, b: RunId, page: int) -> dict[str, Any]:
    runs = read_run(log, a), read_run(log, b)
    diff = compare(reader_of(log).loader, a, b)
    differences: dict[int | None, list[Any]] = {}
    for difference in diff.differences:
        differences.setdefault(difference.step, []).append(difference)
    return {
        "runs": runs,
        "diff": diff,
        "differences": differences,
        "steps": [{step.start.step: step for step in run.trace.steps} for run in runs],
        "window": Window.at(page, STEPS, max(run.state.steps for run in runs)),
    }
