"""What callers give, checked and put into the form of events."""

from collections.abc import Sequence
from itertools import groupby
from typing import Any, cast
from uuid import UUID

from refold.events.errors import InvalidInput, NotFound
from refold.events.ids import RunId
from refold.events.messages import File, Image, Message, Text, ToolCall, ToolResult
from refold.events.outbox import delivery_id

UserInput = str | Text | Image | File | Message | Sequence[str | Text | Image | File | Message]
MAX_NAME = 1_000


def messages_of(given: UserInput) -> tuple[Message, ...]:
    """Text and media that stand together make one message of the user's."""
    messages: list[Message] = []
    pieces = given if isinstance(given, list | tuple) else (given,)
    for whole, group in groupby(pieces, lambda piece: isinstance(piece, Message)):
        together = tuple(group)
        messages += (
            map(_seed, together) if whole else [Message("user", tuple(map(_part, together)))]
        )
    return tuple(messages)


def _part(piece: object) -> Text | Image | File:
    if not isinstance(piece, str | Text | Image | File):
        raise InvalidInput(f"an input is text, media or messages, not {type(piece).__name__}")
    return Text(piece) if isinstance(piece, str) else piece


def _seed(message: Any) -> Message:
    if message.role == "tool" or any(isinstance(p, ToolCall | ToolResult) for p in message.parts):
        raise InvalidInput("an input cannot hold tool calls or results: runs make those")
    return cast(Message, message)


def check_name(what: str, name: object) -> None:
    """Names are compared exactly, so one that cannot be stored as it is must not be mended."""
    if not isinstance(name, str) or not 0 < len(name) <= MAX_NAME:
        raise InvalidInput(f"{what} must be a string of 1 to {MAX_NAME:,} characters")
    try:
        name.encode()
    except UnicodeEncodeError:
        raise InvalidInput(f"{what} holds a lone surrogate") from None


def item_address(item_id: str) -> tuple[UUID, int]:
    """The stream that holds a pending item, and the item's number there.

    An id is `RUN:ITEM`, or for a delivery `RUN:STEP.CALL.NUMBER.ATTEMPT`.
    """
    run, _, numbers = str(item_id).partition(":")
    try:
        run_id = RunId(run)
        *place, item = map(int, numbers.split("."))
        stream = delivery_id(run_id, *place) if place else run_id
    except (TypeError, ValueError):
        raise NotFound(f"there is no pending item {item_id!r}") from None
    if item == 0:
        raise InvalidInput(f"{item_id} needs no decision: mend what its reason says, and reopen")
    return stream, item
