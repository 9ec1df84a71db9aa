"""A reply from the events of Anthropic's Messages stream."""

import json
from collections.abc import Sequence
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
from refold.providers.sdk import completion, given

_FINISHES: dict[str, FinishReason] = {
    "end_turn": "end_turn",
    "tool_use": "tool_use",
    "stop_sequence": "stop_sequence",
    "max_tokens": "max_tokens",
    "model_context_window_exceeded": "max_tokens",
    "refusal": "refusal",
}


@dataclass
class _Block:
    fields: Json
    call_number: int
    pieces: list[str] = field(default_factory=list)
    """Its text, its thinking or its arguments."""
    whole: bool = False


class AnthropicReply:
    def __init__(self, provider: str) -> None:
        self._provider = provider
        self._id: str | None = None
        self._blocks: list[_Block] = []
        self._at_index: dict[int, _Block] = {}
        self._calls = 0
        self._usage: Json = {}
        self._stop: str | None = None
        self.done = False

    def feed(self, event: Any) -> Sequence[Delta]:
        match event.get("type"):
            case "content_block_delta":
                return self._extend(self._at_index[event["index"]], event["delta"])
            case "content_block_start":
                return self._start(event["index"], event["content_block"])
            case "content_block_stop":
                self._at_index[event["index"]].whole = True
            case "message_start":
                self._id = event["message"].get("id")
                self._usage = event["message"].get("usage") or {}
            case "message_delta":
                self._stop = event["delta"].get("stop_reason") or self._stop
                self._usage |= given(**event.get("usage") or {})
            case "message_stop":
                self.done = True
        return ()

    def complete(self) -> Completion:
        if self._stop is None:
            raise failures.cut_off()
        answered = {block.fields.get("tool_use_id") for block in self._blocks}
        parts: list[Part] = []
        for block in self._blocks:
            # A server tool's call is refused without its result, unless that waits for our own.
            is_server_call = block.fields["type"].endswith("_tool_use")
            if not is_server_call or self._calls or block.fields.get("id") in answered:
                parts += self._parts(block)
        # When the server compacts, the totals cover only the last of its passes.
        passes = self._usage.get("iterations") or [self._usage]
        usage = sum(map(_usage, passes), Usage(reasoning_tokens=_thinking_tokens(self._usage)))
        finish = _FINISHES.get(self._stop, "other")
        return completion(parts, finish, usage if self._usage else None, self._id, self._stop)

    def _start(self, index: int, fields: Json) -> Sequence[Delta]:
        block = self._at_index[index] = _Block(fields, self._calls)
        self._blocks.append(block)
        kind = fields["type"]
        if kind == "tool_use":
            self._calls += 1
            return (ToolCallDelta(block.call_number, fields["name"], ""),)
        if kind in ("text", "thinking") and fields.get(kind):
            return self._extend(block, {"type": f"{kind}_delta", kind: fields[kind]})
        return ()

    def _extend(self, block: _Block, delta: Json) -> Sequence[Delta]:
        match delta["type"]:
            case "text_delta":
                block.pieces.append(delta["text"])
                return (TextDelta(delta["text"]),)
            case "thinking_delta":
                block.pieces.append(delta["thinking"])
                return (ReasoningDelta(delta["thinking"]),)
            case "input_json_delta":
                block.pieces.append(text := delta["partial_json"])
                if block.fields["type"] == "tool_use":
                    return (ToolCallDelta(block.call_number, block.fields["name"], text),)
            case "citations_delta":
                block.fields["citations"] = [
                    *(block.fields.get("citations") or ()),
                    delta["citation"],
                ]
            case _:  # a signature, or a summary of the history
                for key in delta.keys() - {"type"}:
                    old, new = block.fields.get(key), delta[key]
                    block.fields[key] = old + new if isinstance(old, str) and new else new or old
        return ()

    def _parts(self, block: _Block) -> list[Part]:
        fields, text = block.fields, "".join(block.pieces)
        match fields["type"]:
            case "text":
                if not text.strip() or not fields.get("citations"):
                    return [Text(text)] if text else []
                return [Text(text), Opaque(self._provider, {"citations": fields["citations"]})]
            case "thinking":
                if not (block.whole and fields.get("signature")):
                    return [Reasoning(text)] if text else []  # shown, but never sent back
                signed = {"type": "thinking", "signature": fields["signature"]}
                return [Reasoning(text, self._provider, signed, bound=True)]
            case "redacted_thinking":
                return [Reasoning("", self._provider, fields, bound=True)]
            case "tool_use":
                if not text and fields.get("input"):
                    text = json.dumps(fields["input"], ensure_ascii=False)
                call_id, caller = fields.get("id") or "", fields.get("caller")
                if caller and caller.get("type") != "direct":
                    return [
                        ToolCall(call_id, fields["name"], text, self._provider, {"caller": caller})
                    ]
                return [ToolCall(call_id, fields["name"], text)]
        if text:
            fields = fields | {"input": json_object(text) or {}}
        return [Opaque(self._provider, fields)] if block.whole else []


def _usage(usage: Json) -> Usage:
    read = int(usage.get("cache_read_input_tokens") or 0)
    written = int(usage.get("cache_creation_input_tokens") or 0)
    fresh = int(usage.get("input_tokens") or 0)
    return Usage(fresh + read + written, int(usage.get("output_tokens") or 0), read, written)


def _thinking_tokens(usage: Json) -> int:
    return int((usage.get("output_tokens_details") or {}).get("thinking_tokens") or 0)
