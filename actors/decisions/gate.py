"""The gate: one verdict for every proposed call, before any call of the step runs."""

from refold.events.run import CallsGated, Verdict
from refold.projections.state import Call, RunState


def gate(state: RunState) -> CallsGated:
    return CallsGated(tuple([_verdict(state, call) for call in state.calls]))


def _verdict(state: RunState, call: Call) -> Verdict:
    if call.tool is None:
        return "unknown_tool"
    if state.forbid and call.tool.risk_class in state.forbid:
        return "forbidden"
    if (review := call.review) is not None:
        if review.skip is not None:
            return "skipped"
        if review.problem is not None:
            return "invalid"
        if review.approval:
            return "approval"
    return "approval" if call.tool.approval == "always" else "allowed"
