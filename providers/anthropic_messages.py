"""Anthropic's Messages API: the request. `anthropic_reply` reads the answer."""

import re
from collections.abc import Sequence

from refold.events.messages import File, Image, Opaque, Part, Reasoning, Text, ToolCall, ToolResult
from refold.events.requests import Request, Settings
from refold.providers import media
from refold.providers.anthropic_reply import AnthropicReply
from refold.providers.chat_format import Json
from refold.providers.history import Speech, json_object, sendable
from refold.providers.output_schema import ask_for_output
from refold.providers.sdk import BUDGETS, Endpoint, SdkModel, effort_level, given

_ID = re.compile("[A-Za-z0-9_-]{1,64}")
_CLAUDE = re.compile(r"claude-(?:[a-z]+-)?(\d+)(?:[-.](\d)(?!\d))?")
_IMAGES = ("image/jpeg", "image/png", "image/gif", "image/webp")
_ANSWER_TOKENS = 16_000  # the API demands a cap
_LEAST_BUDGET = 1024


class AnthropicMessages(SdkModel):
    """A model behind the Messages API. `client` is any ready async client of `anthropic`."""

    api = "anthropic"
    _package = "anthropic"
    _client_class = "AsyncAnthropic"
    _path = "/v1/messages"

    def _body(self, request: Request, endpoint: Endpoint) -> Json:
        settings, version = request.settings, _version(self._model)
        schema, wish = ask_for_output(request, first_party=version >= (4, 5))
        prompt, turns = sendable(request, wish, endpoint.provider, _ID)
        body = given(
            model=self._model,
            system=_blocks([Text(prompt)]) or None,
            messages=_messages(turns),
            stream=True,
            stop_sequences=settings.stop or None,
            max_tokens=settings.max_tokens or _ANSWER_TOKENS,
        )
        if request.tools:
            body["tools"] = [
                {
                    "name": tool.name,
                    "description": tool.description,
                    "input_schema": tool.parameters,
                }
                for tool in request.tools
            ]
            body |= given(tool_choice=_tool_choice(settings))
        forced = body.get("tool_choice", {}).get("type") in ("any", "tool")
        body |= _thinking(settings, self._model, forced=forced)
        if version < (4, 7) and body.get("thinking", {}).get("type") in (None, "disabled"):
            # Later models take neither, and earlier ones not both.
            body |= given(temperature=settings.temperature) or given(top_p=settings.top_p)
        if schema and not wish:
            body.setdefault("output_config", {})["format"] = {
                "type": "json_schema",
                "schema": schema,
            }
        if "cache_control" not in (settings.extra or {}):
            _mark_for_cache(body)
        return body

    def _reply(self, endpoint: Endpoint) -> AnthropicReply:
        return AnthropicReply(endpoint.provider)


def _version(model: str) -> tuple[int, int]:
    """Claude's version. Other makers' models follow the oldest rules, and previews the newest."""
    if found := _CLAUDE.search(model):
        return int(found[1]), int(found[2] or 0)
    return (99, 0) if "claude" in model else (0, 0)


def _thinking(settings: Settings, model: str, *, forced: bool) -> Json:
    effort, level, version = settings.reasoning_effort, effort_level(settings), _version(model)
    if level is None or (0, 0) < version < (3, 7):  # those cannot think
        return {}
    if level == "none":
        always_thinks = re.search("fable|mythos", model) or (
            version > (5, 0) and "haiku" not in model
        )
        return (
            {"output_config": {"effort": "low"}}
            if always_thinks
            else {"thinking": {"type": "disabled"}}
        )
    if version >= (4, 7) or (version == (4, 6) and effort == level):
        return {"thinking": {"type": "adaptive"}, "output_config": {"effort": level}}
    budget = max(effort if isinstance(effort, int) else BUDGETS[level], _LEAST_BUDGET)
    cap = settings.max_tokens or budget + _ANSWER_TOKENS
    if budget >= cap:
        budget = max(cap // 2, _LEAST_BUDGET)  # thinking counts against the cap
    if forced or budget >= cap:
        return {}
    return {"thinking": {"type": "enabled", "budget_tokens": budget}, "max_tokens": cap}


def _tool_choice(settings: Settings) -> Json | None:
    word = settings.tool_choice
    choice: Json = {"type": word or "auto"}
    if word not in (None, "auto", "any", "none"):
        choice = {"type": "tool", "name": word}
    if settings.parallel_tool_calls is False and word != "none":
        return choice | {"disable_parallel_tool_use": True}
    return choice if word else None


def _messages(turns: list[Speech]) -> list[Json]:
    """Turns that alternate, and begin and end with the user's. Later system text is the user's."""
    messages: list[Json] = []

    def let_assistant_speak() -> None:
        if not messages or messages[-1]["role"] == "assistant":
            messages.append({"role": "user", "content": _blocks([Text("Continue.")])})

    for role, parts in turns:
        blocks = _blocks(parts)
        while blocks and blocks[-1]["type"] in ("thinking", "redacted_thinking"):
            blocks.pop()  # only blank text followed it
        if not blocks:
            continue
        if role == "assistant":
            let_assistant_speak()
            messages.append({"role": "assistant", "content": blocks})
        elif messages and messages[-1]["role"] == "user":
            messages[-1]["content"] += blocks
        else:
            messages.append({"role": "user", "content": blocks})
    let_assistant_speak()
    return messages


def _blocks(parts: Sequence[Part]) -> list[Json]:
    blocks: list[Json] = []
    for part in parts:
        if type(part) is Text:
            if part.text and not part.text.isspace():
                blocks.append({"type": "text", "text": part.text})
        elif type(part) is ToolCall:
            call = {"id": part.id, "name": part.name, "input": json_object(part.arguments)}
            blocks.append({"type": "tool_use", **call, **(part.data or {})})
        elif type(part) is ToolResult:
            blocks.append(_result(part))
        elif type(part) is Reasoning:
            thought = {"thinking": part.text} if part.data["type"] == "thinking" else {}
            blocks.append(part.data | thought)
        elif type(part) is Opaque:
            if "type" in part.data:
                blocks.append(part.data)
            elif blocks and blocks[-1]["type"] == "text":
                blocks[-1] |= part.data  # its citations
        elif isinstance(part, Image | File):
            blocks.append(_media(part))
    return blocks


def _result(result: ToolResult) -> Json:
    block: Json = {"type": "tool_result", "tool_use_id": result.call_id}
    content = result.content
    if said := (content.strip() and content) if isinstance(content, str) else _blocks(content):
        block["content"] = said
    if result.is_error:
        block |= {"is_error": True, "content": said or "The tool failed."}  # it may not be empty
    return block


def _media(part: Image | File) -> Json:
    held = media.inline(part)
    if held is None:
        source = {"type": "url", "url": part.url}
    elif held.media_type in (*_IMAGES, media.PDF):
        source = {"type": "base64", "media_type": held.media_type, "data": held.base64}
    else:
        return {"type": "text", "text": media.as_text(part).text}
    is_image = held.media_type in _IMAGES if held else isinstance(part, Image)
    if is_image:
        return {"type": "image", "source": source}
    return given(type="document", source=source, title=getattr(part, "name", None))


def _mark_for_cache(body: Json) -> None:
    """Mark the end of the prompt, of the last request and of this one.

    The server looks back only twenty blocks from a mark, and one step of many calls exceeds that.
    """
    marked = [message["content"] for message in body["messages"][-3::2]]
    marked.append(body.get("system") or body.get("tools"))
    for blocks in filter(None, marked):
        blocks[-1] = blocks[-1] | {"cache_control": {"type": "ephemeral"}}
