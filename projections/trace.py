"""What became of every model attempt, call and question of a run.

A run's state keeps only the step under way. A trace watches the fold and keeps all of them, with
their times. The execution graph and the replay record are two readings of it.
"""

from typing import Literal

from msgspec import Struct, field

from refold.events import run as ev
from refold.events.errors import NotFound
from refold.events.ids import RunId
from refold.events.messages import Message, text_of
from refold.projections.fold import Sources
from refold.projections.fold.calls import MAX_DOUBTS
from refold.projections.loading import Timeline, unfold
from refold.projections.state import Call, Frame, Item, PendingItem, Recorded, RunState

Standing = Literal[
    "proposed",  # has not started
    "waiting",  # for an approval or an answer
    "running",
    "succeeded",
    "failed",
    "refused",  # by the gate, by a person, or because its approval expired
    "cancelled",  # the run ended first, and it had no effect
    "unknown",
]
_NO_CHANGES = ev.Changes()
_OPEN: dict[str, Standing] = {
    "refused": "refused",
    "unapproved": "waiting",
    "suspended": "waiting",
    "running": "running",
    "delegated": "running",
    "doubted": "unknown",
    "unknown": "unknown",
}


class Attempt(Struct, gc=False):
    """One request to a model. One that ended without an outcome was cut off with its process."""

    model: str
    fallback: int
    started: int
    ended: int | None = None
    outcome: ev.ModelReplied | ev.ModelFailed | None = None
    interrupted: bool = False
    """It failed because its run was ending."""


class Asked(Struct):
    """Something that was put to a person or to a reconciler."""

    shown: PendingItem
    call: "CallTrace | None"
    closed: int | None = None
    closer: ev.Event | None = None
    """A decision, an expiry, or whatever made the question pointless."""
    failures: tuple[str, ...] = ()
    """Why its reconciler could not say, each time that it was asked."""

    @property
    def decision(self) -> ev.Decided | None:
        return self.closer if isinstance(self.closer, ev.Decided) else None


class CallTrace(Struct):
    step: int
    call: Call
    """As the fold had it last."""
    ended_as: Standing | None = None
    said: str = ""
    """The text of its result."""
    started: int | None = None
    ended: int | None = None
    micros: int | None = None
    result: ev.ToolFinished | ev.Decided | None = None
    child: RunId | None = None
    asked: tuple[Asked, ...] = ()
    cases: tuple[ev.CaseRef, ...] = ()
    """Its readings of its case."""

    @property
    def attempts(self) -> int:
        return 1 if self.child else self.call.attempt

    @property
    def changes(self) -> ev.Changes:
        return (self.result and self.result.changes) or _NO_CHANGES

    @property
    def standing(self) -> Standing:
        if self.ended_as is not None:
            return self.ended_as
        if self.call.status == "ready" and self.call.may_have_acted:
            return "running"  # cut off, and safe to repeat
        return _OPEN.get(self.call.status, "proposed")

    @property
    def why(self) -> str:
        """Why it failed, was refused or is in doubt."""
        if self.ended_as in (None, "unknown", "refused"):
            return self.call.note
        return "" if self.ended_as == "succeeded" else self.said


class StepTrace(Struct):
    start: ev.StepStarted
    agent: Recorded
    frame: Frame
    attempts: list[Attempt]
    calls: list[CallTrace] = field(default_factory=list)
    checked: ev.OutputChecked | None = None

    @property
    def reply(self) -> ev.ModelReplied | None:
        outcome = self.attempts[-1].outcome
        return outcome if isinstance(outcome, ev.ModelReplied) else None


class CompactionTrace(Struct):
    steps: int
    """How many steps came before it."""
    agent: Recorded
    started: int
    ended: int | None = None
    outcome: ev.Compacted | ev.CompactionFailed | None = None


class Trace(Struct):
    state: RunState
    opening: tuple[Recorded, str]
    """The agent and the prompt that the run started with."""
    heard: list[Message]
    """The run's input, and what was sent to it and entered its transcript."""
    position: int = 0
    steps: list[StepTrace] = field(default_factory=list)
    asked: dict[int, Asked] = field(default_factory=dict)
    handoffs: list[tuple[int, Recorded]] = field(default_factory=list)
    """Each with the number of steps before it."""
    compactions: list[CompactionTrace] = field(default_factory=list)
    cases: list[ev.CaseRef] = field(default_factory=list)
    """Every reading of a case, in order."""
    reports: dict[RunId, tuple[int, ev.ChildFinished]] = field(default_factory=dict)
    """What each sub-agent came back with, and when."""
    ended: int | None = None


def trace_of(run_id: RunId, timeline: Timeline, sources: Sources) -> Trace:
    trace = None
    # The fold replaces these three when it changes them, so identity tells whether it has.
    calls: tuple[Call, ...] = ()
    items: dict[int, Item] = {}
    inbox: tuple[Message, ...] = ()
    for record, event, state in unfold(run_id, timeline, sources):
        trace = trace or Trace(state, _opening(state), list(state.start.input))
        trace.position, time = record.position, record.time
        _watch_run(trace, event, time)
        if state.calls:
            _watch_calls(trace, event, time)
        if state.calls is not calls and trace.steps:
            _catch_up(trace.steps[-1].calls, state.calls, event, time)
        if state.items is not items:
            _compare_items(trace, items, event, time)
        if type(event) is ev.InboxRead:
            trace.heard += inbox
        calls, items, inbox = state.calls, state.items, state.inbox
    if trace is None:
        raise NotFound(f"there is no run {run_id}")
    return trace


def _opening(state: RunState) -> tuple[Recorded, str]:
    forked = state.variant.prompt if state.variant else None
    return state.agent, state.agent.frame.prompt if forked is None else forked


def _watch_run(trace: Trace, event: ev.Event, time: int) -> None:
    state, step = trace.state, trace.state.step
    match event:
        case ev.StepStarted() if step:
            attempt = Attempt(step.model, 0, time)
            trace.steps.append(StepTrace(event, state.agent, step.frame, [attempt]))
        case ev.StepRetried() if step:
            trace.steps[-1].attempts.append(Attempt(step.model, event.fallback, time))
        case ev.ModelReplied() | ev.ModelFailed():
            attempt = trace.steps[-1].attempts[-1]
            attempt.ended, attempt.outcome = time, event
            if isinstance(event, ev.ModelReplied):
                attempt.model = event.model or attempt.model
                trace.steps[-1].calls = [CallTrace(event.step, call) for call in state.calls]
            else:
                attempt.interrupted = state.ending is not None
        case ev.RunResumed():
            attempts = trace.steps[-1].attempts if trace.steps else []
            for last in (attempts[-1:], trace.compactions[-1:]):
                for asking in last:
                    asking.ended = asking.ended or time
        case ev.ChildFinished():
            trace.reports[event.run_id] = time, event
        case ev.OutputChecked():
            trace.steps[-1].checked = event
        case ev.TurnBegan():  # a fork takes its agent and prompt with its turn
            trace.opening = _opening(state)
        case ev.HandedOff():
            trace.handoffs.append((state.steps, state.agent))
        case ev.CompactionStarted():
            trace.compactions.append(CompactionTrace(state.steps, state.agent, time))
        case ev.Compacted() | ev.CompactionFailed():
            trace.compactions[-1].ended, trace.compactions[-1].outcome = time, event
        case ev.RunFinished():
            trace.ended = time


def _watch_calls(trace: Trace, event: ev.Event, time: int) -> None:
    calls = trace.steps[-1].calls
    match event:
        case ev.ToolStarted(call=index):
            calls[index].started = calls[index].started or time
        case ev.ToolFinished(call=index):
            calls[index].result, calls[index].micros = event, event.micros
        case ev.ChildStarted(call=index):
            calls[index].started, calls[index].child = time, event.run_id
        case ev.CallsReviewed(reviews):
            for review in reviews:
                if review.case is not None:
                    trace.cases.append(review.case)
                    calls[review.call].cases += (review.case,)
        case ev.CaseOpened(index, case):
            trace.cases.append(case)
            calls[index].cases += (case,)


def _catch_up(calls: list[CallTrace], now: tuple[Call, ...], event: ev.Event, time: int) -> None:
    for traced, call in zip(calls, now, strict=True):
        if traced.call is call:
            continue
        before, traced.call = traced.call, call
        if before.result is not None or call.result is None:
            continue
        traced.ended, traced.said = time, call.result.text
        if not isinstance(event, ev.ToolAnswered):
            traced.ended_as = "failed" if call.result.is_error else "succeeded"
        elif before.status == "refused":  # a read that never came back is given up, too
            traced.ended_as = "failed" if before.doubts >= MAX_DOUBTS else "refused"
        else:
            traced.ended_as = "unknown" if before.status == "unknown" else "cancelled"
        if before.status == "delegated":
            traced.micros = time - (traced.started or time)


def _compare_items(trace: Trace, before: dict[int, Item], event: ev.Event, time: int) -> None:
    now = trace.state.items
    for number in now.keys() - before.keys():
        item = now[number]
        call = None if item.call is None else trace.steps[-1].calls[item.call]
        asked = trace.asked[number] = Asked(item.shown, call)
        if call is not None:
            call.asked += (asked,)
    for number in before.keys() - now.keys():
        asked = trace.asked[number]
        asked.closed, asked.closer = time, event
        if asked.call and isinstance(event, ev.Decided) and event.choice in ("result", "error"):
            # The transcript of a run that has ended keeps its doubt, but the call is settled.
            call = asked.call
            call.result, call.ended, call.said = event, time, text_of(event.content)
            call.ended_as = "failed" if event.choice == "error" else "succeeded"
    if isinstance(event, ev.ReconcileFailed):
        trace.asked[event.item].failures += (event.error,)
