"""A transcript as one provider can take it, whoever wrote it and however its turns ended.

Each message is rendered from itself and those before it, so requests grow only at the end.
Prompt caches and signed thinking depend on that.
"""

import hashlib
import re
from collections.abc import Sequence
from typing import Any

import msgspec
from msgspec.structs import replace

from refold.events.messages import (
    File,
    Image,
    Opaque,
    Part,
    Reasoning,
    Text,
    ToolCall,
    ToolResult,
)
from refold.events.requests import Request

Speech = tuple[str, list[Part]]
"""A role and what it says."""

_LEGAL_NAME = re.compile(r"[A-Za-z0-9_-]{1,64}")
_decode_object = msgspec.json.Decoder(dict[str, Any]).decode


def sendable(
    request: Request, wish: str, provider: str, legal_id: re.Pattern[str]
) -> tuple[str, list[Speech]]:
    """The whole prompt, which takes in leading system messages and `wish`, and the turns after it.

    Other providers' data, empty text and empty replies are left out. Calls get ids that are legal
    and unique, and arguments that are a JSON object.
    """
    prompts = [request.prompt]
    turns: list[Speech] = []
    used: set[str] = set()
    awaited: dict[str, list[str]] = {}  # the ids sent for the last reply's calls, by recorded id
    for message in request.messages:
        role = message.role
        if role == "system" and not turns:
            prompts.append(message.text)
            continue
        if role == "assistant":
            awaited = {}
        parts: list[Part] = []
        for part in message.parts:
            if type(part) is Text:
                if part.text:
                    parts.append(part)
            elif type(part) is ToolCall:
                parts.append(call := _call(part, provider, legal_id, used))
                awaited.setdefault(part.id, []).append(call.id)
            elif type(part) is ToolResult:
                ids = awaited.get(part.call_id)
                parts.append(_result(part, ids.pop(0) if ids else part.call_id))
            elif not isinstance(part, Reasoning | Opaque) or part.provider == provider:
                parts.append(part)
        while parts and type(parts[-1]) is Reasoning:  # servers refuse thought that led nowhere
            parts.pop()
        if parts or role == "user":
            turns.append((role, parts))
    return "\n\n".join(filter(None, [*prompts, wish])), turns


def shown(parts: Sequence[Part]) -> list[Text | Image | File]:
    return [part for part in parts if isinstance(part, Text | Image | File)]


def json_object(text: str) -> dict[str, Any] | None:
    """The object that a call's text spells, if it does."""
    try:
        return _decode_object(text)
    except (ValueError, RecursionError):
        return None


def _call(call: ToolCall, provider: str, legal_id: re.Pattern[str], used: set[str]) -> ToolCall:
    own = call.provider == provider
    sent = call.id
    if not sent or sent in used or not (own or legal_id.fullmatch(sent)):
        # Nine letters and digits: the one form that every provider takes.
        sent = hashlib.sha256(f"{len(used)} {call.id}".encode()).hexdigest()[:9]
    used.add(sent)
    name = call.name
    if not _LEGAL_NAME.fullmatch(name):  # a model made it up, and its result says so
        name = re.sub(r"[^A-Za-z0-9_-]", "_", name)[:64] or "unnamed"
    arguments = "{}" if json_object(call.arguments) is None else call.arguments
    return ToolCall(sent, name, arguments, data=call.data if own else None)


def _result(result: ToolResult, call_id: str) -> ToolResult:
    if not isinstance(result.content, str):
        return replace(result, call_id=call_id, content=tuple(shown(result.content)))
    return result if call_id == result.call_id else replace(result, call_id=call_id)
