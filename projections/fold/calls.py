"""Folding tool calls, from the gate to their results, with their cases and sub-agents."""

from msgspec.structs import replace

from refold.events import run as ev
from refold.events.messages import Message, Text
from refold.projections.fold.common import (
    Sources,
    answer,
    change_call,
    change_step,
    leave_case,
    on,
    relist,
    stir,
    write_keys,
)
from refold.projections.state import Call, CallStatus, Child, RunState

MAX_DOUBTS = 3
"""How often a call that is safe to repeat is tried, if it keeps ending without a result."""


def _refusal(state: RunState, call: Call, verdict: ev.Verdict) -> str:
    review = call.review or ev.Review(call.index)
    match verdict:
        case "unknown_tool":
            offered = ", ".join(tool.name for tool in state.step.frame.tools) if state.step else ""
            return f"Unknown tool {call.proposal.name!r}. Active tools: {offered or 'none'}"
        case "invalid":
            return f"Invalid args: {review.problem}"
        case "skipped":
            return f"Tool skipped: {review.skip}"
        case "forbidden" if call.tool is not None:
            return f"Tool not run: policy forbids {call.tool.risk_class} actions"
    return ""


@on(ev.CallsReviewed)
def _reviewed(state: RunState, event: ev.CallsReviewed, sources: Sources) -> None:
    for review in event.reviews:
        arguments = review.arguments or state.calls[review.call].arguments
        change_call(state, review.call, review=review, arguments=arguments, case=review.case)
    change_step(state, stage="reviewed")


_AFTER_GATE: dict[ev.Verdict, CallStatus] = {"allowed": "ready", "approval": "unapproved"}


@on(ev.CallsGated)
def _gated(state: RunState, event: ev.CallsGated, sources: Sources) -> None:
    state.calls = tuple(
        [
            replace(call, verdict=verdict, status=_AFTER_GATE[verdict])
            if verdict in _AFTER_GATE
            else replace(
                call, verdict=verdict, status="refused", note=_refusal(state, call, verdict)
            )
            for call, verdict in zip(state.calls, event.verdicts, strict=True)
        ]
    )
    change_step(state, stage="gated")


def _note_tool(state: RunState, index: int) -> None:
    name = state.calls[index].proposal.name
    if name not in state.tools_used:
        state.tools_used += (name,)
        relist(state)


@on(ev.ToolStarted)
def _started(state: RunState, event: ev.ToolStarted, sources: Sources) -> None:
    change_call(
        state,
        event.call,
        status="running",
        attempt=event.attempt,
        overlaps_from=state.answered,
        opened=False,
    )
    _note_tool(state, event.call)


@on(ev.ToolFinished)
def _finished(state: RunState, event: ev.ToolFinished, sources: Sources) -> None:
    if event.changes is not None:
        write_keys(state, event.changes.updates, event.call)
    state.crashes = 0
    answer(state, event.content, event.is_error)


@on(ev.ToolAnswered)
def _answered(state: RunState, event: ev.ToolAnswered, sources: Sources) -> None:
    answer(state, event.content, is_error=True)


@on(ev.ToolDoubted)
def _doubted(state: RunState, event: ev.ToolDoubted, sources: Sources) -> None:
    call = state.calls[event.call]
    effect = call.tool.effect if call.tool and event.repeatable else "once"
    status: CallStatus = "doubted"
    if effect != "once" and call.doubts + 1 < MAX_DOUBTS:
        status = "ready"
    elif effect == "read":
        status = "refused"
    change_call(state, event.call, status=status, note=event.reason, doubts=call.doubts + 1)


@on(ev.KeyConflict)
def _conflict(state: RunState, event: ev.KeyConflict, sources: Sources) -> None:
    change_call(state, event.call, status="ready")


@on(ev.CaseQueued)
def _case_queued(state: RunState, event: ev.CaseQueued, sources: Sources) -> None:
    state.case_turn = event


@on(ev.CaseGranted)
def _case_granted(state: RunState, event: ev.CaseGranted, sources: Sources) -> None:
    state.case_granted = True
    stir(state)


@on(ev.CaseOpened)
def _case_opened(state: RunState, event: ev.CaseOpened, sources: Sources) -> None:
    call = state.calls[event.call]
    if call.approval is not None and call.case != event.case:
        edited = call.case is not None and call.case.case_id != event.case.case_id
        note = (
            "the edited arguments name another case"
            if edited
            else "the case has changed since it was approved"
        )
        change_call(state, call.index, status="unapproved", approval=None, note=note)
        leave_case(state)
    change_call(
        state, call.index, case=event.case, opened=state.calls[call.index].status == "ready"
    )


@on(ev.ChildStarted)
def _child_started(state: RunState, event: ev.ChildStarted, sources: Sources) -> None:
    call = state.calls[event.call]
    if call.tool is None or call.tool.agent is None:
        return
    background = call.tool.background
    child = Child(call.tool.agent, call.prompt, background, *state.allowance(background))
    state.children = {**state.children, event.run_id: child}
    _note_tool(state, call.index)
    if child.background:
        answer(state, f"Started background task {event.run_id}. Its result will follow.", False)
    else:
        change_call(state, call.index, status="delegated")


@on(ev.ChildFinished)
def _child_finished(state: RunState, event: ev.ChildFinished, sources: Sources) -> None:
    child = replace(state.children[event.run_id], status=event.status)
    state.children = {**state.children, event.run_id: child}
    state.usage += event.usage
    state.cost += event.cost
    if child.background:
        report = f"[Background task {event.run_id} {event.status}]\n{event.text}"
        state.inbox += (Message("user", (Text(report),)),)
    else:
        answer(state, event.text, event.status != "completed")
    stir(state)
