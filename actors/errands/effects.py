"""Taking a case before an effect, and finding out afterwards whether it happened."""

import asyncio

from refold.actors import companions
from refold.actors.base import is_interruption
from refold.actors.calling import as_result, rewritten
from refold.actors.errands.findings import Findings
from refold.actors.scope import RunScope
from refold.agents.context import changes_of, give_case
from refold.agents.tool import NOT_DONE
from refold.events import run as ev
from refold.events.codec import storable
from refold.events.errors import RefoldError
from refold.events.values import describe
from refold.projections.state import RunState
from refold.projections.turns import case_queue_stream, read_queue
from refold.store.interface import Append

RECONCILE_SECONDS = 30


async def open_case(scope: RunScope, state: RunState) -> Findings:
    """Read a call's case; first take the case's turn, if the call may have an effect."""
    call = next(c for c in state.calls[state.answered :] if c.status == "ready")
    tool = scope.tool(state, call)
    if tool is None or tool.case is None:
        return [ev.CodeMissing("tool", call.proposal.name)]
    workflow = tool.case[0].KEY
    try:
        case_id = str(tool.parse(call.arguments)[tool.case[1]])
    except Exception:  # badly edited arguments, which the call will answer with an error
        case_id = call.case.case_id if call.case else ""
    findings: list[ev.Input | Append] = []
    if state.case_turn is None and call.tool is not None and call.tool.effect != "read":
        services = scope.services
        stream = case_queue_stream(state.start.account, workflow, case_id)
        queue = await services.io.run(read_queue, services.store, stream)
        findings += (
            companions.join_queue(queue, state, services.now()),
            ev.CaseQueued(workflow, case_id, queue.seq + 1),
        )
        if queue.holder is not None:
            return findings
        findings.append(ev.CaseGranted())
    return [
        *findings,
        ev.CaseOpened(call.index, await scope.current_case(state, workflow, case_id)),
    ]


async def reconcile(scope: RunScope, state: RunState) -> Findings:
    number, item = next((n, i) for n, i in state.items.items() if i.shown.kind == "unknown_outcome")
    call = state.calls[item.call or 0]
    try:
        tool = scope.tool(state, call)
        if tool is None or tool.reconcile is None:
            raise RefoldError("the code no longer has this tool's reconciler")
        attempt = state.id, state.steps - 1, call.index, call.attempt
        if await scope.services.stragglers.runs_anywhere(attempt):
            raise RefoldError("the call is still running, so its effect may yet happen")
        context = scope.tool_context(state, call)
        give_case(context, await scope.open_case(state, call))
        async with asyncio.timeout(RECONCILE_SECONDS):
            value = await tool.reconcile(context, **tool.parse(call.arguments))
        if value is None:
            raise RefoldError("it cannot tell yet")
        if value is not NOT_DONE:
            agent = scope.agent(state)
            rewriters = agent.chain.hooks["rewrite_result"] if agent else ()
            content, failed = await rewritten(rewriters, context, call, *as_result(value, False))
            choice: ev.Choice = "error" if failed else "result"
            found = ev.Decided(number, choice, "reconciler", content, changes_of(context))
            return [storable(found)]
    except BaseException as error:
        if is_interruption(error):
            raise
        return [ev.ReconcileFailed(number, describe(error))]
    if state.ending is not None:
        return [ev.Decided(number, "error", "reconciler", "it did not happen")]
    return [ev.Decided(number, "retry", "reconciler")]
