"""Chat Completions, for OpenAI and the many servers that speak its API."""

import asyncio
import re
from collections.abc import AsyncGenerator, Sequence
from contextlib import aclosing, suppress
from typing import Any

from refold.events.messages import File, Image, Opaque, Part, Reasoning, Text, ToolCall, ToolResult
from refold.events.requests import Request
from refold.providers.chat_format import Json, call_to_chat, content_to_chat, tool_to_chat
from refold.providers.chat_reply import LONGEST_ID, ChatReply, chunks
from refold.providers.history import Turn, sendable, shown
from refold.providers.openai_base import OpenAIModel, acceptable, tool_settings
from refold.providers.output_schema import ask_for_output
from refold.providers.sdk import Endpoint, given

_ID = re.compile(f".{{1,{LONGEST_ID}}}")
_MISTRAL_ID = re.compile("[A-Za-z0-9]{9}")


class OpenAIChat(OpenAIModel):
    """A model behind Chat Completions. `client` is a ready `openai.AsyncOpenAI` of any kind."""

    api = "openai"
    _path = "/chat/completions"

    def _body(self, request: Request, endpoint: Endpoint) -> Json:
        settings = request.settings
        first_party = self._is_first_party(endpoint)
        schema, wish = ask_for_output(request, first_party=first_party)
        legal_id = _MISTRAL_ID if endpoint.within("mistral.ai") else _ID
        prompt, turns = sendable(request, wish, endpoint.provider, legal_id)
        system = [{"role": "system", "content": prompt}] if prompt else []
        body = given(
            model=self._model,
            messages=system + _messages(turns, endpoint, first_party=first_party),
            stream=True,
            stream_options={"include_usage": True},
            stop=settings.stop if settings.stop and self._samples(settings) else None,
            **{"max_completion_tokens" if first_party else "max_tokens": settings.max_tokens},
            **self._sampling(settings),
        )
        if isinstance(settings.reasoning_effort, int) and endpoint.within("openrouter.ai"):
            body["reasoning"] = {"max_tokens": settings.reasoning_effort}
        else:
            body |= given(reasoning_effort=self._effort(settings))
        if request.tools:
            body["tools"] = [tool_to_chat(tool) for tool in request.tools]
            named = {"type": "function", "function": {"name": settings.tool_choice}}
            body |= tool_settings(settings, named)
        if schema and endpoint.within("deepseek.com"):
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
            # Only a connection that was read to its end is used again. The reply is whole anyway.
            with suppress(Exception):
                async with asyncio.timeout(0.1):
                    async for _ in body:
                        pass


def _messages(turns: list[Turn], endpoint: Endpoint, *, first_party: bool) -> list[Json]:
    chat: list[Json] = []
    links = endpoint.within("openrouter.ai")
    wants_thought = endpoint.within("deepseek.com")  # on every call, even if there was none

    def say(role: str, parts: Sequence[Part]) -> None:
        if chat and chat[-1]["role"] == "tool" and endpoint.within("mistral.ai"):
            chat.append({"role": "assistant", "content": "..."})  # it refuses any other role here
        content = content_to_chat([acceptable(part, links=links) for part in shown(parts)])
        chat.append({"role": role, "content": content})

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
            if wants_thought and "tool_calls" in reply:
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
