"""Messages and tools as Chat Completions dicts, and back.

`to_chat(from_chat(m)) == m` for every valid chat message. Where `m` differs from the usual
rendering of its parts, the differences are kept in an `Opaque` part that no provider is sent.
"""

import json
from collections.abc import Sequence
from typing import Any, Literal

from refold.events.errors import InvalidInput
from refold.events.messages import (
    File,
    Image,
    Message,
    Opaque,
    Part,
    Text,
    ToolCall,
    ToolResult,
    text_of,
)
from refold.events.requests import ToolSchema

Json = dict[str, Any]

SPELLING = "chat-format"
"""The `provider` of the part that holds a message's differences from the usual rendering."""

_KINDS: dict[type, str] = {str: "text", dict: "an object", list: "a list"}
_ROLES: dict[str, Literal["system", "user", "assistant", "tool"]] = {
    "system": "system",
    "developer": "system",
    "user": "user",
    "assistant": "assistant",
    "tool": "tool",
    "function": "tool",
}


def tool_to_chat(tool: ToolSchema) -> Json:
    function = {"name": tool.name, "description": tool.description, "parameters": tool.parameters}
    return {"type": "function", "function": function}


def tool_from_chat(tool: object) -> ToolSchema:
    function = _field(tool, "function", dict, "a tool")
    return ToolSchema(
        _field(function, "name", str, "a tool"),
        _field(function, "description", str, "a tool", ""),
        _field(function, "parameters", dict, "a tool", {"type": "object", "properties": {}}),
    )


def to_chat(message: Message) -> Json:
    """The message in chat format, which has no place for reasoning or providers' own data."""
    first = message.parts[0] if message.parts else None
    parts = first.content if type(first) is ToolResult else message.parts
    if not isinstance(parts, str):
        for part in parts:
            if type(part) is Opaque and part.provider == SPELLING:
                usual = _render(message, as_list=part.data.get("list", False))
                return dict(_patched(usual, part.data))
    return _render(message, as_list=False)


def from_chat(chat: object) -> Message:
    """Read one chat message, or raise `InvalidInput`."""
    if not isinstance(chat, dict):
        raise InvalidInput("a message must be an object")
    word = _field(chat, "role", str, "a message")
    if word not in _ROLES:
        raise InvalidInput(f"a message's role must be one of {', '.join(_ROLES)}, not {word!r}")
    role, content = _ROLES[word], chat.get("content")
    if content is None and word not in ("assistant", "function"):
        raise InvalidInput(f"a {word} message has no 'content'")
    parts = _read_content(content)

    def message(*spelling: Opaque) -> Message:
        if role != "tool":
            calls = _read_calls(chat) if role == "assistant" else []
            return Message(role, (*parts, *calls, *spelling))
        call_id = _field(chat, "tool_call_id", str, "a tool message") if word == "tool" else ""
        name = _field(chat, "name", str, "a tool message", "")
        said = content if isinstance(content, str) and not spelling else (*parts, *spelling)
        return Message(role, (ToolResult(call_id, name, said),))

    usual = message()
    rendered = _render(usual, as_list=False)
    if rendered == chat:
        return usual
    if isinstance(content, list):
        patch = _differences(_render(usual, as_list=True), chat) | {"list": True}
    else:
        patch = _differences(rendered, chat)
    return message(Opaque(SPELLING, patch))


def content_to_chat(parts: str | Sequence[Part], *, as_list: bool = False) -> str | list[Json]:
    """Text, images and files as a `content`: a plain string where that says it all."""
    if isinstance(parts, str):
        return parts
    if len(parts) == 1 and type(parts[0]) is Text and not as_list:
        return parts[0].text
    shown = [part for part in parts if isinstance(part, Text | Image | File)]
    if not as_list and len(shown) <= 1 and all(type(part) is Text for part in shown):
        return text_of(tuple(shown))
    return [_part_to_chat(part) for part in shown]


def call_to_chat(call: ToolCall) -> Json:
    function = {"name": call.name, "arguments": call.arguments}
    return {"id": call.id, "type": "function", "function": function}


def _part_to_chat(part: Text | Image | File) -> Json:
    if isinstance(part, Text):
        return {"type": "text", "text": part.text}
    if isinstance(part, Image):
        detail = {"detail": part.detail} if part.detail else {}
        return {"type": "image_url", "image_url": {"url": part.url, **detail}}
    name = {"filename": part.name} if part.name else {}
    return {"type": "file", "file": {"file_data": part.url, **name}}


def _render(message: Message, *, as_list: bool) -> Json:
    first = message.parts[0] if message.parts else None
    if type(first) is ToolResult:
        content = content_to_chat(first.content, as_list=as_list)
        return {
            "role": "tool",
            "tool_call_id": first.call_id,
            "name": first.name,
            "content": content,
        }
    if message.role != "assistant" or as_list:
        content = content_to_chat(message.parts, as_list=as_list)
    else:
        content = message.text
    if calls := [call_to_chat(call) for call in message.calls]:
        return {"role": message.role, "content": content or None, "tool_calls": calls}
    return {"role": message.role, "content": content}


def _read_content(content: object) -> list[Text | Image | File]:
    if isinstance(content, list):
        return [part for item in content if (part := _read_part(item)) is not None]
    if content is None or isinstance(content, str):
        return [Text(content)] if content else []
    raise InvalidInput("a message's 'content' must be text or a list of parts")


def _read_part(item: Any) -> Text | Image | File | None:
    """A kind of part that refold has no type for, such as audio, stays among the differences."""
    kind = _field(item, "type", str, "a content part")
    if kind in ("text", "refusal"):
        return Text(_field(item, kind, str, f"a {kind} part"))
    if kind == "image_url":
        image = _field(item, "image_url", dict, "an image part")
        detail = _field(image, "detail", str, "an image", "")
        return Image(_field(image, "url", str, "an image"), detail or None)
    if kind == "file":
        file = _field(item, "file", dict, "a file part")
        if data := _field(file, "file_data", str, "a file", ""):
            return File(data, _field(file, "filename", str, "a file", "") or None)
    return None


def _read_calls(chat: Json) -> list[ToolCall]:
    calls = []
    for call in _field(chat, "tool_calls", list, "a message", []):
        call_id = _field(call, "id", str, "a tool call")
        if call.get("type") == "custom":
            calls.append(_read_call(call_id, _field(call, "custom", dict, "a tool call"), "input"))
        else:
            function = _field(call, "function", dict, "a tool call")
            calls.append(_read_call(call_id, function, "arguments"))
    if function := _field(chat, "function_call", dict, "a message", {}):
        calls.append(_read_call("", function, "arguments"))
    return calls


def _read_call(call_id: str, function: Json, key: str) -> ToolCall:
    arguments = function.get(key)
    if isinstance(arguments, dict):  # as Ollama and chat templates write them
        text = json.dumps(arguments, ensure_ascii=False)
    else:
        text = _field(function, key, str, "a tool call", "")
    return ToolCall(call_id, _field(function, "name", str, "a tool call"), text)


def _field(holder: object, key: str, kind: type, what: str, default: object = None) -> Any:
    if not isinstance(holder, dict):
        raise InvalidInput(f"{what} must be an object")
    value = holder.get(key)
    if value is None:
        if default is None:
            raise InvalidInput(f"{what} has no {key!r}")
        return default
    if not isinstance(value, kind):
        raise InvalidInput(f"{what}'s {key!r} must be {_KINDS[kind]}")
    return value


def _keyed(value: Json | list[Any]) -> Json:
    return value if isinstance(value, dict) else {str(n): item for n, item in enumerate(value)}


def _differences(usual: Json, given: Json) -> Json:
    """The keys to `set`, to `drop` and to `edit` further down. These names are stored in logs."""
    changed, edited = {}, {}
    for key, value in given.items():
        old = usual.get(key)
        if key in usual and old == value:
            continue
        both_lists = isinstance(old, list) and isinstance(value, list) and len(old) == len(value)
        if both_lists or (isinstance(old, dict) and isinstance(value, dict)):
            edited[key] = _differences(_keyed(usual[key]), _keyed(value))
        else:
            changed[key] = value
    patch = {"set": changed, "drop": [key for key in usual if key not in given], "edit": edited}
    return {action: keys for action, keys in patch.items() if keys}


def _patched(usual: Json | list[Any], patch: Json) -> Any:
    result = {key: item for key, item in _keyed(usual).items() if key not in patch.get("drop", ())}
    for key, inner in patch.get("edit", {}).items():
        if isinstance(result.get(key), dict | list):  # a hook may have rewritten the message
            result[key] = _patched(result[key], inner)
    result |= patch.get("set", {})
    return result if isinstance(usual, dict) else list(result.values())
