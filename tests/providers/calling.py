"""Calling a model without a runtime."""

import asyncio
import os
from unittest.mock import patch

import pytest

from refold.agents.model import ModelError
from refold.events.ids import RunId
from refold.events.messages import Message, Text, ToolCall, ToolResult
from refold.events.requests import Request, ToolSchema
from refold.providers.names import resolve_model
from tests.providers.server import Server

APIS = ["openai", "openai-responses", "anthropic"]
LOOKUP = ToolSchema("lookup", "Find an order.", {"type": "object", "properties": {}})


def said(role, *parts):
    return Message(role, tuple(Text(part) if isinstance(part, str) else part for part in parts))


def result(call, content="ok", is_error=False):
    return said("tool", ToolResult(call.id, call.name, content, is_error))


def request(*messages, prompt="Be brief.", **fields):
    return Request(RunId(int=1), 0, prompt, messages or [said("user", "Hi")], **fields)


async def drain(model, asked=None):
    return [item async for item in model.stream(asked or request())]


def call(server, name, asked=None):
    """Everything that the named model yields for one request to this server."""
    with patch.dict(os.environ, server.environment):
        return asyncio.run(drain(resolve_model(name), asked))


def reply_to(answer, api):
    with Server(answer) as server:
        return call(server, f"{api}:m")[-1]


def failure_of(answer, api):
    with Server(answer) as server, pytest.raises(ModelError) as caught:
        call(server, f"{api}:m")
    assert len(server.requests) == 1, "the SDK must not retry"
    return caught.value


def calls_of(completion):
    return [(part.name, part.arguments) for part in completion.parts if type(part) is ToolCall]
