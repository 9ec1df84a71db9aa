import pytest

from refold.events.messages import Opaque, Reasoning, Text, Usage, text_of
from refold.events.requests import TextDelta, ToolCallDelta
from tests.providers.calling import APIS, call, calls_of, failure_of, reply_to
from tests.providers.picky import Picky, Turn, message_events
from tests.providers.server import Answer, Server, chat_stream, chunk, fragment, sse

A, B = '{"a": 1}', '{"b": 2}'


@pytest.mark.parametrize("api", APIS)
def test_deltas_add_up_to_the_reply(api):
    with Server(Picky(Turn("Grüße\u2028", [("f", A), ("g", B)], ["hm"]))) as server:
        *deltas, reply = call(server, f"{api}:m")
    assert [delta.delta for delta in deltas if type(delta) is TextDelta] == ["Grüße\u2028"]
    pieces = [delta for delta in deltas if type(delta) is ToolCallDelta and delta.delta]
    assert pieces == [ToolCallDelta(0, "f", A), ToolCallDelta(1, "g", B)]
    assert (text_of(reply.parts), calls_of(reply)) == ("Grüße\u2028", [("f", A), ("g", B)])
    assert (reply.finish, reply.usage) == ("tool_use", Usage(10, 5))
    assert reply.parts[0].text.endswith("hm")
    assert reply.request_id


PARALLEL = {
    "all at index 0": [fragment(A, "f", index=0, id="1"), fragment(B, "f", index=0, id="2")],
    "no index": [fragment("", "f", id="1"), fragment(A), fragment("", "f", id="2"), fragment(B)],
    "no index or id": [fragment(A, "f"), fragment(B, "f")],
    "empty ids": [fragment(A, "f", index=0, id=""), fragment("", "f", index=0, id=""), fragment(B)],
    "one id for both": [fragment(A, "f", index=0, id="1"), fragment(B, "f", index=1, id="1")],
    "one id and index": [fragment(A, "f", index=0, id="1"), fragment(B, "f", index=0, id="1")],
    "one id and index, in pieces": [
        piece
        for text in (A, B)
        for piece in (fragment("", "f", index=0, id="1"), fragment(text, index=0))
    ],
    "numbers as ids": [fragment({"a": 1}, "f", id=1), fragment({"b": 2}, "f", id=2)],
    "interleaved": [
        fragment(A[:3], "f", index=3, id="1"),
        fragment(B[:3], "f", index=7, id="2"),
        fragment(A[3:], index=3),
        fragment(B[3:], index=7),
    ],
    "interleaved by id": [
        fragment(A[:3], "f", id="1"),
        fragment(B[:3], "f", id="2"),
        fragment(A[3:], id="1"),
        fragment(B[3:], id="2"),
    ],
    "the name on every piece": [
        fragment(piece, "f", index=0, id=n)
        for n, text in (("1", A), ("2", B))
        for piece in [*text, ""]
    ],
    "a new id on every piece": [
        fragment("", "f", index=0, id="1"),
        fragment(A, index=0, id="2"),
        fragment(B, "f", index=1, id="3"),
    ],
}


@pytest.mark.parametrize("dialect", PARALLEL)
def test_parallel_calls_are_told_apart_whatever_the_label(dialect):
    reply = reply_to(sse(*PARALLEL[dialect], chunk("stop"), "[DONE]"), "openai")
    assert calls_of(reply) == [("f", A), ("f", B)]
    assert (reply.finish, reply.provider_finish) == ("tool_use", "stop")


@pytest.mark.parametrize(
    ("pieces", "expected"),
    [
        ([fragment("", "look", index=0, id="1"), fragment(A, "up", index=0)], [("lookup", A)]),
        ([fragment(A, "f", index=0, id="1")] * 2, [("f", A)]),
        ([fragment(A, "f", index=0)] * 2, [("f", A), ("f", A)]),
        ([fragment("", "f"), fragment("", "g")], [("f", ""), ("g", "")]),
        ([fragment("", "f", index=0), fragment("", "g", index=0)], [("f", ""), ("g", "")]),
        ([fragment("{", "f", index=0), fragment(B, "g", index=0)], [("f", "{"), ("g", B)]),
    ],
)
def test_an_echo_or_the_rest_of_a_name_is_not_a_second_call(pieces, expected):
    assert calls_of(reply_to(sse(*pieces, chunk("tool_calls")), "openai")) == expected


@pytest.mark.parametrize("api", APIS)
@pytest.mark.parametrize(("sent", "kept"), [('{"a": 1', '{"a": 1'), ("", "{")])
def test_arguments_cut_off_by_the_cap_never_look_whole(api, sent, kept):
    reply = reply_to(Picky(Turn(calls=[("f", sent)], capped=True)), api)
    assert (calls_of(reply), reply.finish) == ([("f", kept)], "max_tokens")


@pytest.mark.parametrize(
    ("api", "end"),
    [("openai", '"tool_calls"}'), ("openai-responses", ".completed"), ("anthropic", "stop_reason")],
)
def test_a_stream_that_just_ends_is_not_a_reply(api, end):
    error = failure_of(Picky(Turn("Hi", [("f", A)], cut_at=end)), api)
    assert (error.code, error.passing) == ("cut_off", True)


@pytest.mark.parametrize(
    "body", [b"", sse("[DONE]"), sse(chunk(content="a") | {"usage": {"x": 1}})]
)
def test_a_chat_stream_needs_a_choice_and_an_end(body):
    assert failure_of(body, "openai").code == "cut_off"


@pytest.mark.parametrize(
    "answer",
    [
        sse(chunk(content="é"), "[DONE]").rstrip(),
        chat_stream("é").replace(b"\n", b"\r\n"),
        b": waiting\n\n" + chat_stream("é").replace(b"data: ", b"data:"),
        Answer([bytes([byte]) for byte in chat_stream("?").replace(b"?", "é".encode())]),
        Answer(chat_stream("é"), then="hang"),
        Answer(chat_stream("é"), then="drop"),
        Answer(chat_stream("é"), headers={"content-type": "application/json"}),
    ],
)
def test_the_framing_of_a_chat_stream_does_not_matter(answer):
    assert reply_to(answer, "openai").parts == (Text("é"),)


def test_thinking_that_a_server_counts_only_in_the_total_is_output():
    usage = {"usage": {"prompt_tokens": 10, "completion_tokens": 5, "total_tokens": 115}}
    assert reply_to(sse(chunk("stop") | usage), "openai").usage == Usage(10, 105)


def test_p7_unsigned_thinking_is_shown_but_belongs_to_no_provider():
    thinking = [{"type": "thinking", "signature": ""}, {"type": "thinking_delta", "thinking": "hm"}]
    assert reply_to(sse(*message_events([thinking], "max_tokens")), "anthropic").parts == (
        Reasoning("hm"),
    )
    detail = {"type": "reasoning.text", "text": "hm", "format": "anthropic-claude-v1"}
    body = sse(chunk(reasoning="hm", reasoning_details=[detail]), chunk("length"))
    assert reply_to(body, "openai").parts == (Reasoning("hm"),)
    item = {"type": "reasoning", "id": "rs_1", "summary": [{"text": "hm"}]}
    body = sse({"type": "response.completed", "response": {"output": [item]}})
    assert reply_to(body, "openai-responses").parts == (Reasoning("hm"),)


def test_a_server_tools_blocks_are_kept_only_in_pairs():
    def search(call_id):
        start = {"type": "server_tool_use", "id": call_id, "name": "web_search", "input": {}}
        return [start, {"type": "input_json_delta", "partial_json": A}]

    found = {"type": "web_search_tool_result", "tool_use_id": "s1", "content": []}
    body = sse(*message_events([search("s1"), [found], search("s2")], "pause_turn"))
    reply = reply_to(body, "anthropic")
    assert all(type(part) is Opaque for part in reply.parts)
    assert [part.data for part in reply.parts] == [search("s1")[0] | {"input": {"a": 1}}, found]
    assert (reply.finish, reply.provider_finish) == ("other", "pause_turn")


def test_a_refusal_on_responses_is_text_with_its_own_finish():
    item = {"type": "message", "content": [{"type": "refusal", "refusal": "No."}]}
    done = {"type": "response.output_item.done", "item": item}
    end = {"type": "response.completed", "response": {"output": []}}
    reply = reply_to(sse(done, end), "openai-responses")
    assert (reply.parts, reply.finish) == ((Text("No."),), "refusal")
