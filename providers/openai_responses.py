"""OpenAI's Responses API, with nothing stored on the server: reasoning travels encrypted."""

import re
from collections.abc import Sequence
from typing import Any

from refold.agents.model import ModelError
from refold.events.messages import (
    File,
    Image,
    Opaque,
    Part,
    Reasoning,
    Text,
    ToolCall,
    ToolResult,
    Usage,
)
from refold.events.requests import (
    Completion,
    Delta,
    FinishReason,
    ReasoningDelta,
    Request,
    TextDelta,
    ToolCallDelta,
)
from refold.providers import failures
from refold.providers.chat_format import Json
from refold.providers.history import sendable, shown
from refold.providers.openai_base import OpenAIModel, acceptable, tool_settings
from refold.providers.output_schema import ask_for_output
from refold.providers.sdk import Endpoint, completion, given

_ID = re.compile(".{1,64}")
_FINISHES: dict[str, FinishReason] = {
    "completed": "end_turn",
    "max_output_tokens": "max_tokens",
    "content_filter": "refusal",
}


class OpenAIResponses(OpenAIModel):
    """A model behind the Responses API. `client` is a ready `openai.AsyncOpenAI` of any kind."""

    api = "openai-responses"
    _path = "/responses"

    def _body(self, request: Request, endpoint: Endpoint) -> Json:
        settings = request.settings
        if settings.stop:
            raise ModelError("the Responses API has no 'stop' setting", code="configuration")
        first_party = self._is_first_party(endpoint)
        schema, wish = ask_for_output(request, first_party=first_party)
        prompt, turns = sendable(request, wish, endpoint.provider, _ID)
        items: list[Json] = []
        for role, parts in turns:
            if role == "assistant":
                items += _assistant(parts)
            elif parts and type(result := parts[0]) is ToolResult:
                output = _content(result.content)
                items.append(
                    {"type": "function_call_output", "call_id": result.call_id, "output": output}
                )
            else:
                items.append({"role": role if first_party else "user", "content": _content(parts)})
        body = given(
            model=self._model,
            instructions=prompt or None,
            input=items,
            stream=True,
            store=False,
            include=["reasoning.encrypted_content"],
            max_output_tokens=settings.max_tokens and max(settings.max_tokens, 16),  # its least
            **self._sampling(settings),
        )
        if effort := self._effort(settings):
            body["reasoning"] = {"effort": effort}
        if request.tools:
            # Strict mode, the default here, would make every optional argument required.
            body["tools"] = [
                {
                    "type": "function",
                    "name": tool.name,
                    "description": tool.description,
                    "parameters": tool.parameters,
                    "strict": False,
                }
                for tool in request.tools
            ]
            body |= tool_settings(settings, {"type": "function", "name": settings.tool_choice})
        if schema:
            form = {"type": "json_schema", "name": "output", "schema": schema, "strict": True}
            body["text"] = {"format": form}
        return body

    def _reply(self, endpoint: Endpoint) -> "_Reply":
        return _Reply(endpoint.provider)


def _content(content: str | Sequence[Part]) -> str | list[Json]:
    if isinstance(content, str):
        return content
    parts = [_input(acceptable(part, links=True)) for part in shown(content)]
    if len(parts) == 1 and "text" in parts[0]:
        return str(parts[0]["text"])
    return parts or ""


def _input(part: Text | Image | File) -> Json:
    if isinstance(part, Text):
        return {"type": "input_text", "text": part.text}
    if isinstance(part, Image):
        return {"type": "input_image", "image_url": part.url, "detail": part.detail or "auto"}
    if part.url.startswith("data:"):
        return {"type": "input_file", "file_data": part.url, "filename": part.name}
    return {"type": "input_file", "file_url": part.url}


def _assistant(parts: Sequence[Part]) -> list[Json]:
    """The server refuses a reasoning item without the ids of what follows it, and the reverse."""
    items: list[Json] = []
    reasoned = False
    for part in parts:
        if type(part) is Reasoning:
            items.append(part.data)
            reasoned = True
        elif type(part) is Text:
            items.append({"type": "message", "role": "assistant", "content": part.text})
        elif type(part) is ToolCall:
            call = {"call_id": part.id, "name": part.name, "arguments": part.arguments}
            items.append({"type": "function_call", **call, **_marks(part.data or {}, reasoned)})
        elif type(part) is Opaque:
            if "item" not in part.data:
                if items and items[-1]["type"] == "message":
                    items[-1] = _marked_message(items[-1] | _marks(part.data, reasoned))
            elif reasoned or not part.data["reasoned"]:
                items.append(part.data["item"])
    return items


def _marked_message(item: Json) -> Json:
    """With an id, a message must have the shape that the server gave it."""
    if "id" not in item:
        return item
    return item | {"content": [{"type": "output_text", "text": item["content"], "annotations": []}]}


def _marks(data: Json, reasoned: bool) -> Json:
    return data if reasoned else {key: data[key] for key in data if key not in ("id", "status")}


class _Reply:
    """The reply is made of the finished items, which repeat what the deltas said."""

    def __init__(self, provider: str) -> None:
        self._provider = provider
        self._items: list[Json] = []
        self._text: list[str] = []
        self._calls: list[tuple[int, str]] = []
        """The number and name of each call."""
        self._at_index: dict[int, tuple[int, str]] = {}
        self._response: Json | None = None
        self._refused = self.done = False

    def feed(self, event: Any) -> Sequence[Delta]:
        match event.get("type"):
            case "response.output_text.delta" | "response.refusal.delta":
                self._text.append(event["delta"])
                return (TextDelta(event["delta"]),)
            case "response.reasoning_summary_text.delta" | "response.reasoning_text.delta":
                return (ReasoningDelta(event["delta"]),)
            case "response.function_call_arguments.delta" if self._calls:
                call = self._at_index.get(event.get("output_index"), self._calls[-1])
                return (ToolCallDelta(*call, event["delta"]),)
            case "response.output_item.added" if event["item"]["type"] == "function_call":
                call = (len(self._calls), event["item"].get("name") or "")
                self._calls.append(call)
                if (index := event.get("output_index")) is not None:
                    self._at_index[index] = call
                return (ToolCallDelta(*call, event["item"].get("arguments") or ""),)
            case "response.output_item.done":
                self._items.append(event["item"])
            case "response.completed" | "response.incomplete":
                self._response, self.done = event["response"], True
            case "response.failed":
                raise failures.reported(event["response"].get("error"))
            case "error":
                raise failures.reported(event)
        return ()

    def complete(self) -> Completion:
        response = self._response
        if response is None:
            raise failures.cut_off()
        # The last event lists the items in order, with any that was cut short. Not on all servers.
        listed = response.get("output") or []
        done = {item["id"]: item for item in self._items if item.get("id")}
        if len(listed) < len(self._items):
            listed, done = self._items, {}
        parts: list[Part] = []
        reasoned = False
        for item in listed:
            if item["type"] == "reasoning":
                parts.append(thought := self._reasoning(done.get(item.get("id"), item)))
                reasoned = reasoned or thought.provider is not None
            else:
                parts += self._parts(item, reasoned)
        if any(self._text) and not any(type(part) is Text for part in parts):
            parts.append(Text("".join(self._text)))
        reason = (response.get("incomplete_details") or {}).get("reason")
        word = reason or response.get("status") or "completed"
        finish = "refusal" if self._refused else _FINISHES.get(word, "other")
        return completion(parts, finish, _usage(response.get("usage")), response.get("id"), word)

    def _reasoning(self, item: Json) -> Reasoning:
        pieces = item.get("content") or item.get("summary") or ()
        text = "\n\n".join(piece["text"] for piece in pieces)
        if item.get("status") == "incomplete" or not (
            item.get("encrypted_content") or item.get("content")
        ):
            return Reasoning(text)  # the server kept nothing that its id could stand for
        return Reasoning(text, self._provider, given(**item | {"status": None}))

    def _parts(self, item: Json, reasoned: bool) -> list[Part]:
        if item["type"] == "function_call":
            marks = given(id=item.get("id") if reasoned else None, namespace=item.get("namespace"))
            provider = self._provider if marks else None
            arguments = item.get("arguments") or ""
            return [
                ToolCall(
                    item.get("call_id") or "", item["name"], arguments, provider, marks or None
                )
            ]
        if item["type"] != "message":
            return [Opaque(self._provider, {"item": item, "reasoned": reasoned})]
        pieces = item.get("content") or ()
        self._refused |= any(piece.get("refusal") for piece in pieces)
        text = "".join(piece.get("text") or piece.get("refusal") or "" for piece in pieces)
        marks = given(phase=item.get("phase"))
        if reasoned and item.get("id"):
            marks |= {"id": item["id"], "status": item.get("status") or "completed"}
        if not text:
            return []
        return [Text(text), Opaque(self._provider, marks)] if marks else [Text(text)]


def _usage(usage: Json | None) -> Usage | None:
    if not usage:
        return None
    read = usage.get("input_tokens_details") or {}
    written = usage.get("output_tokens_details") or {}
    return Usage(
        int(usage.get("input_tokens") or 0),
        int(usage.get("output_tokens") or 0),
        int(read.get("cached_tokens") or 0),
        int(read.get("cache_write_tokens") or 0),
        int(written.get("reasoning_tokens") or 0),
    )
