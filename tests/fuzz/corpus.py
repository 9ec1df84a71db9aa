"""Sound inputs to start from, as JSON Lines. Between them they use every key that is read."""

import json
import tomllib

from tests.providers.picky import Turn, message_events, responses_events
from tests.providers.server import chunk, fragment


def _lines(values):
    return "\n".join(map(json.dumps, values)).encode()


def _call(name, arguments):
    return {"id": name, "type": "function", "function": {"name": "f", "arguments": arguments}}


def transcripts():
    media = [
        {"type": "text", "text": "Look"},
        {"type": "image_url", "image_url": {"url": "https://example.com/a.png", "detail": "low"}},
        {
            "type": "file",
            "file": {"filename": "a.pdf", "file_data": "data:application/pdf;base64,"},
        },
    ]
    working = [
        {"role": "system", "content": "Be brief."},
        {"role": "user", "content": "Hi", "name": "ann"},
        {"role": "assistant", "content": None, "tool_calls": [_call("a", "{}"), _call("b", "[")]},
        {"role": "tool", "tool_call_id": "b", "name": "f", "content": "2"},
        {"role": "tool", "tool_call_id": "a", "content": [{"type": "text", "text": "1"}]},
        {"role": "assistant", "content": "Done.", "reasoning_content": "Hm."},
    ]
    chatting = [
        {"role": "developer", "content": "Be kind."},
        {"role": "user", "content": media},
        {"role": "assistant", "content": None, "refusal": "No."},
        {"role": "user", "content": "Please"},
    ]
    schema = {"name": "f", "description": "Does it.", "parameters": {"type": "object"}}
    first = {"id": "a", "messages": working, "tools": [{"type": "function", "function": schema}]}
    second = {"id": 2, "messages": chatting}
    return [_lines([first]), _lines([second]), _lines([[first, second]])]


SEED = """
goal = "Write the report"
constraints = ["Be brief"]
mount_paths = ["data"]
project_id = "p"
ontology = [{ name = "report", entity_type = "file", description = "What is written" }]

[[acceptance_criteria]]
description = "It builds"
semantic_ac_key = "builds"
verify_command = "make -C 'the docs' all"
expected_artifacts = "out/report.md"
output_assertion = "done"
timeout_seconds = 1.5

[[acceptance_criteria]]
description = "It is short"
check = "short"
answer_only = true

[output_schema]
type = "object"
required = ["title"]
properties.title = { type = "string", pattern = "^[A-Z]", minLength = 1 }
properties.parts = { type = "array", items = { "$ref" = "#" }, default = [] }
"""


def toml_seeds():
    return [SEED.encode(), b'goal = "g"\nacceptance_criteria = ["a", "b"]\n']


def json_seeds():
    return [_lines([tomllib.loads(seed.decode())]) for seed in toml_seeds()]


def anthropic_streams():
    search = {"type": "server_tool_use", "id": "s", "name": "web_search", "input": {}}
    caller = {"type": "code_execution", "tool_id": "s"}
    blocks = [
        [
            {"type": "thinking", "thinking": "", "signature": ""},
            {"type": "thinking_delta", "thinking": "Hm."},
            {"type": "signature_delta", "signature": "s"},
        ],
        [{"type": "redacted_thinking", "data": "r"}],
        [search, {"type": "input_json_delta", "partial_json": '{"query": "q"}'}],
        [{"type": "web_search_tool_result", "tool_use_id": "s", "content": []}],
        [
            {"type": "text", "text": ""},
            {"type": "citations_delta", "citation": {"type": "char_location"}},
            {"type": "text_delta", "text": "So."},
        ],
        [
            {"type": "tool_use", "id": "t", "name": "f", "input": {}, "caller": caller},
            {"type": "input_json_delta", "partial_json": '{"a": 1}'},
        ],
    ]
    counts = {"input_tokens": 1, "cache_read_input_tokens": 2, "cache_creation_input_tokens": 3}
    usage = {"iterations": [counts], "output_tokens_details": {"thinking_tokens": 1}}
    late = {"type": "message_delta", "delta": {}, "usage": usage}
    return [
        _lines(message_events(blocks, "tool_use")),
        _lines([*message_events(blocks[-2:], "max_tokens"), late]),
    ]


def responses_streams():
    body = {"include": ["reasoning.encrypted_content"]}
    whole = list(responses_events(Turn("So.", [("f", '{"a": 1}')], ["Hm."]), body, 0))
    refusal = {"type": "message", "content": [{"type": "refusal", "refusal": "No."}]}
    ended = {
        "output": [{"type": "web_search_call", "id": "w"}, refusal],
        "incomplete_details": {"reason": "content_filter"},
        "usage": {
            "input_tokens": 3,
            "input_tokens_details": {"cached_tokens": 1, "cache_write_tokens": 1},
            "output_tokens_details": {"reasoning_tokens": 1},
        },
    }
    error = {"code": "server_error", "message": "Oh.", "metadata": {"raw": "x"}, "details": {}}
    return [
        _lines(whole),
        _lines([{"type": "response.incomplete", "response": ended}]),
        _lines([{"type": "response.failed", "response": {"error": error}}]),
    ]


def chat_streams():
    detail = {"type": "reasoning.text", "index": 0, "format": "anthropic-claude-v1"}
    usage = {
        "prompt_tokens": 3,
        "completion_tokens": 2,
        "total_tokens": 6,
        "prompt_tokens_details": {"cached_tokens": 1, "cache_write_tokens": 1},
        "completion_tokens_details": {"reasoning_tokens": 1},
    }
    calling = [
        chunk(reasoning="Hm", reasoning_details=[detail | {"text": "Hm"}]),
        chunk(reasoning_details=[detail | {"signature": "s"}], extra_content={"google": {}}),
        chunk(tool_calls=[fragment('{"a"', "f", index=0, id="1", extra_content={"google": 1})]),
        chunk(tool_calls=[fragment("{}", "g", index=1, id="2"), fragment(": 1}", index=0)]),
        chunk("tool_calls") | {"usage": usage},
    ]
    talking = [
        chunk(reasoning_content="Hm", content="So"),
        chunk(content=[{"thinking": [{"text": "."}]}, {"text": "."}]),
        chunk("length", refusal="No."),
    ]
    return [_lines(calling), _lines(talking)]
