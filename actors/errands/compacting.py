"""Making the checkpoint that a compaction leaves, with its summary."""

from collections.abc import Sequence
from contextlib import aclosing

from refold.actors.base import is_interruption
from refold.actors.errands.findings import Findings
from refold.actors.scope import RunScope
from refold.events import run as ev
from refold.events.codec import storable
from refold.events.errors import RefoldError
from refold.events.messages import Message
from refold.events.requests import Completion
from refold.events.values import describe
from refold.projections.compaction import split, summary_request
from refold.projections.state import RunState, Step


async def compact(scope: RunScope, state: RunState) -> Findings:
    carried, dropped = split(state.history, state.compacting or 0)
    summary = usage = None
    rule = state.agent.definition.compaction
    try:
        if rule is not None and rule.strategy == "summarize":
            reply = await _summarize(scope, state, dropped)
            summary, usage = Message("assistant", reply.parts).text.strip(), reply.usage
            if not summary or reply.finish == "refusal":
                return [ev.CompactionFailed("the model gave no summary", usage)]
        return [storable(ev.Compacted(carried, summary, usage, scope.saved_keys(state)))]
    except BaseException as error:
        if is_interruption(error):
            raise
        return [ev.CompactionFailed(describe(error), usage)]


async def _summarize(scope: RunScope, state: RunState, dropped: Sequence[Message]) -> Completion:
    model = scope.model(state, Step(state.steps, state.agent.frame, None))
    async with aclosing(model.stream(summary_request(state, dropped))) as stream:
        async for item in stream:
            if isinstance(item, Completion):
                return item
    raise RefoldError("the model's stream ended without a reply")
