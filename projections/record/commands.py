"""A call in the record's words: its act, the gate's verdict on it, and its outcome."""

from itertools import zip_longest
from uuid import UUID

from refold.events import run as ev
from refold.events.ids import derive
from refold.events.messages import text_of
from refold.projections.digests import digest
from refold.projections.effects import idempotency_key, revises_case
from refold.projections.record import parts
from refold.projections.state import RunState, arguments_of, moment
from refold.projections.trace import Asked, CallTrace

ACT_OUTCOMES: dict[ev.Verdict | None, parts.ActOutcome] = {
    "allowed": "ready_to_execute",
    "approval": "awaiting_confirmation",
    "invalid": "needs_value",
    "forbidden": "rejected",
    "unknown_tool": "rejected",
    "skipped": "rejected",
    None: "held",
}
_DENIALS: dict[ev.Verdict | None, str] = {
    "forbidden": "forbidden_risk_class",
    "skipped": "skipped_by_middleware",
    "invalid": "invalid_arguments",
    "unknown_tool": "unknown_tool",
}


def unit_id(step: int) -> str:
    return f"u{step + 1}"


def act_id(traced: CallTrace) -> str:
    return f"{unit_id(traced.step)}.a{traced.call.index + 1}"


def _ref(traced: CallTrace) -> parts.CommandRef:
    return parts.CommandRef(unit_id(traced.step), act_id(traced))


def act_of(traced: CallTrace) -> parts.Act:
    proposal = traced.call.proposal
    return parts.Act(act_id(traced), proposal.name, arguments_of(proposal.arguments))


def gate_result(traced: CallTrace) -> object:
    """What the gate made of a call. Nothing that happens afterwards changes it."""
    call = traced.call
    review = call.review or ev.Review(call.index)
    return {
        "id": act_id(traced),
        "operation": call.proposal.name,
        "arguments": arguments_of(review.arguments or call.proposal.arguments),
        "case": review.case,
        "verdict": call.verdict,
    }


def resolutions(traced: CallTrace) -> list[parts.TargetResolution]:
    """One for each different reading of the call's case."""
    call, found = traced.call, list[parts.Exact | parts.Stale | parts.Missing]()
    readings = list(dict.fromkeys(traced.cases))
    for case, later in zip_longest(readings, readings[1:]):
        moved = later is not None and later.case_id == case.case_id
        found.append(parts.Stale(case, later.expected_revision) if moved else parts.Exact(case))
    if call.verdict == "invalid" and call.tool is not None and call.tool.case is not None:
        arguments = arguments_of(call.arguments)
        if not isinstance(arguments, dict) or call.tool.case.argument not in arguments:
            found.append(parts.Missing())
    return [parts.TargetResolution(act_id(traced), each) for each in found]


def _approvals(traced: CallTrace) -> list[Asked]:
    return [asked for asked in traced.asked if asked.shown.kind == "approval"]


def _confirmation(traced: CallTrace) -> parts.ConfirmedInteraction | None:
    """The approval that the call stands on, unless it went stale or was asked for again."""
    approval, asked = traced.call.approval, _approvals(traced)
    if approval is None or asked[-1].decision is not approval:
        return None
    approved = digest(arguments_of(traced.call.arguments))
    return parts.ConfirmedInteraction(asked[-1].shown.id, approved, approval.by)


def policy_decision(traced: CallTrace) -> parts.PolicyDecision | None:
    """None if policy had nothing to judge: no such tool, bad arguments, or not yet gated."""
    tool, verdict = traced.call.tool, traced.call.verdict
    if tool is None or verdict in (None, "invalid"):
        return None
    asks = verdict == "approval" or bool(_approvals(traced))
    reason = _DENIALS.get(verdict, "allowed")
    if asks:
        reason = "confirmed.allowed" if _confirmation(traced) else "confirmation_required"
    policy = parts.Policy(
        tool.risk_class,
        "explicit_click" if asks or tool.approval == "always" else "none",
        "per_case" if tool.case else "per_command",
        tool.effect,
    )
    return parts.PolicyDecision(
        command_ref=_ref(traced),
        policy=policy,
        requires_interaction="confirm_command" if asks else None,
        allowed=reason.endswith("allowed"),
        reason_key=f"policy.{reason}",
    )


def case_event_ids(state: RunState, traced: CallTrace) -> tuple[UUID, ...]:
    """The revision that the call's result made, if it made one."""
    case = traced.call.case
    if case is None or traced.result is None or not revises_case(traced.result):
        return ()
    revision = case.expected_revision + 1
    return (derive("case change", state.start.account, case.workflow, case.case_id, revision),)


def _outcome(state: RunState, traced: CallTrace) -> parts.CommandOutcome:
    call, last = traced.call, traced.asked[-1] if traced.asked else None
    match traced.standing:
        case "succeeded":
            events = case_event_ids(state, traced)
            revision = call.case.expected_revision + 1 if call.case and events else None
            return parts.Committed(traced.said, revision, events)
        case "failed":
            return parts.Failed("sub_agent_error" if traced.child else "tool_error", traced.why)
        case "cancelled":
            return parts.Rejected("run_ended", traced.why)
        case "refused":
            expired = last is not None and isinstance(last.closer, ev.ApprovalExpired)
            code = _DENIALS.get(call.verdict, "expired" if expired else "declined")
            return parts.Rejected(code, traced.why)
        case "unknown" | "waiting" if last is not None and last.closer is None:
            if last.shown.kind == "unknown_outcome":
                return parts.OutcomeUnknown(last.shown.id)
            return parts.AwaitingConfirmation(last.shown.id)
        case "running" | "unknown":
            return parts.InProgress()
    return parts.NotStarted()


def command_outcome(
    state: RunState, traced: CallTrace, act: parts.Act
) -> parts.CommandOutcomeRecord:
    call = traced.call
    unchanged = call.arguments == call.proposal.arguments
    return parts.CommandOutcomeRecord(
        command_ref=_ref(traced),
        idempotency_key=idempotency_key(state.id, traced.step, call.index),
        case_ref=call.case,
        origin=_confirmation(traced) or parts.ModelProposal(digest(act)),
        outcome=_outcome(state, traced),
        arguments=act.arguments if unchanged else arguments_of(call.arguments),
        attempts=traced.attempts,
        case_updates=traced.changes.case,
        sub_run=traced.child,
    )


def interaction(asked: Asked) -> parts.Interaction:
    decision = asked.decision
    status: parts.InteractionStatus
    if decision is not None:
        status = "declined" if decision.choice == "reject" else "resolved"
    elif asked.closer is not None:
        status = "expired" if isinstance(asked.closer, ev.ApprovalExpired) else "invalidated"
    else:
        status = "active"
    return parts.Interaction(
        item=asked.shown,
        act=act_id(asked.call) if asked.call else None,
        status=status,
        closed_at=None if asked.closed is None else moment(asked.closed),
        choice=decision.choice if decision else None,
        by=decision.by if decision else None,
        content=text_of(decision.content) if decision else "",
        reconciler_failures=asked.failures,
    )
