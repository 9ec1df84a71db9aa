"""Asking the agent's code what it makes of a phase, a reply's calls, or a final answer."""

import asyncio
from contextlib import suppress
from typing import Any

from msgspec.structs import replace

from refold.actors.base import is_interruption
from refold.actors.calling import proposed
from refold.actors.errands.findings import Findings
from refold.actors.hooks import PhaseRun, due_phase
from refold.actors.logs import log_failure
from refold.actors.scope import RunScope
from refold.agents.tool import Tool
from refold.events import run as ev
from refold.events.errors import InvalidInput
from refold.events.values import describe
from refold.projections.fold import wants_hooks
from refold.projections.state import Call, RunState

MAX_NESTING = 8
LAST_HOOKS_SECONDS = 30


async def run_hooks(scope: RunScope, state: RunState) -> Findings:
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
    if state.ending is None:
        await run.observe(*arguments)
        return [await run.finish()]
    with suppress(TimeoutError):  # no cancel or deadline is left to end these
        async with asyncio.timeout(LAST_HOOKS_SECONDS):
            await run.observe(*arguments)
            return [await run.finish()]
    return [ev.HooksRan(phase, error=f"on_run_end took more than {LAST_HOOKS_SECONDS} s")]


async def review_calls(scope: RunScope, state: RunState) -> Findings:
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


async def check_output(scope: RunScope, state: RunState) -> Findings:
    agent, problem = scope.agent(state), None
    if agent and agent.output_type and state.step and state.step.reply:
        try:
            agent.output_type.parse(state.step.reply.text)
        except Exception as error:
            problem = describe(error)
    return [ev.OutputChecked(state.steps - 1, problem)]
