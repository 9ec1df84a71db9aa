"""Chat Completions, for OpenAI and the many servers that speak its API."""

import asyncio
import re
from collections.abc import AsyncGenerator, Sequence
from contextlib import aclosing, suppress
from typing import Any, ClassVar

from refold.events.messages import File, Image, Opaque, Part, Reasoning, Text, ToolCall, ToolResult
from refold.events.requests import Request
from refold.providers.chat_format import Json, call_to_chat, content_to_chat, tool_to_chat
from refold.providers.chat_reply import LONGEST_ID, ChatReply, chunks
from refold.providers.history import sendable
from refold.providers.sdk import Endpoint, SdkModel, given

_ID = re.compile(f".{{1,{LONGEST_ID}}}")
_MISTRAL_ID = re.compile("[A-Za-z0-9]{9}")


class OpenAIChat(SdkModel):
    """A model behind Chat Completions. `client` is a ready `openai.AsyncOpenAI` of any kind."""

    api = "openai"
    _package = "openai"
    _client_class = "AsyncOpenAI"
    _path = "/chat/completions"
    _options: ClassVar[Json] = {"security": {"bearer_auth": True}}  # never the admin key

    def _body(self, request: Request, endpoint: Endpoint) -> Json:
        settings = request.settings
        body = given(
            model=self._model,
            messages=_messages(request, endpoint),
            stream=True,
            stream_options={"include_usage": True},
            temperature=settings.temperature,
            top_p=settings.top_p,
            max_tokens=settings.max_tokens,
            stop=settings.stop or None,
        )
        if request.tools:
            body["tools"] = [tool_to_chat(tool) for tool in request.tools]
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


def _messages(request: Request, endpoint: Endpoint) -> list[Json]:
    chat: list[Json] = [{"role": "system", "content": request.prompt}] if request.prompt else []
    legal_id = _MISTRAL_ID if endpoint.within("mistral.ai") else _ID
    # A tool message takes only text, so its images and files follow the step's last result.
    attached: list[Part] = []
    for role, parts in sendable(request.messages, endpoint.provider, legal_id):
        result = parts[0]
        if type(result) is ToolResult:
            chat.append({"role": "tool", "tool_call_id": result.call_id, "content": result.text})
            if not isinstance(result.content, str):
                media = [part for part in result.content if isinstance(part, Image | File)]
                if media:
                    attached += [Text(f"From the result of call {result.call_id}:"), *media]
            continue
        if attached:
            chat.append({"role": "user", "content": content_to_chat(attached)})
            attached = []
        if role != "assistant":
            chat.append({"role": role, "content": content_to_chat(parts)})
        elif reply := _assistant(parts):
            chat.append(reply)
    if attached:
        chat.append({"role": "user", "content": content_to_chat(attached)})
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
                message["content"] = (
                    [thought, {"type": "text", "text": text}] if text else [thought]
                )
            else:
                message[part.data["field"]] = part.text
    return message if text or "tool_calls" in message else None
