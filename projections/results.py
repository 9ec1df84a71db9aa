"""How a run stands for someone who waits on it, following it to whatever holds it up."""

from collections.abc import Iterator, Sequence
from typing import Any, Literal

from msgspec import Struct

from refold.events.errors import NotFound, RefoldError
from refold.events.ids import RunId
from refold.events.messages import Usage
from refold.events.run import Reason
from refold.projections.index import decode_summary, summary_key
from refold.projections.loading import Given, Loader, fold_run, timeline_of
from refold.projections.state import PendingItem, RunState, RunSummary, moment
from refold.projections.turns import case_queue_stream, read_queue, thread_stream
from refold.store.interface import Store

STUCK = "!stuck"
"""The queue of runs that could not be loaded or driven. Opening a runtime tries them again."""
FOREVER = 2**62
MAX_STUCK = 1_000_000


class RunResult(Struct, frozen=True):
    run_id: RunId
    status: Literal["completed", "waiting", "aborted", "failed"]
    output: Any
    """The final answer. If the run ended otherwise, what the model said last, or None."""
    reason: Reason | None = None
    pending: tuple[PendingItem, ...] = ()
    """What a person can decide: the run's own items, and those of runs that it waits for."""
    steps: int = 0
    usage: Usage = Usage()
    cost: float = 0.0
    agent: str = ""
    """The agent that had the run last."""


def result_of(state: RunState, others: tuple[PendingItem, ...] = ()) -> RunResult:
    return RunResult(
        state.id,
        "waiting" if state.status == "running" else state.status,
        state.text if state.finished else None,
        state.reason if state.finished else None,
        (*(item.shown for item in state.items.values()), *others),
        state.steps,
        state.usage,
        state.cost,
        state.agent.definition.name,
    )


def read_summary(store: Store, run_id: RunId, account: str | None = None) -> RunSummary:
    """Given an account, a run of any other does not exist."""
    row = store.row(summary_key(run_id))
    summary = None if row is None else decode_summary(row)
    if summary is None or account not in (None, summary.account):
        raise NotFound(f"there is no run {run_id}")
    return summary


def _blocked(summary: RunSummary, reason: str) -> PendingItem:
    run_id = summary.run_id
    return PendingItem(
        f"{run_id}:0", "blocked", run_id, summary.updated_at, summary.account, reason
    )


def _unserved(summary: RunSummary) -> PendingItem:
    return _blocked(summary, f"no open runtime has the agent {summary.agent!r}")


def _stuck(loader: Loader, summary: RunSummary) -> PendingItem:
    run_id = summary.run_id
    try:
        fold_run(run_id, timeline_of(loader.checked(run_id.bytes)), loader)
    except RefoldError as error:
        return _blocked(summary, str(error))
    return _blocked(summary, "refold failed while it drove this run: see the host's logging")


def stranded(loader: Loader, now: int, limit: int) -> Iterator[PendingItem]:
    """Runs that should go on and that nothing will drive. That is about now, so it is no event."""
    store = loader.store
    queues = [q for q in store.queues() if q == STUCK or not (q[0] == "!" or store.served(q))]
    for queue, stream in store.due(queues, now, limit) if queues else ():
        run_id = RunId(bytes=stream)
        if (row := store.row(summary_key(run_id))) is None:
            reason = "this delivery of the outbox cannot be read: verify the log"
            yield PendingItem(f"{run_id}:0", "blocked", run_id, moment(0), reason=reason)
        else:
            summary = decode_summary(row)
            yield _stuck(loader, summary) if queue == STUCK else _unserved(summary)


class Lookout:
    """One look at how a run stands, and what to watch if it is still going."""

    def __init__(self, loader: Loader, now: int) -> None:
        self.watch: set[RunId] = set()
        self.queued = False
        """Whether it also depends on whoever has a turn, which changes too often to watch."""
        self._loader, self._store, self._now = loader, loader.store, now
        self._visited: set[RunId] = set()

    def look(self, run_id: RunId) -> RunResult | None:
        """The result, or None while this run or one that it waits for is still going."""
        store = self._store
        self._visited.add(run_id)
        so_far = self._visited.copy()  # runs can wait on each other, so these are never forgotten
        if not self.queued:
            self.watch.add(run_id)
        summary = read_summary(store, run_id)
        if (STUCK, run_id.bytes) in store.due([STUCK], FOREVER, MAX_STUCK):
            return RunResult(run_id, "waiting", None, pending=(_stuck(self._loader, summary),))
        served, others = store.served(summary.agent), None
        # The summary is enough to say "not yet", and a long run is costly to fold at every look.
        if served and summary.status == "running":
            return None
        if (
            served
            and summary.status == "waiting"
            and (summary.awaits or summary.reason == "thread")
        ):
            queue = thread_stream(summary.account, summary.thread or "")
            others = self._behind(summary.awaits, None if summary.awaits else queue)
            if others is None:
                return None
        timeline = timeline_of(self._loader.checked(run_id.bytes))
        state = fold_run(run_id, timeline, Given(self._loader))
        if state.finished:
            return result_of(state)
        if state.wants_driver(self._now):
            return None if served else result_of(state, (_unserved(summary),))
        if others is None or state.summary != summary:
            self._visited = so_far
            others = self._behind(state.live_children, _queue_of(state), every=not state.items)
        return result_of(state, others or ()) if state.items or others else None

    def _behind(
        self, children: Sequence[RunId], queue: bytes | None, *, every: bool = True
    ) -> tuple[PendingItem, ...] | None:
        """What holds up the runs that one waits for; None if `every` one must be, and is not."""
        blockers = list(children)
        if queue is not None:
            self.queued = True
            if holder := read_queue(self._store, queue).holder:
                blockers.append(holder.run_id)
        items: tuple[PendingItem, ...] = ()
        for blocker in blockers:
            if blocker not in self._visited:
                result = self.look(blocker)
                if every and not (result and result.pending):
                    return None
                items += result.pending if result else ()
        return items


def _queue_of(state: RunState) -> bytes | None:
    start, case = state.start, state.case_turn
    if state.waiting_on == "thread" and start.thread is not None:
        return thread_stream(start.account, start.thread)
    if state.waiting_on == "case" and case is not None:
        return case_queue_stream(start.account, case.workflow, case.case_id)
    return None
