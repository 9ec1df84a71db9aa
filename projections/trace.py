"""What became of every model attempt, call and question of a run.

A run's state keeps only the step under way. A trace watches the fold and keeps all of them, with
their times. The execution graph and the replay record are two readings of it.
"""

from typing import Literal

from msgspec import Struct, field

from refold.events import run as ev
from refold.events.errors import NotFound
from refold.events.ids import RunId
from refold.events.messages import text_of
from refold.projections.fold import Sources
from refold.projections.fold.calls import MAX_DOUBTS
from refold.projections.loading import Timeline, unfold
from refold.projections.state import Call, Frame, PendingItem, Recorded, RunState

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


class Asked(Struct):
    """Something that was put to a person or to a reconciler."""

    shown: PendingItem
    call: "CallTrace | None"
    closed: int | None = None
    closer: ev.Decided | ev.ApprovalExpired | ev.RunEnding | None = None
    failures: tuple[str, ...] = ()
    """Why its reconciler could not say, each time that it was asked."""


class CallTrace(Struct):
    step: int
    call: Call
    """As the fold had it last."""
    ended_as: Standing | None = None
    said: str = ""
    """The text of its result, if that is an error."""
    started: int | None = None
    ended: int | None = None
    micros: int | None = None
    result: ev.ToolFinished | ev.Decided | None = None
    child: RunId | None = None
    asked: tuple[Asked, ...] = ()

    @property
    def standing(self) -> Standing:
        if self.ended_as is not None:
            return self.ended_as
        if self.call.status == "ready" and self.call.may_have_acted:
            return "running"  # cut off, and safe to repeat
        return _OPEN.get(self.call.status, "proposed")


class StepTrace(Struct):
    start: ev.StepStarted
    agent: Recorded
    frame: Frame
    repairs: int
    """How many answers had been sent back before it."""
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
    position: int = 0
    steps: list[StepTrace] = field(default_factory=list)
    asked: dict[int, Asked] = field(default_factory=dict)
    handoffs: list[tuple[int, Recorded]] = field(default_factory=list)
    """Each with the number of steps before it."""
    compactions: list[CompactionTrace] = field(default_factory=list)
    cases: list[tuple[CallTrace, ev.CaseRef]] = field(default_factory=list)
    """Every reading of a case."""
    ended: int | None = None


def trace_of(run_id: RunId, timeline: Timeline, sources: Sources) -> Trace:
    trace = None
    seen: tuple[Call, ...] = ()
    for record, event, state in unfold(run_id, timeline, sources):
        trace = trace or Trace(state)
        trace.position = record.position
        _watch_model(trace, event, record.time)
        if trace.steps:
            calls = trace.steps[-1].calls
            _watch_calls(trace, calls, event, record.time)
            if state.calls is not seen:
                seen = state.calls
                _catch_up(calls, seen, event, record.time)
        _watch_items(trace, event, record.time)
    if trace is None:
        raise NotFound(f"there is no run {run_id}")
    return trace


def _watch_model(trace: Trace, event: ev.Event, time: int) -> None:
    state, step = trace.state, trace.state.step
    match event:
        case ev.StepStarted() if step:
            attempt = Attempt(step.model, 0, time)
            trace.steps.append(StepTrace(event, state.agent, step.frame, state.repairs, [attempt]))
        case ev.StepRetried() if step:
            trace.steps[-1].attempts.append(Attempt(step.model, event.fallback, time))
        case ev.ModelReplied() | ev.ModelFailed():
            attempt = trace.steps[-1].attempts[-1]
            attempt.ended, attempt.outcome = time, event
            if isinstance(event, ev.ModelReplied):
                attempt.model = event.model or attempt.model
                trace.steps[-1].calls = [CallTrace(event.step, call) for call in state.calls]
        case ev.RunResumed() if trace.steps and trace.steps[-1].attempts[-1].ended is None:
            trace.steps[-1].attempts[-1].ended = time
        case ev.OutputChecked():
            trace.steps[-1].checked = event
        case ev.HandedOff():
            trace.handoffs.append((state.steps, state.agent))
        case ev.CompactionStarted():
            trace.compactions.append(CompactionTrace(state.steps, state.agent, time))
        case ev.Compacted() | ev.CompactionFailed():
            trace.compactions[-1].ended, trace.compactions[-1].outcome = time, event
        case ev.RunFinished():
            trace.ended = time


def _watch_calls(trace: Trace, calls: list[CallTrace], event: ev.Event, time: int) -> None:
    match event:
        case ev.ToolStarted(call=index):
            calls[index].started = calls[index].started or time
        case ev.ToolFinished(call=index):
            calls[index].result, calls[index].micros = event, event.micros
        case ev.ChildStarted(call=index):
            calls[index].started, calls[index].child = time, event.run_id
        case ev.CallsReviewed(reviews):
            trace.cases += [(calls[each.call], each.case) for each in reviews if each.case]
        case ev.CaseOpened(index, case):
            trace.cases.append((calls[index], case))


def _catch_up(calls: list[CallTrace], now: tuple[Call, ...], event: ev.Event, time: int) -> None:
    for traced, call in zip(calls, now, strict=True):
        if traced.call is call:
            continue
        before, traced.call = traced.call, call
        if before.result is not None or call.result is None:
            continue
        traced.ended, traced.said = time, call.result.text if call.result.is_error else ""
        if not isinstance(event, ev.ToolAnswered):
            traced.ended_as = "failed" if call.result.is_error else "succeeded"
        elif before.status == "refused":  # a read that never came back is given up, too
            traced.ended_as = "failed" if before.doubts >= MAX_DOUBTS else "refused"
        else:
            traced.ended_as = "unknown" if before.status == "unknown" else "cancelled"
        if before.status == "delegated":
            traced.micros = time - (traced.started or time)


def _watch_items(trace: Trace, event: ev.Event, time: int) -> None:
    state = trace.state
    if state.items_opened > len(trace.asked):
        item = state.items[state.items_opened]
        call = None if item.call is None else trace.steps[-1].calls[item.call]
        asked = trace.asked[state.items_opened] = Asked(item.shown, call)
        if call is not None:
            call.asked += (asked,)
    match event:
        case ev.ReconcileFailed(number, error):
            trace.asked[number].failures += (error,)
        case ev.Decided(number) | ev.ApprovalExpired(number):
            asked = trace.asked[number]
            asked.closed, asked.closer = time, event
            if asked.call and isinstance(event, ev.Decided) and event.choice in ("result", "error"):
                # The transcript of a run that has ended keeps its doubt, but the call is settled.
                call, failed = asked.call, event.choice == "error"
                call.result, call.ended = event, time
                call.ended_as = "failed" if failed else "succeeded"
                call.said = text_of(event.content) if failed else ""
        case ev.RunEnding():
            for number, asked in trace.asked.items():
                if asked.closer is None and number not in state.items:
                    asked.closed, asked.closer = time, event
