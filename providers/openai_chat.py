"""Chat Completions, for OpenAI and the many servers that speak its API."""

import re
from collections.abc import AsyncGenerator, Sequence
from contextlib import aclosing
from typing import Any, NamedTuple

from refold.events.messages import File, Image, Opaque, Part, Reasoning, Text, ToolCall, ToolResult
from refold.events.requests import Request
from refold.providers.chat_format import Json, call_to_chat, content_to_chat, tool_to_chat
from refold.providers.chat_reply import LONGEST_ID, ChatReply, chunks
from refold.providers.history import Speech, sendable, shown
from refold.providers.openai_base import OpenAIModel, acceptable, tool_settings
from refold.providers.output_schema import ask_for_output
from refold.providers.sdk import Endpoint, given


class _Quirks(NamedTuple):
    """How a server departs from the API."""

    legal_id: re.Pattern[str] = re.compile(f".{{1,{LONGEST_ID}}}")
    takes_budget: bool = False
    follows_links: bool = False
    takes_schema: bool = True
    wants_thought: bool = False
    """On every call that goes back, even if there was none."""
    wants_reply_to_results: bool = False
    """It refuses any role but the assistant's after a tool's."""


_QUIRKS = {
    "mistral.ai": _Quirks(legal_id=re.compile("[A-Za-z0-9]{9}"), wants_reply_to_results=True),
    "openrouter.ai": _Quirks(takes_budget=True, follows_links=True),
    "deepseek.com": _Quirks(takes_schema=False, wants_thought=True),
}


class OpenAIChat(OpenAIModel):
    """A model behind Chat Completions. `client` is a ready `openai.AsyncOpenAI` of any kind."""

    api = "openai"
    _path = "/chat/completions"

    def _body(self, request: Request, endpoint: Endpoint) -> Json:
        settings = request.settings
        first_party = self._is_first_party(endpoint)
        schema, wish = ask_for_output(request, first_party=first_party)
        quirks = next((_QUIRKS[host] for host in _QUIRKS if endpoint.within(host)), _Quirks())
        prompt, turns = sendable(request, wish, endpoint.provider, quirks.legal_id)
        system = [{"role": "system", "content": prompt}] if prompt else []
        body = given(
            model=self._model,
            messages=system + _messages(turns, quirks, first_party=first_party),
            stream=True,
            stream_options={"include_usage": True},
            stop=settings.stop if settings.stop and self._samples(settings) else None,
            **{"max_completion_tokens" if first_party else "max_tokens": settings.max_tokens},
            **self._sampling(settings),
        )
        if isinstance(settings.reasoning_effort, int) and quirks.takes_budget:
            body["reasoning"] = {"max_tokens": settings.reasoning_effort}
        else:
            body |= given(reasoning_effort=self._effort(settings))
        if request.tools:
            body["tools"] = [tool_to_chat(tool) for tool in request.tools]
            named = {"type": "function", "function": {"name": settings.tool_choice}}
            body |= tool_settings(settings, named)
        if schema and not quirks.takes_schema:
            body["response_format"] = {"type": "json_object"}
        elif schema:
            output = {"name": "output", "schema": schema, "strict": True}
            body["response_format"] = {"type": "json_schema", "json_schema": output}
        return body

    def _reply(self, endpoint: Endpoint) -> ChatReply:
        return ChatReply(endpoint.provider)

    async def _events(self, stream: Any) -> AsyncGenerator[Any, None]:
        async with aclosing(stream.response.aiter_bytes()) as body:
            async with aclosing(chunks(body)) as events:
                async for event in events:
                    yield event
            async for _ in body:  # whatever follows `DONE`
                pass


def _messages(turns: list[Speech], quirks: _Quirks, *, first_party: bool) -> list[Json]:
    chat: list[Json] = []

    def say(role: str, parts: Sequence[Part]) -> None:
        if chat and chat[-1]["role"] == "tool" and quirks.wants_reply_to_results:
            chat.append({"role": "assistant", "content": "..."})
        said = [acceptable(part, links=quirks.follows_links) for part in shown(parts)]
        chat.append({"role": role, "content": content_to_chat(said)})

    # A tool message takes only text, so its images and files follow the step's last result.
    attached: list[Part] = []
    for role, parts in turns:
        if parts and type(result := parts[0]) is ToolResult:
            chat.append({"role": "tool", "tool_call_id": result.call_id, "content": result.text})
            if not isinstance(result.content, str) and (
                media := [part for part in result.content if isinstance(part, Image | File)]
            ):
                attached += [Text(f"From the result of call {result.call_id}:"), *media]
            continue
        if attached:
            say("user", attached)
            attached = []
        if role != "assistant":
            # Many chat templates refuse a system message anywhere but at the start.
            say(role if first_party else "user", parts)
        elif reply := _assistant(parts):
            if quirks.wants_thought and "tool_calls" in reply:
                reply.setdefault("reasoning_content", "")
            chat.append(reply)
    if attached:
        say("user", attached)
    return chat


def _assistant(parts: Sequence[Part]) -> Json | None:
    text = "".join([part.text for part in parts if type(part) is Text])
    message: Json = {"role": "assistant", "content": text or None}
    for part in parts:
        if type(part) is ToolCall:
            message.setdefault("tool_calls", []).append(call_to_chat(part) | (part.data or {}))
        elif type(part) is Opaque:
            message |= part.data
        elif type(part) is Reasoning:
            if "details" in part.data:
                message["reasoning_details"] = part.data["details"]
            elif part.data["field"] == "content":
                thought = {"type": "thinking", "thinking": [{"type": "text", "text": part.text}]}
                said = [{"type": "text", "text": text}] if text else []
                message["content"] = [thought, *said]
            else:
                message[part.data["field"]] = part.text
    return message if text or "tool_calls" in message else None
