"""What a run does next. The first rule that applies wins, so their order is their priority."""

from enum import Enum
from typing import Any

from refold.actors.decisions import limits
from refold.actors.decisions.compaction import compaction_due
from refold.actors.decisions.gate import gate
from refold.events import run as ev
from refold.projections.fold import MAX_CRASHES, wants_hooks
from refold.projections.keys import value_of
from refold.projections.request import next_frame, start_of_step
from refold.projections.state import Call, RunState, Step
from refold.projections.steering import ActiveAgentKey


class Errand(Enum):
    """Work that needs user code or another stream. Its outcome comes back as inputs."""

    HOOKS = "hooks"
    REVIEW = "review"
    CHECK_OUTPUT = "check output"
    HAND_OFF = "hand off"
    DELEGATE = "delegate"
    OPEN_CASE = "open case"
    COMPACT = "compact"
    RECONCILE = "reconcile"


Next = ev.Decision | Errand | None


def plan(state: RunState, now: int) -> Next:
    if state.ending is None:
        if state.stop is not None:
            return state.stop
        if state.budget.deadline is not None and now >= state.budget.deadline:
            return limits.ending("timeout", "the deadline passed")
    if state.items and (timely := _timely(state, now)):
        return timely
    if state.ending is not None:
        return None if state.finished else _wind_down(state, state.ending)
    if state.blocked or state.missing or state.crashes >= MAX_CRASHES:
        return _block(state)
    if not state.has_turn:
        return _wait(state, "thread")
    if state.hooks_due:
        return Errand.HOOKS
    step = state.step
    if step is None or step.stage == "over":
        return _next_step(state)
    if step.stage == "asking":
        if step.intent is not None:
            return None
        time, attempt = limits.next_attempt(state, step)
        return attempt if now >= time else None
    if step.stage == "replied" and (end := limits.after_reply(state, step)):
        return end
    return _next_call(state, step, now) if state.calls else _conclude(state, step)


def next_alarm(state: RunState) -> int | None:
    """When `plan` may answer differently with no new input."""
    alarm, step = state.alarm, state.step
    if step is not None and step.stage == "asking" and step.intent is None and not state.ending:
        retry, _ = limits.next_attempt(state, step)
        return retry if alarm is None else min(retry, alarm)
    return alarm


def _wait(state: RunState, on: Any) -> ev.RunWaiting | None:
    return None if state.status == "waiting" or state.in_flight else ev.RunWaiting(on)


def _timely(state: RunState, now: int) -> Next:
    for number, item in state.items.items():
        if item.due is not None and item.due <= now:
            return ev.ApprovalExpired(number) if item.shown.kind == "approval" else Errand.RECONCILE
    return None


def _block(state: RunState) -> Next:
    if state.blocked:
        return _wait(state, "decision")
    reason = f"{state.crashes} processes in a row died while they drove it"
    if state.missing is not None:
        reason = f"the code has no {state.missing.kind} {state.missing.name!r}"
    return ev.RunBlocked(state.items_opened + 1, reason)


def wanted_agent(state: RunState) -> str | None:
    """The agent that should have the run, if it is not the one that has it."""
    if (trail := state.trails.get(ActiveAgentKey.KEY)) is None:
        return None
    handoff = value_of(ActiveAgentKey, trail)
    if handoff.requested_agent is not None:
        return handoff.requested_agent
    inherited = handoff.active_agent if handoff.origin == state.start.agent else None
    name = inherited or state.start.agent
    return None if name == state.agent.definition.name else name


def _next_step(state: RunState) -> Next:
    if state.compacting is not None:
        return Errand.COMPACT
    if state.inbox:
        return ev.InboxRead()
    if end := limits.before_step(state):
        return end
    if state.children and limits.lent_out(state):
        return _wait(state, "awaiting_tasks")
    if not state.prepared:
        if wanted_agent(state) is not None:
            return Errand.HAND_OFF
        if compaction := compaction_due(state):
            return limits.unpriced(state, state.agent.frame.models[0]) or compaction
        if wants_hooks(state, "before_model"):
            return Errand.HOOKS
    if state.budget.cost is not None and (
        end := limits.unpriced(state, next_frame(state).models[0])
    ):
        return end
    return start_of_step(state)


def _conclude(state: RunState, step: Step) -> Next:
    """The model has answered without calling anything."""
    if step.finish == "max_tokens":
        return limits.ending("max_tokens", "the reply was cut off")
    if step.finish == "refusal":
        return limits.ending("refusal", "the model declined to answer")
    if state.inbox:
        return ev.InboxRead()
    if state.children and state.live_children:
        return _wait(state, "awaiting_tasks")
    if state.agent.definition.output_schema is not None and step.stage != "checked":
        return Errand.CHECK_OUTPUT
    return limits.ending("end_turn", status="completed")


def _next_call(state: RunState, step: Step, now: int) -> Next:
    if step.stage == "replied":
        return Errand.REVIEW
    if step.stage == "reviewed":
        return gate(state)
    open_calls = state.calls[state.answered :]
    for call in open_calls:
        if call.status == "unapproved" or (state.caution and _uncleared(call)):
            seconds = call.tool.approval_seconds if call.tool else None
            expires = None if seconds is None else now + int(seconds * 1e6)
            return ev.ApprovalRequested(state.items_opened + 1, call.index, expires)
    first = open_calls[0]
    match first.status:
        case "ready":
            return _start(state, step, first)
        case "running":
            overlapping = _overlapping(open_calls)
            return _start(state, step, overlapping) if overlapping else None
        case "refused":
            return ev.ToolAnswered(step.iteration, first.index, first.note)
        case "doubted":
            return ev.OutcomeUnknown(state.items_opened + 1, first.index)
    return _wait(state, "sub_agent" if first.status == "delegated" else "decision")


def _uncleared(call: Call) -> bool:
    return call.status == "ready" and call.acts and not call.cleared


def _overlapping(calls: tuple[Call, ...]) -> Call | None:
    """The next read that may start while those before it run. Any other call runs alone."""
    for call in calls:
        if call.status == "refused":
            continue
        if call.tool is None or call.tool.effect != "read" or call.status == "suspended":
            return None
        if call.status == "ready":
            return call
    return None


def _start(state: RunState, step: Step, call: Call) -> Next:
    if call.tool is not None and call.tool.agent is not None:
        return limits.spent(state) or (
            _wait(state, "awaiting_tasks") if limits.lent_out(state) else Errand.DELEGATE
        )
    if call.tool is not None and call.tool.case is not None and not call.opened:
        queued = state.case_turn is not None and not state.case_granted
        return _wait(state, "case") if queued else Errand.OPEN_CASE
    return ev.ToolStarted(step.iteration, call.index, call.attempt + 1)


def _wind_down(state: RunState, ending: ev.RunEnding) -> Next:
    """Answer every open call, once what is in flight has been interrupted, and then finish."""
    if state.step is not None and state.step.intent is not None:
        return None
    if state.answered < len(state.calls):
        call = state.calls[state.answered]
        if call.status == "running":
            return None
        if call.status == "delegated":
            return _wait(state, "sub_agent")
        text = f"Tool not run: the run was aborted ({ending.reason})"
        if call.status == "unknown":
            text = f"Outcome unknown: the run was aborted ({ending.reason}); this may have happened"
        elif call.may_have_acted:
            return ev.OutcomeUnknown(state.items_opened + 1, call.index)
        return ev.ToolAnswered(state.steps - 1, call.index, text)
    if state.children and state.live_children:
        return _wait(state, "awaiting_tasks")
    if state.has_turn:
        if state.inbox:
            return ev.InboxRead()
        if not state.prepared and state.crashes < MAX_CRASHES and wants_hooks(state, "run_end"):
            return Errand.HOOKS
    return ev.RunFinished(ending.status)
