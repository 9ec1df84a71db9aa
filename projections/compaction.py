"""What a compaction carries over its cut, and what it asks a model to summarize.

A *group* is a message with the results of its calls. Groups stay or go whole, and a kept reply
keeps the user's message that it answers, so history always starts with one.
"""

from collections.abc import Iterator, Sequence

from refold.events.messages import Message, Text
from refold.events.requests import Request, Settings
from refold.projections.history import History
from refold.projections.state import RunState

SUMMARY_HEADING = "[Summary of prior conversation]\n"
SUMMARY_PROMPT = (
    "Summarize this conversation for the assistant that will carry it on. Keep the user's goals,"
    " names, numbers, decisions, the actions already taken and what is still open."
)
"""Part of the log format: requests are derived, and replay checks their digests."""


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


def summary_request(state: RunState, dropped: Sequence[Message]) -> Request:
    lines = [
        " ".join([f"{m.role}:", m.text, *(f"{call.name}({call.arguments})" for call in m.calls)])
        for m in dropped
    ]
    transcript = Message("user", (Text("\n".join(lines)),))
    return Request(
        state.id, state.steps, SUMMARY_PROMPT, [transcript], (), Settings(max_tokens=4096)
    )
