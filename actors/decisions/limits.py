"""Stop conditions and retries. Each is asked before the call that it would prevent."""

import re
from zlib import crc32

from refold.events.definitions import Stop
from refold.events.run import Outcome, Reason, ReasonCode, RunEnding, StepRetried
from refold.projections.fold.steps import LONGEST_CYCLE
from refold.projections.state import RunState, Step

MAX_RETRY_AFTER = 600
"""A provider that asks for a longer wait than this, in seconds, is taken to be down."""
_NO_STOP = Stop()


def ending(code: ReasonCode, detail: str = "", status: Outcome = "aborted") -> RunEnding:
    return RunEnding(status, Reason(code, detail))


def spent(state: RunState) -> RunEnding | None:
    """Whether the run may not make another model call."""
    budget, stop = state.budget, state.origin.definition.stop or _NO_STOP
    if budget.tokens is not None and state.usage.total_tokens >= budget.tokens:
        return ending("token_budget", f"{state.usage.total_tokens} of {budget.tokens} tokens used")
    if budget.cost is not None and state.cost >= budget.cost:
        return ending("cost_budget", f"{state.cost:.6g} of {budget.cost:.6g} spent")
    if stop.errors is not None and state.errors >= stop.errors:
        return ending("consecutive_errors", f"{state.errors} in a row")
    return None


def lent_out(state: RunState) -> bool:
    """Whether all that is left of the budget is set aside for background tasks."""
    return bool(state.live_children) and any(
        left is not None and left <= 0 for left in state.allowance()
    )


def unpriced(state: RunState, model: str) -> RunEnding | None:
    """A cost limit cannot be kept with a model that has no price."""
    if state.budget.cost is None or model in (state.agent.definition.prices or ()):
        return None
    return ending("cost_budget", f"the agent has no price for the model {model!r}")


def before_step(state: RunState) -> RunEnding | None:
    if (stop := state.origin.definition.stop) is not None:
        for call in state.calls:
            if call.proposal.name in stop.on_tool and call.result and not call.result.is_error:
                return ending("stop_tool", call.proposal.name, "completed")
    if state.steps >= state.budget.iterations:
        return ending("max_iterations", f"{state.steps} steps")
    return spent(state)


def after_reply(state: RunState, step: Step) -> RunEnding | None:
    if (stop := state.origin.definition.stop) is None:
        return None
    if stop.on_text is not None and step.reply and re.search(stop.on_text, step.reply.text):
        return ending("stop_text", stop.on_text, "completed")
    if stop.repeats is not None and state.calls:
        for length in range(1, LONGEST_CYCLE + 1):
            if state.recent[-length * stop.repeats :] == state.recent[-length:] * stop.repeats:
                return ending("loop", f"the same calls came round {stop.repeats} times")
    return None


def next_attempt(state: RunState, step: Step) -> tuple[int, StepRetried | RunEnding]:
    """What follows a model attempt that brought no reply, and from what time."""
    retry, failure = state.agent.definition.retry, step.failure
    again = StepRetried(step.iteration, step.attempt + 1, step.fallback)
    if failure is None:
        return 0, again
    if end := spent(state):
        return 0, end
    asked = failure.retry_after
    if failure.passing and step.tries < retry.attempts and (asked or 0) <= MAX_RETRY_AFTER:
        backoff = min(retry.base_delay * 2 ** min(step.tries - 1, 60), retry.max_delay)
        # Up to a tenth more, so that runs which failed together do not return together.
        jitter = 1 + crc32(state.id.bytes, step.attempt) / 2**32 / 10
        return step.failed_at + int((backoff if asked is None else asked) * jitter * 1e6), again
    if step.fallback + 1 < len(step.frame.models):
        fallback = StepRetried(step.iteration, step.attempt + 1, step.fallback + 1)
        return 0, unpriced(state, step.frame.models[fallback.fallback]) or fallback
    return 0, ending("model_error", failure.message, "failed")
