"""A run's parts as span attributes, named by OpenTelemetry's GenAI conventions."""

from collections.abc import Iterable
from typing import Any

import msgspec

from refold.events import run as ev
from refold.events.messages import (
    Content,
    File,
    Image,
    Message,
    Part,
    Reasoning,
    Text,
    ToolCall,
    ToolResult,
    Usage,
)
from refold.events.requests import Request, Settings
from refold.projections.state import Call, RunState, arguments_of

Attributes = dict[str, Any]
"""Those that are None are left out of the span."""

_FINISH = {
    "end_turn": "stop",
    "stop_sequence": "stop",
    "tool_use": "tool_call",
    "max_tokens": "length",
    "refusal": "content_filter",
}


def common(state: RunState) -> Attributes:
    return {
        "gen_ai.agent.name": state.agent.definition.name,
        "gen_ai.conversation.id": state.start.thread,
        "refold.run.id": str(state.id),
        "refold.account": state.start.account,
    }


def agent(state: RunState) -> Attributes:
    definition = state.agent.definition
    return {
        "gen_ai.operation.name": "invoke_agent",
        "gen_ai.agent.version": definition.version,
        "gen_ai.prompt.name": definition.prompt.name,
        "gen_ai.output.type": "json" if definition.output_schema else None,
    }


def model(name: str) -> Attributes:
    api, named, rest = name.partition(":")
    return {
        "gen_ai.operation.name": "chat",
        "gen_ai.provider.name": api.removesuffix("-responses"),
        "gen_ai.request.model": rest if named else name,
    }


def settings(settings: Settings) -> Attributes:
    return {
        "gen_ai.request.max_tokens": settings.max_tokens,
        "gen_ai.request.temperature": settings.temperature,
        "gen_ai.request.top_p": settings.top_p,
        "gen_ai.request.stop_sequences": settings.stop,
    }


def usage(usage: Usage | None) -> Attributes:
    if usage is None:
        return {}
    return {
        "gen_ai.usage.input_tokens": usage.input_tokens,
        "gen_ai.usage.output_tokens": usage.output_tokens,
        "gen_ai.usage.cache_read.input_tokens": usage.cached_input_tokens or None,
        "gen_ai.usage.cache_creation.input_tokens": usage.cache_creation_input_tokens or None,
        "gen_ai.usage.reasoning.output_tokens": usage.reasoning_tokens or None,
    }


def reply(event: ev.ModelReplied) -> Attributes:
    return usage(event.usage) | {
        "gen_ai.response.id": event.request_id,
        "gen_ai.response.model": event.model and model(event.model)["gen_ai.request.model"],
        "gen_ai.response.finish_reasons": (_FINISH.get(event.finish, event.finish),),
    }


def tool(name: str, call_id: str | None) -> Attributes:
    return {
        "gen_ai.operation.name": "execute_tool",
        "gen_ai.tool.type": "function",
        "gen_ai.tool.name": name,
        "gen_ai.tool.call.id": call_id,
    }


# Content. Attributes cannot be structured everywhere yet, so it goes as JSON text.


def request_content(request: Request) -> Attributes:
    prompt = _json(_parts([Text(request.prompt)])) if request.prompt else None
    messages = _json([_message(message) for message in request.messages])
    return {"gen_ai.system_instructions": prompt, "gen_ai.input.messages": messages}


def reply_content(event: ev.ModelReplied) -> Attributes:
    finish = {"finish_reason": _FINISH.get(event.finish, event.finish)}
    return {"gen_ai.output.messages": _json([_message(Message("assistant", event.parts)) | finish])}


def call_content(call: Call) -> Attributes:
    return {"gen_ai.tool.call.arguments": call.arguments}


def result_content(content: Content) -> Attributes:
    text = content if isinstance(content, str) else _json(_parts(content))
    return {"gen_ai.tool.call.result": text}


def _json(value: object) -> str:
    return msgspec.json.encode(value).decode()


def _message(message: Message) -> dict[str, Any]:
    return {"role": message.role, "parts": _parts(message.parts)}


def _parts(parts: Iterable[Part]) -> list[dict[str, Any]]:
    return [shown for part in parts if (shown := _part(part))]


def _part(part: Part) -> dict[str, Any] | None:
    match part:
        case Text(text):
            return {"type": "text", "content": text}
        case Reasoning(text) if text:
            return {"type": "reasoning", "content": text}
        case ToolCall(id, name, text):
            return {"type": "tool_call", "id": id, "name": name, "arguments": arguments_of(text)}
        case ToolResult(id, _, content):
            response = content if isinstance(content, str) else _parts(content)
            return {"type": "tool_call_response", "id": id, "response": response}
        case Image() | File():  # too large for a span, and a link may be signed
            return {"type": type(part).__name__.lower()}
    return None
