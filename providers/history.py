"""A transcript as one provider can take it, whoever wrote it and however its turns ended.

Each message is rendered from itself and those before it, so requests grow only at the end.
Prompt caches and signed thinking depend on that.
"""

import hashlib
import re
from collections.abc import Iterator, Sequence
from typing import Any

import msgspec
from msgspec.structs import replace

from refold.events.messages import Message, Opaque, Part, Reasoning, Text, ToolCall, ToolResult

_decode_object = msgspec.json.Decoder(dict[str, Any]).decode


def sendable(
    messages: Sequence[Message], provider: str, legal_id: re.Pattern[str]
) -> Iterator[tuple[str, list[Part]]]:
    """The role and the parts of each message that has something to say.

    Other providers' data and empty text are left out. Calls get ids that are legal and unique,
    and arguments that are a JSON object.
    """
    used: set[str] = set()
    awaited: dict[str, list[str]] = {}  # the ids sent for the last reply's calls, by recorded id
    for message in messages:
        if message.role == "assistant":
            awaited = {}
        parts: list[Part] = []
        for part in message.parts:
            if type(part) is Text:
                if not part.text:
                    continue
            elif type(part) is ToolCall:
                call = _sendable_call(part, provider, legal_id, used)
                awaited.setdefault(part.id, []).append(call.id)
                part = call
            elif type(part) is ToolResult:
                if (ids := awaited.get(part.call_id)) and (sent := ids.pop(0)) != part.call_id:
                    part = replace(part, call_id=sent)
                if not isinstance(part.content, str):
                    own = [
                        p for p in part.content if type(p) is not Opaque or p.provider == provider
                    ]
                    part = replace(part, content=tuple(own))
            elif isinstance(part, Reasoning | Opaque) and part.provider != provider:
                continue
            parts.append(part)
        while parts and type(parts[-1]) is Reasoning:  # servers refuse thought that led nowhere
            parts.pop()
        if parts:
            yield message.role, parts


def arguments_of(text: str) -> dict[str, Any] | None:
    """The object that a call's text spells, if it does."""
    try:
        return _decode_object(text)
    except (ValueError, RecursionError):
        return None


def _sendable_call(
    call: ToolCall, provider: str, legal_id: re.Pattern[str], used: set[str]
) -> ToolCall:
    own = call.provider == provider
    sent = call.id
    if not sent or sent in used or not (own or legal_id.fullmatch(sent)):
        # Nine letters and digits: the one form that every provider takes.
        sent = hashlib.sha256(f"{len(used)} {call.id}".encode()).hexdigest()[:9]
    used.add(sent)
    name = call.name
    if not _LEGAL_NAME.fullmatch(name):  # a model made it up, and its result says so
        name = re.sub(r"[^A-Za-z0-9_-]", "_", name)[:64] or "unnamed"
    arguments = "{}" if arguments_of(call.arguments) is None else call.arguments
    return ToolCall(sent, name, arguments, data=call.data if own else None)


_LEGAL_NAME = re.compile(r"[A-Za-z0-9_-]{1,64}")
