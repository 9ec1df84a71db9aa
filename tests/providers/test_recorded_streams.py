"""Streams recorded from real providers, served through the real SDKs.

Counts and finish reasons were read off the files by eye. Text and arguments are picked out of
their bytes with regular expressions, which share nothing with the code under test.
"""

import json
import re
from pathlib import Path

import pytest

from refold.events.messages import Reasoning, Usage, text_of
from refold.events.requests import ReasoningDelta, TextDelta, ToolCallDelta
from tests.providers.calling import call, calls_of, failure_of, request, result, said
from tests.providers.server import Answer, Server

STREAMS = Path(__file__).parents[3] / "shared/data/streams"
pytestmark = pytest.mark.skipif(not STREAMS.exists(), reason="the shared streams are absent")

# The finish; tokens in, out, read from the cache and spent on reasoning; the tools called.
TABLE = """
anthropic-compaction-cache-usage                end_turn   55377  91 55096   0
anthropic-max-tokens-inside-tool-json           max_tokens   450 124     0   0 make_file
anthropic-parallel-tools-no-args tool_use 542 62 0 0 pelican_name_generator pelican_name_generator
anthropic-redacted-thinking                     end_turn      92 189     0   0
anthropic-server-tool-then-tool-use             tool_use    1591 175     0   0 get_exchange_rate
anthropic-thinking-signature                    end_turn      43 282     0   0
anthropic-thinking-then-tool-use                tool_use     598  92     0  53 fixed_version
anthropic-tool-use                              tool_use     633  75     0   0 weather
deepseek-chat-reasoning-content                 end_turn       6 212     0 198
deepseek-chat-tool-call                         tool_use     348  65     0   0 weather
deepseek-responses-tool-call                    tool_use     366  59   256  14 get_temperature
edited-anthropic-refusal                        refusal       20   0     0   0
edited-openrouter-chat-null-arguments           tool_use      57  17     0   0 llm_version
groq-chat-reasoning-tool-call                   tool_use     304  49     0  23 get_something_by_name
mistral-chat-thinking-content-list              end_turn      10 232     0   0
mistral-chat-tool-call                          tool_use     159  28   128   0 weather
ollama-chat-reasoning-tool-call                 tool_use     195 140     0   0 weather
openai-chat-json-schema                         end_turn      79  14     0   0
openai-chat-length-cutoff                       max_tokens    79   1     0   0
openai-chat-parallel-tools-fragmented       tool_use 149 60 0 0 GetWeatherArgs get_stock_price
openai-chat-parallel-tools-usage            tool_use 364 40 0 0 get_country get_product_name
openai-chat-refusal                             refusal       79  11     0   0
openai-chat-text-after-tool                     end_turn      78   9     0   0
openai-chat-three-choices                       end_turn      79  42     0   0
openai-chat-tool-call                           tool_use      53  15     0   0 get_capital
openai-responses-encrypted-reasoning-tool-call  tool_use      53 469     0 448 final_result
openai-responses-text-after-tool                end_turn     278   9     0   0
openai-responses-tool-call                      tool_use     255  16     0   0 get_capital
openrouter-chat-kimi-leading-space              tool_use      56  12     0   0 llm_version
openrouter-chat-reasoning-details-tool-call     tool_use     626 106     0  54 reasoning_weather
openrouter-chat-reasoning-signature             end_turn      43  36     0  13
openrouter-chat-repeated-tool-name              tool_use      57  17     0   0 llm_version
snowflake-chat-text                             end_turn      22   5     0   0
zai-chat-thinking                               end_turn      13 564     0 561
"""
REPLIES = {row.split()[0]: row.split()[1:] for row in TABLE.strip().splitlines()}
ERRORS = {
    "groq-chat-error-midstream": ("Tool call validation failed", True),
    "openrouter-chat-error-midstream": ("Token limit reached", False),
}

# What stands before each piece of text, of reasoning and of arguments.
MARKS = {
    "anthropic": ('"text_delta","text"', '"thinking_delta","thinking"', '"partial_json"'),
    "openai": (
        '"(?:content|refusal)"',
        r'"reasoning(?:_content)?"|:\[{"type":"text","text"',
        '"arguments"',
    ),
    "openai-responses": [
        f'"response.{kind}.delta".*"delta"'
        for kind in ("output_text", "reasoning_text", "function_call_arguments")
    ],
}


def api_of(name):
    return (
        "anthropic" if "anthropic" in name else "openai" if "chat" in name else "openai-responses"
    )


def strings_after(mark, raw):
    return [json.loads(text) for text in re.findall(rf'(?:{mark}): ?("(?:[^"\\]|\\.)*")', raw)]


def test_every_recorded_stream_has_an_expectation():
    assert {path.stem for path in STREAMS.iterdir()} == {*REPLIES, *ERRORS}


@pytest.mark.parametrize("name", REPLIES)
def test_a_recorded_stream_gives_its_reply_and_its_signatures_go_back(name):
    body, api = (STREAMS / f"{name}.sse").read_bytes(), api_of(name)
    # Leave out other choices, and the arguments of a tool that the server ran itself.
    others = r'"choices":\[{"index":[12].*' + ('|"index":1,.*' if "server-tool" in name else "")
    raw = re.sub(others, "", body.decode())
    text, thought, arguments = ("".join(strings_after(mark, raw)) for mark in MARKS[api])
    finish, *counts = REPLIES[name][:5]
    given, written, cached, reasoning = map(int, counts)

    with Server(Answer([body[n : n + 61] for n in range(0, len(body), 61)])) as server:
        *deltas, reply = call(server, f"{api}:m")
        answer = said("assistant", *reply.parts)
        history = [said("user", "Hi"), answer, *map(result, answer.calls), said("user", "And?")]
        call(server, f"{api}:m", request(*history))

    assert reply.finish == finish
    assert reply.usage == Usage(given, written, cached, 0, reasoning)
    assert text_of(reply.parts) == text
    assert "".join(part.text for part in reply.parts if type(part) is Reasoning) == thought
    assert [tool for tool, _ in calls_of(reply)] == REPLIES[name][5:]
    assert "".join(text for _, text in calls_of(reply)) == arguments
    assert all(f'"{each.id}"' in raw for each in answer.calls)
    for kind, whole in ((TextDelta, text), (ReasoningDelta, thought), (ToolCallDelta, arguments)):
        assert "".join(delta.delta for delta in deltas if type(delta) is kind) == whole
    claudes = bool(re.search('signature_delta|redacted_thinking|"anthropic-claude-v1"', raw))
    assert any(part.bound for part in reply.parts if type(part) is Reasoning) is claudes
    finished = re.sub(r'.*"response\.(output_item\.added|completed)".*', "", raw)
    for secret in strings_after('"(?:signature|data|encrypted_content)"', finished):
        assert secret in json.dumps(server.requests[1].body)


@pytest.mark.parametrize("name", ERRORS)
def test_a_recorded_error_inside_a_stream_is_an_error(name):
    error = failure_of((STREAMS / f"{name}.sse").read_bytes(), api_of(name))
    words, passing = ERRORS[name]
    assert words in str(error)
    assert error.passing is passing
