"""What JSON and UTF-8 cannot carry, sizes, and secrets."""

import json
from pathlib import Path

import pytest

from refold import Runtime, ToolContext, tool
from refold.events.values import MAX_BYTES
from refold.testing import Call, Reply
from tests.support import calling, result_texts, results, scripted, texts, watched


def stored(log):
    return "".join(repr(entry.event) for entry in log.follow(timeout=0))


def test_lone_surrogates_become_replacement_characters_everywhere(rt, ledger, caplog):
    caplog.set_level("CRITICAL", "refold")  # a captured traceback could not cross between workers

    def echo(text: str):
        ledger.add("ran")
        return {"text": text + "\udc80", "k\ud800": float("nan")}

    def fail():
        raise ValueError("bad \ud800")

    calls = [Call("echo", {"text": "a\ud800\x00"}), Call("fail")]
    agent, requests = watched(Reply("r\ud800", calls), "\ud83d\ude00", tools=[echo, fail])
    result = rt.run(agent, "u\udfff")
    user, reply, echoed, failed = texts(requests[1].messages)
    assert (user, reply, failed, result.output) == ("u\ufffd", "r\ufffd", "bad \ufffd", "😀")
    assert json.loads(echoed) == {"text": "a\ufffd\x00\ufffd", "k\ufffd": None}
    assert len(ledger["ran"]) == 1
    assert rt.log.messages(result.run_id)[:4] == list(requests[1].messages)
    assert rt.log.verify().ok


def test_a_large_result_is_stored_and_one_over_the_limit_is_one_error(rt, ledger):
    def dump(size: int):
        ledger.add("ran")
        return "x" * size

    replies = calling("dump", size=5_000_000), calling("dump", size=MAX_BYTES + 1), "Done."
    result = rt.run(scripted(*replies, tools=[dump]), "Go")
    large, excessive = results(rt.log, result.run_id)
    assert len(large.text) == 5_000_000
    assert excessive.is_error and "dump did run" in excessive.text and "33,554," in excessive.text
    assert len(ledger["ran"]) == 2


def test_large_results_that_overlap_do_not_exceed_a_record(rt):
    dump = tool(lambda: "x" * 25_000_000, name="dump", effect="read")
    assert rt.run(scripted(Reply(calls=[Call("dump")] * 3), "Done.", tools=[dump]), "Go").steps == 2


@pytest.mark.parametrize("depth", [150, 100_000])
def test_a_result_nested_too_deeply_is_an_error_result(rt, depth):
    def nest():
        value = []
        for _ in range(depth):
            value = [value]
        return value

    result = rt.run(scripted(calling("nest"), "Done.", tools=[nest]), "Go")
    assert "nested more than 100" in result_texts(rt.log, result.run_id)[0]


def test_credentials_in_exceptions_and_dependencies_never_reach_the_log(location):
    def fetch(ctx: ToolContext):
        key = ctx.deps["key"]
        raise OSError(f"https://bo:{key}@host/a?api_key={key}&page=2 Bearer {key} sk-{key}")

    with Runtime(location, deps={"key": "hunter2hunter2hunter2"}) as rt:
        result = rt.run(scripted(calling("fetch"), "Done.", tools=[fetch]), "Go")
        assert "page=2" in result_texts(rt.log, result.run_id)[0]
        assert "hunter2" not in stored(rt.log)


def test_p8_a_long_prompt_is_stored_once_and_the_log_grows_linearly(tmp_path):
    prompt = "".join(f"rule {number * 7919 % 100_003}. " for number in range(11_000))
    agent, sizes = scripted("Noted.", prompt=prompt), []
    with Runtime(tmp_path / "log") as rt:
        for turn in range(200):
            rt.run(agent, f"turn {turn}", thread="ann")
            sizes.append(sum(f.stat().st_size for f in Path(tmp_path / "log").rglob("*")))
        assert len(prompt) > 125_000
        assert stored(rt.log).count(prompt) == 1
    assert sizes[199] - sizes[99] < 100 * 4_000
