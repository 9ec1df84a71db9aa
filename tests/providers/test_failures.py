import asyncio
import base64
import time
import traceback
from email.utils import formatdate

import openai
import pytest

from refold.agents.model import ModelError
from refold.events.messages import text_of
from refold.events.requests import Settings
from refold.providers import OpenAIChat
from refold.providers.names import resolve_model
from tests.providers.calling import APIS, LOOKUP, call, drain, failure_of, reply_to, request
from tests.providers.picky import Picky, Turn
from tests.providers.server import KEY, Answer, Server, chunk, refusal, sse


def failure_now(model):
    with pytest.raises(ModelError) as caught:
        asyncio.run(drain(model))
    return caught.value


@pytest.mark.parametrize("api", ["openai", "anthropic"])
@pytest.mark.parametrize(
    ("status", "fields", "passing"),
    [
        *[(status, {}, False) for status in (400, 401, 402, 404, 413, 501)],
        *[(status, {}, True) for status in (408, 409, 429, 500, 529)],
        (429, {"code": "project_spend_limit_exceeded", "type": "insufficient_quota"}, False),
        (429, {"details": {"error_code": "enforced_spend_limit_reached"}}, False),
        (503, {"headers": {"x-should-retry": "false"}}, False),
    ],
)
def test_a_status_is_passing_or_permanent(api, status, fields, passing):
    error = failure_of(refusal(status, "Because.", **fields), api)
    assert (str(error), error.passing) == (f"{api}:m: status {status}: Because.", passing)


@pytest.mark.parametrize(
    ("headers", "seconds"),
    [
        ({"retry-after": "7"}, 7),
        ({"retry-after": "1", "retry-after-ms": "250"}, 0.25),
        ({"retry-after": formatdate(0, usegmt=True)}, 0),
        ({"retry-after": formatdate(2**33, usegmt=True)}, pytest.approx(2**33 - time.time(), 1e-5)),
        ({"retry-after": "soon"}, None),
        ({"retry-after": "inf"}, None),
    ],
)
def test_the_wait_that_a_server_asks_for_is_passed_on(headers, seconds):
    assert failure_of(refusal(429, "Slow down.", headers), "openai").retry_after == seconds


@pytest.mark.parametrize(
    ("api", "event", "code", "passing"),
    [
        ("openai", {"error": "The upstream died."}, "error", True),
        ("openai", {"error": {"code": 502, "message": "Bad."}}, "http_502", True),
        ("openai", chunk("error"), "error", True),
        ("openai", "{not json", "bad_stream", True),
        ("openai", {"choices": 7}, "bad_stream", True),
        ("openai-responses", {"type": "error", "code": "server_error"}, "server_error", True),
        (
            "openai-responses",
            {"type": "response.failed", "response": {"error": {"code": "invalid_prompt"}}},
            "invalid_prompt",
            False,
        ),
        *[
            ("anthropic", {"type": "error", "error": {"type": code}}, code, passing)
            for code, passing in [("overloaded_error", True), ("invalid_request_error", False)]
        ],
    ],
)
def test_an_error_inside_a_stream_is_an_error(api, event, code, passing):
    error = failure_of(sse(event), api)
    assert (error.code, error.passing) == (code, passing)


@pytest.mark.parametrize("api", APIS)
def test_a_dropped_connection_may_pass(api):
    error = failure_of(Answer(b": hello\n\n", then="drop"), api)
    assert (error.code, error.passing) == ("connection", True)


@pytest.mark.parametrize("api", APIS)
def test_an_answer_that_is_no_stream_says_so(api):
    page = Answer(b"<html>Welcome</html>", headers={"content-type": "text/html; charset=utf-8"})
    assert "sent text/html, not a stream" in str(failure_of(page, api))
    assert "No such model." in str(failure_of(refusal(200, "No such model."), api))


def test_a_silent_server_is_a_timeout():
    with Server(Answer(b"", then="hang")) as server:
        client = openai.AsyncOpenAI(base_url=server.url, api_key=KEY, timeout=0.1)
        error = failure_now(OpenAIChat("m", client))
    assert (error.code, error.passing) == ("timeout", True)


@pytest.mark.parametrize("api", APIS)
@pytest.mark.parametrize("in_stream", [False, True])
def test_a_key_that_the_server_echoes_is_masked(api, in_stream):
    words = f"Bad key {KEY}, also known as sk-abc***wxyz. " + "Sorry. " * 9000
    event = {"type": "error", "error": {"message": words, "code": KEY}}
    error = failure_of(sse(event) if in_stream else refusal(401, words, code=KEY), api)
    assert "Bad key ***, also known as ***" in str(error)
    assert KEY not in error.code + "".join(traceback.format_exception(error))
    assert len(str(error)) < 2100


def test_secrets_in_the_url_and_in_custom_headers_are_masked():
    with Server(lambda asked: refusal(403, f"{asked} open/sesame")) as server:
        client = openai.AsyncOpenAI(
            base_url=server.url.replace("//", "//ann:open%2Fsesame@"),
            api_key="x",
            default_headers={"x-gateway": "header-secret"},
            default_query={"key": "query-secret"},
        )
        text = str(failure_now(OpenAIChat("m", client)))
    assert "x-stainless" in text, "a short key must not eat other words"
    basic = base64.b64encode(b"ann:open/sesame").decode()
    assert not [s for s in ("sesame", basic, "header-secret", "query-secret") if s in text]


@pytest.mark.parametrize("way", ["header", "token", "token_provider"])
def test_a_token_is_masked_however_the_client_got_it(way):
    token = "opaque-token-0123456789"
    with Server(lambda asked: refusal(401, f"Bad {asked.headers['authorization']}")) as server:
        azure = {"azure_endpoint": server.root, "api_version": "1"}
        if way == "header":
            headers = {"Authorization": f"Custom {token}"}
            client = openai.AsyncOpenAI(base_url=server.url, api_key=KEY, default_headers=headers)
        elif way == "token":
            client = openai.AsyncAzureOpenAI(**azure, azure_ad_token=token)
        else:
            client = openai.AsyncAzureOpenAI(**azure, azure_ad_token_provider=lambda: token)
        text = str(failure_now(OpenAIChat("m", client)))
    assert text.endswith("***")


@pytest.mark.parametrize("api", ["openai", "anthropic"])
@pytest.mark.parametrize(
    ("variable", "value"),
    [
        ("API_KEY", "hunter2-hunter2\n"),
        ("API_KEY", "hunter2-hünter2"),
        ("BASE_URL", "http://ann:hunter2@127.0.0.1:hunter2/v1"),
        ("BASE_URL", "ftp://ann:hunter2@127.0.0.1/v1"),
    ],
)
def test_a_bad_setting_is_permanent_and_shows_no_secret(api, variable, value, monkeypatch):
    with Server(refusal(401, "Bad key.")) as server:
        server.point(monkeypatch)
        monkeypatch.setenv(f"{api.upper()}_{variable}", value)
        error = failure_now(resolve_model(f"{api}:m"))
    assert not error.passing
    assert "hunter2" not in "".join(traceback.format_exception(error))


@pytest.mark.parametrize("api", ["openai", "anthropic"])
def test_a_missing_key_names_its_variable(api, monkeypatch, tmp_path):
    with Server(refusal(401, "No key.")) as server:
        server.point(monkeypatch)
        monkeypatch.setenv("HOME", str(tmp_path))
        monkeypatch.delenv(f"{api.upper()}_API_KEY")
        error = failure_now(resolve_model(f"{api}:m"))
    assert f"{api.upper()}_API_KEY" in str(error)
    assert not error.passing


@pytest.mark.parametrize("api", APIS)
@pytest.mark.parametrize("then", ["drop", "hang"])
def test_a_whole_reply_counts_whatever_becomes_of_its_connection(api, then):
    picky = Picky(Turn("Hi"))
    assert text_of(reply_to(lambda asked: Answer(picky(asked), then=then), api).parts) == "Hi"


@pytest.mark.parametrize("api", APIS)
def test_plain_text_is_a_permanent_error_unless_it_is_a_stream(api):
    picky, plain = Picky(Turn("Hi")), {"content-type": "text/plain"}
    error = failure_of(Answer(b"The server is running.", headers=plain), api)
    assert (error.code, error.passing) == ("not_a_stream", False)
    assert text_of(reply_to(lambda asked: Answer(picky(asked), headers=plain), api).parts) == "Hi"


@pytest.mark.parametrize("api", ["openai", "anthropic"])
@pytest.mark.parametrize("key", ["hunter2\nhunter2", "hunter2-hunter2\r\n"])
def test_a_key_with_a_line_break_is_a_permanent_error(api, key, monkeypatch):
    with Server(Picky(Turn("Hi"))) as server:
        server.point(monkeypatch)
        monkeypatch.setenv(f"{api.upper()}_API_KEY", key)
        error = failure_now(resolve_model(f"{api}:m"))
    assert (str(error), error.passing) == (f"{api}:m: the API key has a line break in it", False)


def test_a_token_in_the_path_is_masked():
    with Server(lambda asked: refusal(404, f"No {asked.path}")) as server:
        client = openai.AsyncOpenAI(base_url=f"{server.root}/gateways/t0ken-4711/v1", api_key=KEY)
        text = str(failure_now(OpenAIChat("m", client)))
    assert text.endswith("No /gateways/***/v1/chat/completions")


def test_extra_tools_that_are_no_list_are_refused():
    asked = request(tools=(LOOKUP,), settings=Settings(extra={"tools": {"type": "web_search"}}))
    with (
        Server(b"") as server,
        pytest.raises(ModelError, match="'tools' in `extra` must be a list"),
    ):
        call(server, "openai:m", asked)
    assert not server.requests


@pytest.mark.parametrize(("model", "thinks"), [("3-5-haiku", False), ("3-7-sonnet", True)])
def test_a_claude_that_cannot_think_is_not_asked_to(model, thinks):
    with Server(refusal(400, "No.")) as server, pytest.raises(ModelError):
        call(
            server, f"anthropic:claude-{model}", request(settings=Settings(reasoning_effort="low"))
        )
    assert ("thinking" in server.requests[0].body) == thinks
