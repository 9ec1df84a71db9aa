import asyncio
import json
import re
from typing import Annotated, Any, Literal

import msgspec
import pytest
from httpx2 import URL
from hypothesis import given, settings
from hypothesis import strategies as st

from refold.agents.model import ModelError
from refold.events.messages import File, Image, Opaque, Reasoning, Text, ToolCall
from refold.events.requests import Settings
from refold.providers import OpenAIChat
from refold.providers.chat_format import from_chat
from refold.providers.names import resolve_model
from refold.providers.output_schema import strict
from refold.providers.sdk import Endpoint
from tests.providers.calling import APIS, LOOKUP, call, drain, request, result, said
from tests.providers.picky import Picky, Turn, message_events, uncached
from tests.providers.server import Server, chunk, sse

PNG = Image("data:image/png;base64,AAAA")
PDF = File("data:application/pdf;base64,BBBB", "a.pdf")
CACHED = {"cache_control": {"type": "ephemeral"}}


def sent(name, *messages, output_schema=None, tools=(LOOKUP,), **chosen):
    asked = request(
        *messages, tools=tools, settings=Settings(**chosen), output_schema=output_schema
    )
    with Server(Picky(Turn("Hi"))) as server:
        call(server, name, asked)
    return server.requests[0].body


@st.composite
def histories(draw):
    """Whatever a runtime may hand over, with "FOREIGN" in everything that must stay behind."""
    texts = st.sampled_from(["", " \n", "Hello"]).map(Text)
    content = st.lists(texts | st.sampled_from([PNG, PDF, Opaque("other", "FOREIGN")]), max_size=2)
    thoughts = st.sampled_from([Reasoning("FOREIGN"), Reasoning("FOREIGN", "other", "FOREIGN")])
    calls = st.builds(
        ToolCall,
        st.sampled_from(["0", "call_1", "functions.f:0", "x" * 99]),
        st.sampled_from(["lookup", "", "multi_tool_use.parallel"]),
        st.sampled_from(["", "{}", '{"a": ', "[1]", '{"a": NaN}']),
        st.just("other"),
        st.just({"signature": "FOREIGN"}),
    )
    messages = []
    for role in draw(st.lists(st.sampled_from(["system", "user", "assistant", "assistant"]))):
        if role != "assistant":
            messages.append(said(role, *draw(content)))
            continue
        made = draw(st.lists(calls, max_size=2, unique_by=lambda each: each.id))
        messages.append(said(role, *draw(st.lists(texts | thoughts, max_size=2)), *made))
        for each in made:
            messages.append(
                result(each, draw(st.just("") | content.map(tuple)), draw(st.booleans()))
            )
    return [*messages, from_chat({"role": "user", "content": "Go on.", "name": "FOREIGN"})]


@pytest.mark.parametrize("api", APIS)
def test_p7_any_history_is_sendable_and_grows_only_at_the_end(api, monkeypatch):
    model = resolve_model(f"{api}:m")

    @settings(derandomize=True, max_examples=60, deadline=None, database=None)
    @given(histories())
    def check(history):
        runner.run(drain(model, request(*history)))
        runner.run(drain(model, request(*history, said("assistant", "Yes."), said("user", "And?"))))
        first, second = (
            json.dumps(asked.body.get("input") or asked.body["messages"]).replace(
                f", {json.dumps(CACHED)[1:-1]}", ""
            )
            for asked in server.requests[-2:]
        )
        assert second.startswith(first[:-1])
        assert "FOREIGN" not in second

    with Server(Picky(Turn("Hi"))) as server, asyncio.Runner() as runner:
        server.point(monkeypatch)
        check()


@pytest.mark.parametrize("api", APIS)
def test_p7_reasoning_goes_back_to_its_own_api_and_endpoint_alone(api):
    turn = Turn("One moment.", [("lookup", "{}")], ["SECRET", "", None])
    with Server(Picky(turn)) as home, Server(Picky(turn)) as away:
        answer = said("assistant", *call(home, f"{api}:m")[-1].parts)
        history = request(said("user", "Hi"), answer, *map(result, answer.calls))
        for other in APIS:
            call(home, f"{other}:m", history)
            assert ("SECRET" in str(home.requests[-1].body)) is (other == api)
        call(away, f"{api}:m", history)
        assert "SECRET" not in str(away.requests[-1].body)
        assert "signature" not in str(away.requests[-1].body)

        thoughtless = said("assistant", *[p for p in answer.parts if type(p) is not Reasoning])
        call(home, f"{api}:m", request(said("user", "Changed"), thoughtless, *history.messages[2:]))


def echoed(api, body):
    with Server(body) as server:
        answer = said("assistant", *call(server, f"{api}:m")[-1].parts)
        call(server, f"{api}:m", request(said("user", "Hi"), answer, said("user", "And?")))
    return server.requests[1].body["messages"][-2]


def test_citations_and_server_tool_blocks_go_back_as_they_came():
    use = {"type": "server_tool_use", "id": "s", "name": "web_search", "input": {"q": "a"}}
    found = {"type": "web_search_tool_result", "tool_use_id": "s", "content": []}
    cited = [{"type": "text", "text": "So."}, {"type": "citations_delta", "citation": {"n": 1}}]
    message = echoed("anthropic", sse(*message_events([[use], [found], cited], "end_turn")))
    assert message["content"] == [use, found, cited[0] | {"citations": [{"n": 1}]}]


THOUGHT = {"type": "thinking", "thinking": [{"type": "text", "text": "hm"}]}


@pytest.mark.parametrize(
    "delta",
    [
        {"content": "So.", "reasoning": "hm"},
        {"content": "So.", "reasoning_details": [{"type": "reasoning.encrypted", "data": "a"}] * 2},
        {"content": "So.", "extra_content": {"google": {"thought_signature": "a"}}},
        {"content": [THOUGHT, {"type": "text", "text": "So."}]},
    ],
)
def test_a_chat_server_gets_its_reasoning_back_in_its_own_dialect(delta):
    assert echoed("openai", sse(chunk("stop", **delta))) == {"role": "assistant", **delta}


def sent_to(host, *messages, **fields):
    """The body that a named service would get. Its host is only read, never contacted."""
    return OpenAIChat("m")._body(request(*messages, **fields), Endpoint(host, "elsewhere"))


def test_services_with_rules_of_their_own_get_what_they_accept():
    made = ToolCall("call_1", "lookup", "{}")
    history = [said("user", "Hi"), said("assistant", made), result(made), said("user", "And?")]
    mistral = sent_to("api.mistral.ai", *history)["messages"]
    assert [message["role"] for message in mistral[3:]] == ["tool", "assistant", "user"]
    assert re.fullmatch("[A-Za-z0-9]{9}", mistral[3]["tool_call_id"])
    deepseek = sent_to("api.deepseek.com", *history, output_schema=msgspec.json.schema(Bill))
    assert deepseek["messages"][2]["reasoning_content"] == ""
    assert deepseek["response_format"] == {"type": "json_object"}
    openrouter = sent_to("openrouter.ai", settings=Settings(reasoning_effort=3000))
    assert openrouter["reasoning"] == {"max_tokens": 3000}


def test_an_endpoint_is_named_without_credentials():
    plain = Endpoint.of("openai", URL("https://example.com/token/v1"))
    assert Endpoint.of("openai", URL("https://ann:pw@example.com/token/v1/?key=k")) == plain
    assert "token" not in plain.provider


def test_images_and_files_in_results_reach_the_model():
    calls = [ToolCall("a", "lookup", "{}"), ToolCall("b", "lookup", "{}")]
    notes = File("data:text/csv,a%2Cb", "notes.csv")
    history = [
        said("user", notes, File("data:application/zip;base64,CCCC")),
        said("assistant", *calls),
    ]
    history += [result(calls[0], (Text("See."), PNG, PDF)), result(calls[1])]

    chat = sent("openai:m", *history)["messages"]
    assert [message["role"] for message in chat[3:]] == ["tool", "tool", "user"]
    assert chat[5]["content"][1:] == [
        {"type": "image_url", "image_url": {"url": PNG.url}},
        {"type": "file", "file": {"file_data": PDF.url, "filename": "a.pdf"}},
    ]
    items = sent("openai-responses:m", *history)["input"]
    assert items[3]["output"][1:] == [
        {"type": "input_image", "image_url": PNG.url, "detail": "auto"},
        {"type": "input_file", "file_data": PDF.url, "filename": "a.pdf"},
    ]
    messages = sent("anthropic:m", *history)["messages"]
    _, image, document = messages[2]["content"][0]["content"]
    assert image["source"] == {"type": "base64", "media_type": "image/png", "data": "AAAA"}
    assert (document["type"], document["title"]) == ("document", "a.pdf")
    for first in (chat[1], items[0], messages[0]):
        assert [part["text"] for part in first["content"]] == [
            "notes.csv:\na,b",
            "[An attachment (application/zip) cannot be shown to you.]",
        ]


def test_the_prompt_and_the_last_two_requests_are_cached_unless_the_user_decides():
    history = [said(role, "Hi") for role in ["user", "assistant"] * 2 + ["user"]]
    body = sent("anthropic:m", *history)
    assert body["system"] == [{"type": "text", "text": "Be brief.", **CACHED}]
    marked = [uncached(each["content"]) != each["content"] for each in body["messages"]]
    assert marked == [False, False, True, False, True]
    assert "cache_control" not in str(sent("anthropic:m", extra={"cache_control": None}))


ALL = {"temperature": 0.5, "top_p": 0.9, "max_tokens": 4000, "parallel_tool_calls": False}
ADAPTIVE = {"thinking": {"type": "adaptive"}, "temperature": None}
SETTINGS = [
    ("openai:qwen3", ALL | {"stop": ("x",)}, ALL | {"stop": ["x"]}),
    ("openai:gpt-5", ALL, {"max_completion_tokens": 4000, "max_tokens": None, "top_p": None}),
    ("openai:gpt-5.2", ALL | {"reasoning_effort": "none"}, {"temperature": 0.5}),
    ("openai:gpt-4o", {"reasoning_effort": "high"}, {"reasoning_effort": None}),
    ("openai:o3", ALL | {"reasoning_effort": "none"}, {"reasoning_effort": "low", "top_p": None}),
    ("openai:gpt-5.2", {"reasoning_effort": "max"}, {"reasoning_effort": "xhigh"}),
    ("openai-responses:gpt-5.6", {"reasoning_effort": "max"}, {"reasoning": {"effort": "max"}}),
    ("openai:m", {"reasoning_effort": 5000}, {"reasoning_effort": "medium"}),
    ("openai:m", {"tool_choice": "any"}, {"tool_choice": "required"}),
    (
        "openai:m",
        {"tool_choice": "f"},
        {"tool_choice": {"type": "function", "function": {"name": "f"}}},
    ),
    (
        "openai:m",
        {"extra": {"stream_options": None, "seed": 1}},
        {"stream_options": None, "seed": 1},
    ),
    ("openai-responses:m", ALL, ALL | {"max_tokens": None, "max_output_tokens": 4000}),
    (
        "openai-responses:m",
        {"tool_choice": "f"},
        {"tool_choice": {"type": "function", "name": "f"}},
    ),
    (
        "openai-responses:m",
        {"reasoning_effort": "low", "extra": {"reasoning": {"summary": "auto"}}},
        {"reasoning": {"effort": "low", "summary": "auto"}},
    ),
    (
        "anthropic:claude-haiku-4-5",
        ALL | {"stop": ("x",), "tool_choice": "f"},
        {"temperature": 0.5, "top_p": None, "max_tokens": 4000, "stop_sequences": ["x"]}
        | {"tool_choice": {"type": "tool", "name": "f", "disable_parallel_tool_use": True}},
    ),
    (
        "anthropic:eu.anthropic.claude-sonnet-4-20250514-v1:0",
        ALL | {"reasoning_effort": "high"},
        {"thinking": {"type": "enabled", "budget_tokens": 2000}, "temperature": None},
    ),
    ("anthropic:claude-haiku-4-5", {"reasoning_effort": 20_000}, {"max_tokens": 36_000}),
    (
        "anthropic:claude-haiku-4-5",
        {"reasoning_effort": "low", "tool_choice": "any"},
        {"thinking": None},
    ),
    ("anthropic:claude-opus-4-6", ALL | {"reasoning_effort": "max"}, ADAPTIVE),
    (
        "anthropic:claude-opus-5",
        {"reasoning_effort": 9000},
        ADAPTIVE | {"output_config": {"effort": "high"}},
    ),
    (
        "anthropic:claude-opus-5",
        ALL | {"reasoning_effort": "none"},
        {"thinking": {"type": "disabled"}, "temperature": None},
    ),
    (
        "anthropic:claude-opus-5-5",
        {"reasoning_effort": "none"},
        {"thinking": None, "output_config": {"effort": "low"}},
    ),
]


@pytest.mark.parametrize(("name", "chosen", "expected"), SETTINGS)
def test_settings_take_the_form_that_the_model_accepts(name, chosen, expected):
    body = sent(name, **chosen)
    assert {key: body.get(key) for key in expected} == expected
    assert None not in body.values()


@pytest.mark.parametrize("api", APIS)
def test_tool_settings_are_left_out_without_tools(api):
    assert "tool_choice" not in sent(f"{api}:m", tools=(), tool_choice="auto", **ALL)


def test_extra_tools_join_the_agents_own():
    search = {"type": "web_search"}
    tools = sent("openai-responses:m", extra={"tools": [search]})["tools"]
    assert (tools[0]["name"], tools[1]) == ("lookup", search)


def test_stop_sequences_on_responses_are_refused_rather_than_ignored():
    with pytest.raises(ModelError, match="no 'stop' setting"):
        sent("openai-responses:m", stop=("x",))


class Line(msgspec.Struct):
    cents: Annotated[int, msgspec.Meta(ge=0)]
    kind: Literal["fee", "item"] = "item"


class Bill(msgspec.Struct):
    lines: list[Line]
    note: str | None = None


class Tree(msgspec.Struct):
    children: list["Tree"]


def test_a_strict_schema_is_closed_and_keeps_its_bounds_in_words():
    schema = strict(msgspec.json.schema(Bill))
    assert (schema["required"], schema["additionalProperties"]) == (["lines", "note"], False)
    assert list(schema["$defs"]) == ["Line"]
    assert schema["$defs"]["Line"]["properties"] == {
        "cents": {"type": "integer", "description": '{"minimum": 0}'},
        "kind": {"type": "string", "enum": ["fee", "item"], "description": '{"default": "item"}'},
    }


@pytest.mark.parametrize("kind", [Tree, dict[str, int], dict, Any, tuple[int, str], list])
def test_a_schema_that_strict_mode_would_change_is_not_enforced(kind):
    assert strict(msgspec.json.schema(msgspec.defstruct("Holder", [("held", kind)]))) is None


@pytest.mark.parametrize(
    ("name", "kind", "tools", "enforced", "in_words"),
    [
        ("openai:gpt-5", Bill, (LOOKUP,), True, False),
        ("openai:gpt-5", list[int], (), False, True),
        ("openai:qwen3", Bill, (), True, True),
        ("openai:qwen3", Bill, (LOOKUP,), False, True),
        ("openai-responses:gpt-5", Bill, (LOOKUP,), True, False),
        ("anthropic:claude-opus-5", Bill, (LOOKUP,), True, False),
        ("anthropic:claude-opus-5", Tree, (), False, True),
    ],
)
def test_an_output_schema_is_enforced_where_that_works(name, kind, tools, enforced, in_words):
    body = json.dumps(sent(name, output_schema=msgspec.json.schema(kind), tools=tools))
    assert ('"json_schema"' in body, "as JSON alone" in body) == (enforced, in_words)
