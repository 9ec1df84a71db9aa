"""When history is cut, and where."""

from hashlib import sha256

import msgspec

from refold.events.run import CompactionStarted
from refold.projections.compaction import split, summary_request
from refold.projections.history import estimate_tokens
from refold.projections.state import RunState

MIN_SAVINGS = 0.3
"""A compaction costs the provider's cache and perhaps a summary, so it must drop this share."""


def compaction_due(state: RunState) -> CompactionStarted | None:
    rule, history = state.agent.definition.compaction, state.history
    if rule is None or state.compacted_at == state.steps or history.tokens() < rule.tokens:
        return None
    keep = rule.keep
    while keep < len(history.tail) and history.tail[-keep].role == "tool":
        keep += 1
    if keep >= len(history.tail):
        return None
    _, dropped = split(history, keep)
    if sum(map(estimate_tokens, dropped)) < MIN_SAVINGS * history.tokens():
        return None
    if rule.strategy == "truncate":
        return CompactionStarted(keep)
    request = msgspec.json.encode(summary_request(state, dropped))
    return CompactionStarted(keep, sha256(request).hexdigest())
