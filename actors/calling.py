"""Calling users' code, which may raise anything, and making results of what it returns."""

from collections.abc import Sequence
from typing import Any

from refold.actors.base import is_interruption
from refold.actors.logs import log_failure
from refold.agents.context import RunContext
from refold.agents.middleware import Hook, ProposedCall
from refold.agents.tool import content_of
from refold.events.errors import RefoldError
from refold.events.messages import Content, ToolResult
from refold.events.values import describe
from refold.projections.state import Call, arguments_of


class HookError(RefoldError):
    """A hook raised, or returned what it may not."""


def proposed(call: Call, arguments: str | None = None) -> ProposedCall:
    proposal = call.proposal
    return ProposedCall(proposal.id, proposal.name, arguments_of(arguments or call.arguments))


async def call_hook(hook: Hook, context: RunContext[Any], *arguments: object) -> Any:
    try:
        verdict = await hook(context, *arguments)
    except BaseException as error:
        if is_interruption(error):
            raise
        log_failure("a hook raised", error, context.run_id, context.iteration + 1)
        raise HookError(f"{hook.name} raised: {describe(error)}") from None
    if verdict is not None and not hook.may_return(verdict):
        raise HookError(f"{hook.name} may not return a {type(verdict).__name__}")
    return verdict


def as_result(value: object, is_error: bool) -> tuple[Content, bool]:
    if isinstance(value, ToolResult):
        return value.content, value.is_error
    return content_of(value), is_error


async def rewritten(
    rewriters: Sequence[Hook],
    context: RunContext[Any],
    call: Call,
    content: Content,
    is_error: bool,
) -> tuple[Content, bool]:
    """A result as middleware leaves it."""
    for hook in rewriters:
        result = ToolResult(call.proposal.id, call.proposal.name, content, is_error)
        if (value := await call_hook(hook, context, proposed(call), result)) is not None:
            content, is_error = as_result(value, is_error)
    return content, is_error
