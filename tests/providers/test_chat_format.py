import json
from pathlib import Path

import msgspec
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from refold.events.errors import InvalidInput
from refold.events.messages import Image, Message, Reasoning, Text, ToolCall
from refold.providers.chat_format import SPELLING, from_chat, to_chat, tool_from_chat, tool_to_chat

AIRLINE = Path(__file__).parents[3] / "shared/data/transcripts/airline.jsonl"

words = st.sampled_from(["", "a", "b c"])
unknown = {"x": st.sampled_from([None, 0, "", [], {"y": [1]}]), "name": words}


def shaped(optional=None, **required):
    fields = {k: st.just(v) if isinstance(v, str) else v for k, v in required.items()}
    return st.fixed_dictionaries(fields, optional=unknown | (optional or {}))


contents = words | st.lists(
    shaped(type="text", text=words)
    | shaped(type="refusal", refusal=words)
    | shaped(type="image_url", image_url=shaped({"detail": st.none() | words}, url=words))
    | shaped(type="file", file=shaped({"file_data": words, "filename": words, "file_id": words}))
    | shaped(type="input_audio", input_audio=shaped(data=words)),
    max_size=3,
)
functions = shaped(arguments=words | st.none() | st.just({"a": 1})).map(lambda f: f | {"name": "f"})
calls = shaped({"type": st.just("function")}, id=words, function=functions) | shaped(
    id=words, type="custom", custom=st.just({"name": "f", "input": "text"})
)
replies = {
    "content": st.none() | contents,
    "tool_calls": st.none() | st.lists(calls, max_size=2),
    "function_call": st.none() | functions,
}
messages = (
    shaped(role=st.sampled_from(["system", "developer", "user"]), content=contents)
    | shaped(replies, role="assistant")
    | shaped(role="tool", tool_call_id=words, content=contents)
    | shaped(role="function", content=st.none() | words)
)


@settings(derandomize=True, max_examples=500, deadline=None, database=None)
@given(messages)
def test_any_chat_message_comes_back_the_same_from_storage(chat):
    stored = msgspec.json.encode(from_chat(chat))
    assert to_chat(msgspec.json.decode(stored, type=Message)) == chat


@pytest.mark.skipif(not AIRLINE.exists(), reason="the shared transcripts are absent")
def test_real_conversations_need_no_record_of_differences():
    for line in AIRLINE.read_text().splitlines():
        conversation = json.loads(line)
        for chat in conversation["messages"]:
            message = from_chat(chat)
            assert to_chat(message) == chat
            assert SPELLING not in repr(message)
        for tool in conversation["tools"]:
            assert tool_to_chat(tool_from_chat(tool)) == tool


def test_differences_do_not_hold_the_content_a_second_time():
    image = {"type": "image_url", "image_url": {"url": "data:big"}, "cache": True}
    message = from_chat({"role": "user", "content": [{"type": "text", "text": "long"}, image]})
    assert message.parts[:2] == (Text("long"), Image("data:big"))
    assert repr(message).count("long") == repr(message).count("data:big") == 1


def test_reasoning_and_providers_data_are_not_exported():
    parts = (Reasoning("hm", "p", "signed"), ToolCall("1", "f", "{", "p", {"signed": 1}))
    call = {"id": "1", "type": "function", "function": {"name": "f", "arguments": "{"}}
    expected = {"role": "assistant", "content": None, "tool_calls": [call]}
    assert to_chat(Message("assistant", parts)) == expected


@pytest.mark.parametrize(
    ("chat", "cause"),
    [
        ("hello", "must be an object"),
        ({"content": "a"}, "no 'role'"),
        ({"role": "robot", "content": "a"}, "not 'robot'"),
        ({"role": "user"}, "no 'content'"),
        ({"role": "user", "content": 7}, "text or a list"),
        ({"role": "user", "content": ["a"]}, "part must be an object"),
        ({"role": "tool", "content": "a"}, "no 'tool_call_id'"),
        ({"role": "assistant", "tool_calls": {}}, "must be a list"),
        ({"role": "assistant", "tool_calls": [{"id": "1", "function": {}}]}, "no 'name'"),
    ],
)
def test_a_bad_message_is_refused_with_its_cause(chat, cause):
    with pytest.raises(InvalidInput, match=cause):
        from_chat(chat)
