"""Where history is cut, and what is carried over the cut.

A *group* is a message with the results of its calls. Groups stay or go whole, and a kept reply
keeps the user's message that it answers, so history always starts with one.
"""

from collections.abc import Iterator, Sequence

from refold.events.messages import Message
from refold.events.run import CompactionStarted
from refold.projections.fold.steps import SUMMARY_HEADING
from refold.projections.history import History, estimate_tokens
from refold.projections.state import RunState

MIN_SAVINGS = 0.3
"""A compaction costs the provider's cache and perhaps a summary, so it must drop this share."""


def _groups(messages: Sequence[Message]) -> Iterator[list[Message]]:
    group: list[Message] = []
    for message in messages:
        if group and message.role != "tool":
            yield group
            group = []
        group.append(message)
    if group:
        yield group


def split(history: History, keep: int) -> tuple[tuple[Message, ...], list[Message]]:
    """The messages before the last `keep`: those that are carried over, and those that go."""
    groups = list(_groups([*history.head, *history.tail[:-keep]]))
    kept = set()
    question = None
    for number, group in enumerate([*groups, [history.tail[-keep]]]):
        first = group[0]
        if first.role == "user" and not first.text.startswith(SUMMARY_HEADING):
            question = number
        if number == len(groups) or any(message.pinned for message in group):
            kept |= {number, question}
    carried = tuple(m for number, group in enumerate(groups) if number in kept for m in group)
    return carried, [m for number, group in enumerate(groups) if number not in kept for m in group]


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
    return CompactionStarted(keep)
