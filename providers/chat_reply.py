"""A reply from the chunks of a Chat Completions stream, in the dialects of compatible servers."""

import json
from collections.abc import AsyncGenerator, AsyncIterator
from dataclasses import dataclass, field
from typing import Any

from refold.events.messages import Opaque, Part, Reasoning, Text, ToolCall, Usage
from refold.events.requests import (
    Completion,
    Delta,
    FinishReason,
    ReasoningDelta,
    TextDelta,
    ToolCallDelta,
)
from refold.providers import failures
from refold.providers.chat_format import Json
from refold.providers.history import json_object
from refold.providers.sdk import completion

DONE = "[DONE]"
LONGEST_ID = 40

_FINISHES: dict[str | None, FinishReason] = {
    None: "end_turn",
    "stop": "end_turn",
    "tool_calls": "tool_use",
    "function_call": "tool_use",
    "length": "max_tokens",
    "model_length": "max_tokens",
    "content_filter": "refusal",
}
_BROKEN_OFF = ("error", "abort", "network_error", "insufficient_system_resource")


async def chunks(body: AsyncIterator[bytes]) -> AsyncGenerator[Any, None]:
    """The data of each server-sent event, and `DONE`.

    The SDK's reader hides `[DONE]`. Some servers send no finish reason, and then only that mark
    tells a whole reply from one that was cut off.
    """
    unfinished: list[bytes] = []
    data: list[bytes] = []
    async for piece in body:
        unfinished.append(piece)
        if b"\n" not in piece:
            continue
        *lines, rest = b"".join(unfinished).split(b"\n")
        unfinished = [rest]
        for line in lines:
            line = line.strip()
            if line.startswith(b"data:"):
                value = line[5:].lstrip()
                if value == b"[DONE]":
                    yield DONE
                    return
                if value:
                    data.append(value)
            elif data and not line:
                yield json.loads(b"\n".join(data).decode())
                data = []
    if b"".join(unfinished).endswith(b"[DONE]"):
        yield DONE


@dataclass
class _Call:
    number: int
    id: str = ""
    name: str = ""
    fragments: list[str] = field(default_factory=list)
    extra: Any = None
    named_again: bool = False
    """Its name came again with no text. That opens another call if an object follows."""

    @property
    def is_whole(self) -> bool:
        return json_object("".join(self.fragments)) is not None


class ChatReply:
    def __init__(self, provider: str) -> None:
        self._provider = provider
        self._id: str | None = None
        self._text: list[str] = []
        self._thought: list[str] = []
        self._thought_field = ""
        self._details: list[list[Json]] = []
        self._extra: Any = None
        self._calls: list[_Call] = []
        self._at_index: dict[int | None, _Call] = {}
        self._usage: Json | None = None
        self._finish: str | None = None
        self._refused = self._answered = self.done = False

    def feed(self, chunk: Any) -> list[Delta]:
        deltas: list[Delta] = []
        if chunk is DONE:
            self.done = True
            return deltas
        if chunk.get("error") or chunk.get("object") == "error":
            raise failures.reported(chunk)
        self._id = self._id or chunk.get("id")
        self._usage = chunk.get("usage") or self._usage
        for choice in chunk.get("choices") or ():
            if choice.get("index"):
                continue
            self._answered = True
            if delta := choice.get("delta"):
                self._read(delta, deltas)
            if finish := choice.get("finish_reason"):
                if finish in _BROKEN_OFF:
                    stopped = {"code": finish, "message": f"the server broke off ({finish})"}
                    raise failures.reported(choice.get("error") or stopped)
                self._finish = finish
        return deltas

    def complete(self) -> Completion:
        if not self._finish and not (self.done and self._answered):
            raise failures.cut_off()
        parts: list[Part] = []
        if self._thought or self._details:
            parts.append(self._reasoning())
        if self._extra:
            parts.append(Opaque(self._provider, {"extra_content": self._extra}))
        if self._text:
            parts.append(Text("".join(self._text)))
        for call in self._calls:
            data = {"extra_content": call.extra} if call.extra else None
            provider = self._provider if data or len(call.id) > LONGEST_ID else None
            parts.append(ToolCall(call.id, call.name, "".join(call.fragments), provider, data))
        finish = "refusal" if self._refused else _FINISHES.get(self._finish, "other")
        usage = _usage(self._usage) if self._usage else None
        return completion(parts, finish, usage, self._id, self._finish)

    def _read(self, delta: Json, deltas: list[Delta]) -> None:
        if thought := delta.get("reasoning_content"):
            self._think(thought, "reasoning_content", deltas)
        elif thought := delta.get("reasoning"):
            self._think(thought, "reasoning", deltas)
        for detail in delta.get("reasoning_details") or ():
            self._add_detail(detail)
        content = delta.get("content")
        if isinstance(content, list):  # Mistral
            for block in content:
                for inner in block.get("thinking") or ():
                    self._think(inner.get("text") or "", "content", deltas)
                self._say(block.get("text"), deltas)
        else:
            self._say(content, deltas)
        if refusal := delta.get("refusal"):
            self._refused = True
            self._say(refusal, deltas)
        self._extra = delta.get("extra_content") or self._extra
        for fragment in delta.get("tool_calls") or ():
            deltas.append(self._add_to_call(fragment))

    def _say(self, text: str | None, deltas: list[Delta]) -> None:
        if text:
            self._text.append(text)
            deltas.append(TextDelta(text))

    def _think(self, text: str, key: str, deltas: list[Delta]) -> None:
        self._thought_field = key
        self._thought.append(text)
        deltas.append(ReasoningDelta(text))

    def _add_detail(self, detail: Json) -> None:
        """OpenRouter streams a block of reasoning in pieces, and wants it back whole."""
        last = self._details[-1][-1] if self._details else {}
        if (
            detail.get("type") in ("reasoning.text", "reasoning.summary")
            and all(detail.get(key) == last.get(key) for key in ("type", "index"))
            and not (last.get("signature") and detail.get("text"))
        ):
            self._details[-1].append(detail)
        else:
            self._details.append([detail])

    def _reasoning(self) -> Reasoning:
        text = "".join(self._thought)
        if not self._details:
            return Reasoning(text, self._provider, {"field": self._thought_field})
        whole = [block for block in map(_joined, self._details) if not _lacks_signature(block)]
        if not whole:
            return Reasoning(text)
        return Reasoning(text, self._provider, {"details": whole}, any(map(_is_claudes, whole)))

    def _add_to_call(self, fragment: Json) -> ToolCallDelta:
        function = fragment.get("function") or {}
        call_id, name = str(fragment.get("id") or ""), function.get("name") or ""
        text = function.get("arguments")
        if not isinstance(text, str):
            text = "" if text is None else json.dumps(text, ensure_ascii=False)
        index = fragment.get("index")
        call = self._continued(index, call_id, name, text)
        if call is None:
            before = self._at_index.get(index)
            call = _Call(len(self._calls), name=name or (before.name if before else ""))
            self._calls.append(call)
        elif call_id and name and text.startswith("{") and _is_echo(call, text):
            text = ""
        elif name != call.name:
            call.name += name
        else:
            call.named_again = not text
        self._at_index[index] = self._at_index[None] = call
        call.id = call.id or call_id
        call.fragments.append(text)
        call.extra = fragment.get("extra_content") or call.extra
        return ToolCallDelta(call.number, call.name, text)

    def _continued(self, index: int | None, call_id: str, name: str, text: str) -> _Call | None:
        """The call that a fragment belongs to, or `None` if it starts one.

        Servers omit or repeat indexes, ids and names, so no one of them decides.
        """
        call = self._at_index.get(index)
        if call is None:
            return None if name or call_id else self._at_index.get(None)
        if call_id and call.id and call_id != call.id:
            earlier = next((other for other in self._calls if other.id == call_id), None)
            if earlier is None:
                return None if name else call
            call = earlier
        if name and call.name and name != call.name:
            is_rest_of_name = call.id and not call_id and not any(call.fragments)
            return call if is_rest_of_name else None
        opens = (name or call.named_again) and text.lstrip().startswith("{") and call.is_whole
        return None if opens and not (call_id and _is_echo(call, text)) else call


def _is_echo(call: _Call, text: str) -> bool:
    """Some gateways send a call once more, whole, at its end. It must not run twice."""
    return "".join(call.fragments) == text and call.is_whole


def _joined(pieces: list[Json]) -> Json:
    block: Json = {}
    for piece in pieces:
        block |= {key: value for key, value in piece.items() if value or key not in block}
    for key in block.keys() & {"text", "summary"}:
        block[key] = "".join(piece.get(key) or "" for piece in pieces)
    return block


def _is_claudes(block: Json) -> bool:
    return str(block.get("format")).startswith("anthropic")


def _lacks_signature(block: Json) -> bool:
    return _is_claudes(block) and block["type"] == "reasoning.text" and not block.get("signature")


def _usage(usage: Json) -> Usage:
    read = usage.get("prompt_tokens_details") or {}
    written = usage.get("completion_tokens_details") or {}
    prompt = int(usage.get("prompt_tokens") or 0)
    # Gemini and xAI count thinking in the total but not in the completion.
    output = max(
        int(usage.get("completion_tokens") or 0), int(usage.get("total_tokens") or 0) - prompt
    )
    return Usage(
        prompt,
        output,
        int(read.get("cached_tokens") or usage.get("prompt_cache_hit_tokens") or 0),
        int(read.get("cache_write_tokens") or 0),
        int(written.get("reasoning_tokens") or 0),
    )
