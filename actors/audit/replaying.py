"""Replay: each recorded input goes through `accept`, and each decision must be what `plan` gives.

A run may stop short of deciding, as a guest or a closing driver does, so a decision is checked
where it stands and is never demanded.
"""

from collections.abc import Iterator
from typing import Any

from refold.actors.audit.findings import Differs, Divergence, Replay, Replays, expect
from refold.actors.audit.survey import runs_by_thread
from refold.actors.decisions import Errand, accept, plan
from refold.actors.decisions.planning import wanted_agent
from refold.actors.hooks import due_phase
from refold.events import run as ev
from refold.events.codec import UnreadableRecord
from refold.events.errors import NotFound, RefoldError
from refold.events.ids import RunId
from refold.projections.compaction import split
from refold.projections.fold import Sources, begin, fold
from refold.projections.loading import (
    Heritage,
    Loader,
    RunErased,
    Streams,
    bequest,
    timeline_of,
)
from refold.projections.state import RunState
from refold.store.interface import DamagedLog, Record
from refold.store.paging import Progress

_ERRAND_OF: dict[type[ev.Event], Errand] = {
    ev.HooksRan: Errand.HOOKS,
    ev.CallsReviewed: Errand.REVIEW,
    ev.OutputChecked: Errand.CHECK_OUTPUT,
    ev.HandedOff: Errand.HAND_OFF,
    ev.ChildStarted: Errand.DELEGATE,
    ev.CaseQueued: Errand.OPEN_CASE,
    ev.CaseOpened: Errand.OPEN_CASE,
    ev.Compacted: Errand.COMPACT,
    ev.CompactionFailed: Errand.COMPACT,
    ev.ReconcileFailed: Errand.RECONCILE,
}
UNREADABLE = (RunErased, DamagedLog, UnreadableRecord)


def errand_of(event: ev.Event) -> Errand | None:
    """The errand that alone can bring an input."""
    if type(event) is ev.HooksRan and event.phase == "before_tool":
        return Errand.REVIEW
    return _ERRAND_OF.get(type(event))


def is_due(state: RunState, errand: Errand, time: int) -> bool:
    """An errand takes time, so it fell due at some moment since the event before its outcome."""
    if plan(state, time) is errand:
        return True
    since = (state.started_at, state.updated_at, *(item.due for item in state.items.values()))
    return any(t is not None and t <= time and plan(state, t) is errand for t in since)


def planned(state: RunState, time: int) -> object:
    following = plan(state, time)
    return f"the errand: {following.value}" if isinstance(following, Errand) else following


def check(state: RunState, event: ev.Event, time: int) -> None:
    """Raise `Differs` unless the runtime could have recorded this event now."""
    if isinstance(event, ev.Decision):
        if plan(state, time) != event:
            expect("log", event, planned(state, time))
    elif not isinstance(event, ev.Input):
        raise Differs("log", "type", event, "no event of a run")
    elif (errand := errand_of(event)) is None:
        _check_arrival(state, event, time)
    elif not is_due(state, errand, time):
        raise Differs("log", "type", event, planned(state, time))
    elif type(event) is ev.HooksRan and errand is Errand.HOOKS:
        expect("log", event.phase, due_phase(state), "phase")
    elif type(event) is ev.HandedOff:
        expect("log", event.agent, wanted_agent(state), "agent")
    elif type(event) is ev.Compacted:
        expect("log", event.carried, split(state.history, state.compacting or 0)[0], "carried")


def _check_arrival(state: RunState, event: ev.Input, time: int) -> None:
    if type(event) is ev.CancelRequested:
        return  # another run may leave this without looking, and then a repeat changes nothing
    accepted: Any
    try:
        accepted = accept(state, event, time) or "dropped as stale"
    except RefoldError as refusal:
        accepted = f"refused: {refusal}"
    if type(event) is ev.TurnBegan and state.has_turn:
        accepted = "refused: the run has its turn already"
    if accepted is not event:
        expect("log", event, accepted)


def step_of(state: RunState, event: ev.Event) -> int:
    """The step that an event belongs to. What prepares a step belongs to it."""
    if isinstance(event, ev.StepStarted | ev.HandedOff | ev.CompactionStarted) or (
        type(event) is ev.HooksRan and event.phase == "before_model"
    ):
        return state.steps
    return max(state.steps - 1, 0)


class Chain:
    """Sources that pass each run's heritage to the next, so that a thread is folded once."""

    def __init__(self, loader: Streams) -> None:
        self.loader = loader
        self.definition, self.prefix = loader.definition, loader.prefix
        self._last: RunState | None = None

    def leave(self, state: RunState) -> None:
        if state.has_turn and state.start.ticket is not None:
            self._last = state

    def heritage(self, previous: RunId) -> Heritage:
        last, self._last = self._last, None
        return bequest(last) if last and last.id == previous else self.loader.heritage(previous)


class Walk:
    """One run's events, each offered for checking before it is folded.

    After a divergence the rest is only folded, since the thread's next run needs its history.
    """

    def __init__(self, chain: Chain, run_id: RunId, sources: Sources | None = None) -> None:
        self._chain, self.sources = chain, sources or chain
        timeline = timeline_of(chain.loader.checked(run_id.bytes))
        self._events = ((record, event) for record, events in timeline for event in events)
        record, start = next(self._events, (None, None))
        if record is None or type(start) is not ev.RunStarted:
            raise NotFound(f"there is no run {run_id}")
        self.state = begin(run_id, start, record.time, self.sources)
        self.divergence: Divergence | None = None
        self.skip = False
        """Set it to leave the event at hand out of the fold."""
        self._at: tuple[Record, ev.Event] = record, start

    def __iter__(self) -> Iterator[tuple[ev.Event, int]]:
        state = self.state
        for record, event in self._events:
            self._at = record, event
            if self.divergence is None:
                yield event, record.time
            if self.skip:
                self.skip = False
                continue
            try:
                fold(state, event, record.time, self.sources)
            except UNREADABLE:
                raise
            except Exception as error:
                self.found(error)
                return
        self._chain.leave(state)

    def found(self, error: Exception) -> None:
        """Note that the event at hand differs, or does not even fit the state."""
        record, event = self._at
        if not isinstance(error, Differs):
            error = Differs("log", "type", event, f"it does not fit the run: {error!r}")
        event = error.event or event
        place = (self.state.id, step_of(self.state, event), record.position, event.tag)
        self.divergence = self.divergence or Divergence(
            *place, error.kind, error.field, error.recorded, error.replayed
        )

    def result(self) -> Replay:
        state, fork = self.state, self.state.start.fork
        steps = max(state.steps - (fork.step if fork else 0), 0)
        return Replay(state.id, "diverged" if self.divergence else "same", steps, self.divergence)


def unread(run_id: RunId, error: RefoldError) -> Replay:
    if isinstance(error, RunErased):
        return Replay(run_id, "erased")
    return Replay(run_id, "damaged", problem=str(error))


def replay_run(chain: Chain, run_id: RunId) -> Replay:
    try:
        walk = Walk(chain, run_id)
        state = walk.state
        for event, time in walk:
            try:
                check(state, event, time)
            except Exception as error:
                walk.found(error)
    except UNREADABLE as error:
        return unread(run_id, error)
    return walk.result()


def replay_log(loader: Loader, progress: Progress | None) -> Replays:
    chain, replays = Chain(loader), Replays()
    for run_id, number, total in runs_by_thread(loader.store):
        replays.add(replay_run(chain, run_id))
        if progress:
            progress(number, total)
    return replays
