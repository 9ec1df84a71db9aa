"""Conversations in chat format as the turns of a thread, and back.

A run gives each call a distinct id and exactly one result, in call order. Where a conversation
did otherwise, that is noted in `Opaque` parts, so that it comes back as it was.
"""

from collections import deque
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

from msgspec import Struct, field
from msgspec.structs import replace

from refold.events.errors import InvalidInput
from refold.events.messages import Message, Opaque, Part, Text, ToolCall, ToolResult
from refold.providers.chat_format import SPELLING, Json, from_chat, to_chat

RESULT_ORDER = "chat-results"
"""The `provider` of the part that lists which of a reply's calls were answered, in what order."""
UNANSWERED = "The transcript holds no result for this call."


class Exchange(Struct, frozen=True):
    """A reply, with a result for each of its calls, by the call's id."""

    reply: Message
    results: dict[str, ToolResult]


class Turn(Struct, frozen=True):
    """What one run is given, and what it does. It may stop short of a final answer."""

    input: list[Message] = field(default_factory=list)
    exchanges: list[Exchange] = field(default_factory=list)


def prompt_of(chats: Sequence[Json]) -> str:
    """The opening system message, if an agent's prompt can say all that it does."""
    content = chats[0].get("content")
    plain = isinstance(content, str) and chats[0] == {"role": "system", "content": content}
    return str(content) if plain else ""


def turns_of(chats: Sequence[Json], start: int) -> list[Turn]:
    """The messages from `start` on as turns, or `InvalidInput` naming the one that is wrong."""
    left: deque[tuple[int, Message]] = deque()
    for place in range(start, len(chats)):
        with _at(place):
            left.append((place, from_chat(chats[place])))
    turns: list[Turn] = []
    while left:
        turn = Turn()
        turns.append(turn)
        while left and left[0][1].role in ("system", "user"):
            turn.input.append(left.popleft()[1])
        while left and left[0][1].role == "assistant":
            turn.exchanges.append(_exchange(chats, left))
            if not turn.exchanges[-1].results:
                break
        if left and left[0][1].role == "tool":
            with _at(left[0][0]):
                raise InvalidInput("a tool's result must directly follow the reply that called it")
    return turns


@contextmanager
def _at(place: int) -> Iterator[None]:
    try:
        yield
    except InvalidInput as error:
        raise InvalidInput(f"message {place + 1}: {error}") from None


def _exchange(chats: Sequence[Json], left: deque[tuple[int, Message]]) -> Exchange:
    """Take a reply and its results. Calls that share an id are answered in their order."""
    place, reply = left.popleft()
    calls = reply.calls
    waiting: dict[str, deque[int]] = {}
    for index, call in enumerate(calls):
        waiting.setdefault(call.id, deque()).append(index)
    if len(waiting) < len(calls) or "" in waiting:
        calls = [replace(call, id=f"call_{place}_{n}") for n, call in enumerate(calls)]
        renamed = iter(calls)
        parts = [next(renamed) if type(part) is ToolCall else part for part in reply.parts]
        reply = Message("assistant", _insisting(parts, chats[place], ["tool_calls"]))

    results = {call.id: ToolResult(call.id, call.name, UNANSWERED, True) for call in calls}
    order = []
    while calls and left and type(given := _first(left[0][1])) is ToolResult:
        place, _ = left.popleft()
        if not waiting.get(given.call_id):
            with _at(place):
                raise InvalidInput(f"no call with the id {given.call_id!r} awaits this result")
        order.append(waiting[given.call_id].popleft())
        call, content = calls[order[-1]], given.content
        if call.id != given.call_id or call.name != chats[place].get("name", call.name):
            said = (Text(content),) if isinstance(content, str) else content
            content = _insisting(said, chats[place], ["tool_call_id", "name"])
        results[call.id] = ToolResult(call.id, call.name, content)
    if order != list(range(len(calls))):
        reply = Message("assistant", (*reply.parts, Opaque(RESULT_ORDER, order)))
    return Exchange(reply, results)


def _first(message: Message) -> Part | None:
    return message.parts[0] if message.parts else None


def _insisting(parts: Sequence[Part], chat: Json, keys: list[str]) -> tuple[Any, ...]:
    """The parts, marked to render with these keys as the chat message has them."""
    patch = _note(parts, SPELLING) or {}
    kept = [part for part in parts if type(part) is not Opaque]
    fixed = {key: chat[key] for key in keys if key in chat}
    return (*kept, Opaque(SPELLING, patch | {"set": patch.get("set", {}) | fixed}))


def _note(parts: Iterable[Part], provider: str) -> Any:
    return next((p.data for p in parts if type(p) is Opaque and p.provider == provider), None)


def chats_of(messages: Sequence[Message]) -> Iterator[Json]:
    """A run's transcript in chat format."""
    place = 0
    while place < len(messages):
        message = messages[place]
        place += 1
        yield to_chat(message)
        if (order := _note(message.parts, RESULT_ORDER)) is not None:
            count = len(message.calls)
            if place + count <= len(messages):
                yield from (to_chat(messages[place + index]) for index in order)
            place += count
