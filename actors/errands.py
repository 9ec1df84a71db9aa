"""Errands: the parts of a decision that need user code or another stream.

Each returns inputs for the run and changes nothing itself, so it can be dropped at any point.
"""

import asyncio
from collections.abc import Awaitable, Callable, Sequence
from contextlib import aclosing
from typing import Any

from msgspec.structs import replace

from refold.actors import companions
from refold.actors.base import is_interruption
from refold.actors.decisions import Errand
from refold.actors.decisions.compaction import split
from refold.actors.decisions.planning import wanted_agent
from refold.actors.hooks import PhaseRun, due_phase, proposed
from refold.actors.journal import Journal
from refold.actors.logs import log_failure
from refold.actors.scope import RunScope
from refold.agents.context import changes_of
from refold.agents.tool import NOT_DONE, Tool, content_of
from refold.events import run as ev
from refold.events.codec import storable
from refold.events.errors import InvalidInput, RefoldError
from refold.events.ids import RunId, derive
from refold.events.messages import Message, Text
from refold.events.requests import Completion, Request, Settings
from refold.events.values import describe
from refold.projections.fold import wants_hooks
from refold.projections.state import Call, RunState, Step
from refold.projections.turns import case_queue_stream, read_queue
from refold.store.interface import Append, Claim

Findings = Sequence[ev.Input | Append]

MAX_NESTING = 8
RECONCILE_SECONDS = 30
SUMMARY_PROMPT = (
    "Summarize this conversation for the assistant that will carry it on. Keep the user's goals,"
    " names, numbers, decisions, the actions already taken and what is still open."
)


async def _hooks(scope: RunScope, state: RunState) -> Findings:
    phase, index = due_phase(state), state.hooks_due[0][1] if state.hooks_due else None
    if (agent := scope.agent(state)) is None:
        return [ev.HooksRan(phase)]
    arguments: tuple[object, ...] = ()
    if index is not None:
        arguments = proposed(state.calls[index]), state.calls[index].result
    elif phase == "after_model" and state.step is not None:
        arguments = (state.step.reply,)
    elif state.ending is not None:
        arguments = state.ending.status, state.ending.reason
    run = PhaseRun(phase, state, agent, scope.context(state))
    await run.observe(*arguments)
    return [await run.finish()]


async def _review(scope: RunScope, state: RunState) -> Findings:
    """Find out all that the gate needs: middleware's word, bad arguments, the need of approval."""
    tools = [scope.tool(state, call) for call in state.calls]
    for call, tool in zip(state.calls, tools, strict=True):
        if tool is None and call.tool is not None:
            return [ev.CodeMissing("tool", call.proposal.name)]
    findings: list[ev.Input] = []
    screened: list[ev.Review | None] = [None] * len(tools)
    if wants_hooks(state, "before_tool") and (agent := scope.agent(state)):
        run = PhaseRun("before_tool", state, agent, scope.context(state))
        screened = [await run.screen(call) for call in state.calls]
        findings.append(await run.finish())
        if run.stopped:
            return findings
    reviews = []
    for call, tool, review in zip(state.calls, tools, screened, strict=True):
        blank = ev.Review(call.index)
        review = review or blank
        if tool is not None and review.skip is None:
            review = await _inspect(scope, state, call, tool, review)
        if review != blank:
            reviews.append(review)
    return [*findings, ev.CallsReviewed(tuple(reviews))]


async def _inspect(
    scope: RunScope, state: RunState, call: Call, tool: Tool[..., Any], review: ev.Review
) -> ev.Review:
    text = review.arguments or call.arguments
    try:
        if state.step and state.step.finish == "max_tokens" and not text.strip():
            raise InvalidInput("the reply was cut off before the arguments")
        if (
            tool.agent is not None
            and state.start.parent
            and state.start.parent.depth >= MAX_NESTING
        ):
            raise InvalidInput(f"sub-agents nest at most {MAX_NESTING} deep")
        arguments = tool.parse(text)
    except Exception as error:  # a type's own validators may raise anything
        return replace(review, problem=describe(error))
    approval = tool.approval is True or (call.tool is not None and call.tool.approval == "always")
    approval = approval or (state.caution is not None and call.acts)
    if not approval and tool.approval:
        try:
            approval = await tool.needs_approval(arguments)
        except BaseException as error:
            if is_interruption(error):
                raise
            log_failure("an approval rule raised", error, state.id, state.steps)
            approval = True  # when the rule cannot say, a person does
    if not approval:
        return review
    case = None
    if tool.case is not None:
        case = await scope.current_case(state, tool.case[0].KEY, str(arguments[tool.case[1]]))
    return replace(review, approval=True, case=case)


async def _open_case(scope: RunScope, state: RunState) -> Findings:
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


async def _check_output(scope: RunScope, state: RunState) -> Findings:
    agent, problem = scope.agent(state), None
    if agent and agent.output_type and state.step and state.step.reply:
        try:
            agent.output_type.parse(state.step.reply.text)
        except Exception as error:
            problem = describe(error)
    return [ev.OutputChecked(state.steps - 1, problem)]


async def _hand_off(scope: RunScope, state: RunState) -> Findings:
    name = wanted_agent(state) or state.start.agent
    if (agent := scope.services.catalog.find(state, name)) is None:
        return [ev.CodeMissing("agent", name)]
    await scope.services.define(agent.recorded)
    return [ev.HandedOff(name, agent.recorded.digest)]


async def _delegate(scope: RunScope, state: RunState) -> Findings:
    """Start a child run, with what is left of this run's budget."""
    call, services = state.calls[state.answered], scope.services
    tool = scope.tool(state, call)
    if tool is None or tool.agent is None:
        return [ev.CodeMissing("tool", call.proposal.name)]
    await services.define(tool.agent.recorded)
    parent = ev.Parent(
        state.id,
        state.start.agent,
        1 + (state.start.parent.depth if state.start.parent else 0),
        *state.allowance(call.tool is not None and call.tool.background),
        state.budget.deadline,
        state.forbid,
        state.caution,
    )
    start = replace(
        state.start,
        agent=tool.agent.name,
        definition=tool.agent.recorded.digest,
        input=(Message("user", (Text(call.prompt),)),),
        ticket=None,
        parent=parent,
        fork=None,
    )
    child = RunId.of(derive("child", state.id, state.steps - 1, call.index))
    scope.adopt(child, tool.agent)
    return [
        Journal.new(services, child, start, services.now()).append(Claim.GUEST),
        ev.ChildStarted(state.steps - 1, call.index, child),
    ]


async def _compact(scope: RunScope, state: RunState) -> Findings:
    carried, dropped = split(state.history, state.compacting or 0)
    summary = usage = None
    rule = state.agent.definition.compaction
    try:
        if rule is not None and rule.strategy == "summarize":
            reply = await _summarize(scope, state, dropped)
            summary, usage = Message("assistant", reply.parts).text.strip(), reply.usage
            if not summary:
                return [ev.CompactionFailed("the summary was empty", usage)]
        return [storable(ev.Compacted(carried, summary, usage, scope.saved_keys(state)))]
    except BaseException as error:
        if is_interruption(error):
            raise
        return [ev.CompactionFailed(describe(error), usage)]


def summary_request(state: RunState, dropped: Sequence[Message]) -> Request:
    lines = [
        " ".join([f"{m.role}:", m.text, *(f"{call.name}({call.arguments})" for call in m.calls)])
        for m in dropped
    ]
    transcript = Message("user", (Text("\n".join(lines)),))
    return Request(
        state.id, state.steps, SUMMARY_PROMPT, [transcript], (), Settings(max_tokens=1024)
    )


async def _summarize(scope: RunScope, state: RunState, dropped: Sequence[Message]) -> Completion:
    model = scope.model(state, Step(state.steps, state.agent.frame, None))
    async with aclosing(model.stream(summary_request(state, dropped))) as stream:
        async for item in stream:
            if isinstance(item, Completion):
                return item
    raise RefoldError("the model's stream ended without a reply")


async def _reconcile(scope: RunScope, state: RunState) -> Findings:
    number, item = next((n, i) for n, i in state.items.items() if i.shown.kind == "unknown_outcome")
    call = state.calls[item.call or 0]
    try:
        tool = scope.tool(state, call)
        if tool is None or tool.reconcile is None:
            raise RefoldError("the code no longer has this tool's reconciler")
        if (state.id, call.index) in scope.services.stragglers:
            raise RefoldError("the call is still running, so its effect may yet happen")
        context = scope.tool_context(state, call)
        await scope.load_case(context, tool, call)
        async with asyncio.timeout(RECONCILE_SECONDS):
            value = await tool.reconcile(context, **tool.parse(call.arguments))
        if value is None:
            raise RefoldError("it cannot tell yet")
        if value is not NOT_DONE:
            found = ev.Decided(
                number, "result", "reconciler", content_of(value), changes_of(context)
            )
            return [storable(found)]
    except BaseException as error:
        if is_interruption(error):
            raise
        return [ev.ReconcileFailed(number, describe(error))]
    if state.ending is not None:
        return [ev.Decided(number, "error", "reconciler", "it did not happen")]
    return [ev.Decided(number, "retry", "reconciler")]


ERRANDS: dict[Errand, Callable[[RunScope, RunState], Awaitable[Findings]]] = {
    Errand.HOOKS: _hooks,
    Errand.REVIEW: _review,
    Errand.CHECK_OUTPUT: _check_output,
    Errand.HAND_OFF: _hand_off,
    Errand.DELEGATE: _delegate,
    Errand.OPEN_CASE: _open_case,
    Errand.COMPACT: _compact,
    Errand.RECONCILE: _reconcile,
}
AFTER_COMMIT = (Errand.OPEN_CASE, Errand.COMPACT, Errand.RECONCILE)
"""These look at the world, so what leads to them must be on disk first."""
