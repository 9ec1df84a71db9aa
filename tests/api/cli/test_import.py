import json
import signal
import subprocess
import sys
from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from refold import Agent, Runtime, open_log
from refold.cli import importing, json_file
from refold.testing import Call, FunctionModel, Reply, ScriptedModel
from tests.api.cli.driver import refold, refold_process

AIRLINE = Path(__file__).parents[4] / "shared/data/transcripts/airline.jsonl"
FIND = {
    "type": "function",
    "function": {"name": "find", "description": "Find.", "parameters": {"type": "object"}},
}


def said(role, content, **more):
    return {"role": role, "content": content, **more}


def calls(*ids, name="find", arguments="{}"):
    function = {"name": name, "arguments": arguments}
    made = [{"id": each, "type": "function", "function": function} for each in ids]
    return said("assistant", None, tool_calls=made)


def result(call_id, content="found", **more):
    return said("tool", content, tool_call_id=call_id, **more)


def talk(*messages, id="t", tools=(FIND,)):
    return {"id": id, "messages": list(messages), "tools": list(tools)}


SYSTEM, HI, HELLO = said("system", "Be kind."), said("user", "Hi"), said("assistant", "Hello")
USUAL = talk(SYSTEM, HI, calls("a"), result("a"), HELLO, HI, calls("a"), result("a", "2"), HELLO)


@pytest.fixture(autouse=True)
def _in_an_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def write(*conversations):
    Path("in.jsonl").write_text("".join(json.dumps(each) + "\n" for each in conversations))
    return "in.jsonl"


def load(*conversations, options=(), status=0):
    return refold("import", write(*conversations), "--json", *options, status=status)


def exported(*options):
    return refold("export", "--format", "openai", *options).objects


def size():
    with open_log("agent.log") as log:
        return log.size()


@pytest.mark.skipif(not AIRLINE.exists(), reason=f"needs the transcripts at {AIRLINE}")
def test_a_hundred_real_conversations_come_back_exactly_and_verify():
    conversations = [json.loads(line) for line in AIRLINE.read_bytes().splitlines()]
    report = refold("import", AIRLINE, "--json").objects
    assert report == [{"conversations": 100, "unchanged": 0, "erased": 0, "runs": 860}]
    assert exported() == conversations
    refold("verify")


def test_each_user_turn_is_an_imported_run_whose_calls_really_ran():
    load(USUAL)
    runs = refold("runs", "--json").objects
    facts = [(r["thread"], r["status"], r["imported"], r["steps"], r["tools"]) for r in runs]
    assert facts == [("t", "completed", True, 2, ["find"])] * 2
    events = refold("show", runs[1]["run_id"], "--events", "--json").objects
    [finished] = [each["event"] for each in events if each["event"]["type"] == "tool_finished"]
    assert finished["content"][0]["text"] == "2"


PARTS = [{"type": "text", "text": "See"}, {"type": "image_url", "image_url": {"url": "data:,x"}}]
LEGACY_CALL = said("assistant", None, function_call={"name": "find", "arguments": "{}"})
ODD = {
    "ends on a user": talk(HI, HELLO, HI),
    "ends on a result": talk(HI, calls("a"), result("a")),
    "ends on a call": talk(HI, calls("a")),
    "user after result": talk(HI, calls("a"), result("a"), HI, HELLO),
    "several systems": talk(SYSTEM, said("system", "More"), HI, HELLO, SYSTEM, HELLO),
    "developer": talk(said("developer", "Be kind."), HI, HELLO),
    "empty system": talk(said("system", ""), HI, HELLO),
    "named system": talk(said("system", "Be kind.", name="policy"), HI),
    "two users, two assistants": talk(HI, HI, HELLO, HELLO),
    "assistant first": talk(SYSTEM, HELLO, HI),
    "out of order": talk(HI, calls("a", "b", "c"), result("c", "3"), result("a"), result("b", "2")),
    "unanswered": talk(HI, calls("a", "b"), result("b"), HELLO, HI, calls("c"), HI),
    "ids repeat in a reply": talk(HI, calls("a", "a"), result("a", "1"), result("a", "2"), HELLO),
    "empty id": talk(HI, calls(""), result("", "", name="find"), HELLO),
    "malformed arguments": talk(HI, calls("a", arguments='{"x": '), result("a"), HELLO),
    "arguments as an object": talk(HI, calls("a", arguments={"x": 1}), result("a"), HELLO),
    "undeclared tool": talk(HI, calls("a", name="web.search"), result("a"), HELLO),
    "no tools": talk(HI, calls("a"), result("a"), HELLO, tools=[]),
    "result under another name": talk(HI, calls("a"), result("a", name="other"), HELLO),
    "content lists": talk(said("user", PARTS), calls("a"), result("a", PARTS[:1]), HELLO),
    "legacy calls": talk(HI, LEGACY_CALL, said("function", "1", name="find"), HELLO),
    "refusal": talk(HI, said("assistant", None, refusal="No."), HI, said("assistant", "")),
    "odd tools": talk(HI, tools=[{"function": {"name": "a", "strict": True}}, {"type": "web"}]),
}


@pytest.mark.parametrize("conversation", ODD.values(), ids=ODD)
def test_an_odd_conversation_comes_back_as_it_was_and_only_once(conversation):
    load(conversation)
    assert exported() == [conversation]
    before = size()
    assert load(conversation).objects[0]["unchanged"] == 1
    assert size() == before


@st.composite
def exchanges(draw):
    ids = draw(st.lists(st.sampled_from(["a", "b", ""]), min_size=1, max_size=3))
    answered = draw(st.permutations(ids))[: draw(st.integers(0, len(ids)))]
    return [calls(*ids), *(result(each, draw(st.text(max_size=3))) for each in answered)]


PIECES = st.lists(exchanges() | st.sampled_from([[HI], [HELLO], [SYSTEM]]), max_size=6)


@settings(max_examples=40)
@given(first=PIECES, later=PIECES)
def test_a_conversation_that_grows_ends_as_if_it_came_whole(tmp_path_factory, first, later):
    where = ("--log", tmp_path_factory.mktemp("grown") / "log")
    for pieces in (first, first + later):
        conversation = talk(SYSTEM, HI, *(message for piece in pieces for message in piece))
        load(conversation, options=where)
        assert exported(*where) == [conversation]


BAD = {
    "not JSON": '{"id": "x", "messages": [',
    "a conversation is an object": "7",
    "its 'id' must be": json.dumps({"messages": [HI]}),
    "'messages' must be a list": json.dumps(talk(id="x")),
    "only a system message": json.dumps(talk(SYSTEM, id="x")),
    "message 2: a message's role": json.dumps(talk(HI, said("robot", "?"), id="x")),
    "message 2: a message must be an object": json.dumps(talk(HI, "Hi", id="x")),
    "message 2: a tool's result must": json.dumps(talk(HI, result("a"), id="x")),
    "message 3: no call with the id 'b'": json.dumps(talk(HI, calls("a"), result("b"), id="x")),
    "more than 1,000 calls": json.dumps(talk(HI, calls(*map(str, range(1001))), id="x")),
    "a tool has no 'function'": json.dumps(talk(HI, id="x", tools=[{}])),
    "line 1 has the id 't' too": json.dumps(talk(HI)),
    "nested more than 100": "{" + '"a":' + "[" * 100_000,
    "not UTF-8": '{"id": "caf\udce9"}',
}


@pytest.mark.parametrize("cause", BAD)
def test_a_bad_line_is_named_with_its_cause_before_anything_is_written(cause):
    lines = [json.dumps(USUAL), "", BAD[cause], json.dumps(talk(HI, id="last"))]
    Path("in.jsonl").write_text("\n".join(lines), errors="surrogateescape")
    error = refold("import", "in.jsonl", status=2).err
    assert error.startswith("refold: line 3: ") and cause in error
    assert not Path("agent.log").exists()


TWO = [talk(said("user", "Grüße\u2028"), HELLO, id="é"), USUAL]
LINES = [json.dumps(each, ensure_ascii=False) for each in TWO]
SAVED = {
    "array": json.dumps(TWO).encode(),
    "indented array": json.dumps(TWO, indent=2).encode(),
    "windows": "\r\n\r\n".join(LINES).encode("utf-8-sig"),
    "powershell": "\r\n".join(LINES).encode("utf-16"),
    "a line twice": "\n".join(LINES * 2).encode(),
}


@pytest.mark.parametrize("data", SAVED.values(), ids=SAVED)
def test_a_file_reads_alike_however_it_is_saved_and_wherever_its_chunks_end(data, monkeypatch):
    monkeypatch.setattr(json_file, "_CHUNK", 7)
    monkeypatch.setattr(importing, "BATCH", 1)
    Path("in.json").write_bytes(data)
    refold("import", "in.json")
    assert exported() == TWO


def test_a_pipe_can_be_imported_and_a_numeric_id_names_a_thread():
    command = [sys.executable, "-m", "refold", "import", "-", "--log", "agent.log"]
    subprocess.run(command, input=json.dumps(talk(HI, id=7)), text=True, check=True)
    assert exported() == [talk(HI, id="7")]


@pytest.mark.parametrize(
    ("changed", "what"),
    [
        (talk(SYSTEM, said("user", "Bye")), "message 2"),
        (talk(*USUAL["messages"], tools=[{"type": "web"}]), "its tools"),
    ],
)
def test_a_changed_conversation_is_refused_and_so_is_the_rest_of_its_file(changed, what):
    load(USUAL)
    before = size()
    error = load(talk(HI, id="new"), changed, status=2).err
    assert f"line 2: the log has a thread 't' that differs in {what}" in error
    assert size() == before


def test_importing_again_does_not_bring_back_what_was_erased():
    kept = talk(HI, HELLO, id="kept")
    load(USUAL, kept)
    refold("erase", "--thread", "t", "--yes")
    before = size()
    [report] = load(USUAL, kept).objects
    assert (report["erased"], report["unchanged"], size()) == (1, 1, before)
    assert exported() == [kept]


def test_p5_imported_runs_replay():
    load(*(conversation | {"id": name} for name, conversation in ODD.items()))
    refold("replay", "--all")


def test_a_fork_exports_with_its_own_prompt_and_the_turns_that_it_shares():
    agent = Agent("live", ScriptedModel(["Hello"]), "Be kind.")
    with Runtime("agent.log", [agent]) as runtime:
        runtime.run(agent, "Hi", thread="t")
        runtime.run(agent, "Hi", thread="t", run_id="r")
        refold("fork", "r", "--at", 0, "--prompt", "Be quick.", "--thread", "f")
        runtime.get(runtime.log.runs(thread="f")[0].run_id).wait(30)
    [fork] = exported("--thread", "f")
    assert fork["messages"] == [said("system", "Be quick."), HI, HELLO, HI, HELLO]


def test_p9_accounts_import_the_same_id_without_meeting():
    ours, theirs = talk(HI, HELLO), talk(said("user", "Secret"))
    load(theirs, options=["--account", "them"])
    load(ours, options=["--account", "us"])
    load(USUAL)
    assert exported("--account", "us") == [ours]
    assert exported("--thread", "t") == [theirs, ours, USUAL]


KILLED_IMPORT = """
import os, signal, sys
from refold.cli import main
from refold.store.local.store import LocalStore

commit, left = LocalStore.commit, int(sys.argv[1])

def dying(store, batches):
    global left
    done = commit(store, batches)
    if not (left := left - 1):
        os.kill(os.getpid(), signal.SIGKILL)
    return done

LocalStore.commit = dying
main(["import", "in.jsonl", "--log", "agent.log"])
"""
SEVERAL = [USUAL, ODD["out of order"] | {"id": "u"}, ODD["undeclared tool"] | {"id": "v"}]


def kill_import(commits):
    killed = subprocess.run([sys.executable, "-c", KILLED_IMPORT, str(commits)])
    assert killed.returncode == -signal.SIGKILL


@pytest.mark.parametrize("kills", [[3], [4], [5], [6], [8], [5, 1], [5, 2]], ids=str)
def test_p3_a_killed_import_resumes_even_if_its_file_has_grown(kills):
    write(*SEVERAL)
    for commits in kills:
        kill_import(commits)
    grown = [each | {"messages": [*each["messages"], HI, HELLO]} for each in SEVERAL]
    load(*grown)
    assert sorted(exported(), key=lambda each: each["id"]) == grown
    assert refold("pending", "--json").objects == []


def test_importing_another_file_leaves_a_killed_import_to_be_finished():
    write(*SEVERAL)
    kill_import(5)
    load(talk(HI, HELLO, id="w"))
    assert "finish that import first" in load(USUAL, status=2).err
    load(*SEVERAL)
    assert sorted(exported(), key=lambda each: each["id"])[:3] == SEVERAL


def test_p7_a_live_agent_goes_on_with_an_imported_thread_in_which_each_call_has_a_result():
    conversation = talk(SYSTEM, HI, calls("a", "b"), result("b"))
    load(conversation)
    seen = []
    model = FunctionModel(lambda request: seen.extend(request.messages) or "Sure")
    with Runtime("agent.log") as runtime:
        runtime.run(Agent("live", model, "Be quick."), "Well?", thread="t")
    assert [message.role for message in seen] == ["user", "assistant", "tool", "tool", "user"]
    more = [said("system", "Be quick."), said("user", "Well?"), said("assistant", "Sure")]
    assert exported() == [talk(*conversation["messages"], *more)]
    assert load(conversation).objects[0]["unchanged"] == 1


def test_live_runs_export_without_their_sub_agents_and_import_elsewhere():
    child = Agent("child", ScriptedModel(["Found"]))
    script = [Reply(calls=[Call("child", {"prompt": "Look"})]), "Done"]
    with Runtime("agent.log") as runtime:
        run = runtime.run(Agent("boss", ScriptedModel(script), "Lead.", [child.as_tool()]), "Go")
    [conversation] = exported()
    assert conversation["id"] == str(run.run_id)
    assert [m["content"] for m in conversation["messages"]] == [
        "Lead.",
        "Go",
        None,
        "Found",
        "Done",
    ]
    assert exported(str(run.run_id)[:6]) == [conversation]
    refold("export", "--format", "openai", "-o", "out.jsonl")
    assert Path("out.jsonl").stat().st_mode & 0o077 == 0
    refold_process("import", "out.jsonl", "--log", "other.log")
    assert exported("--log", "other.log") == [conversation]
    assert "no thread 'nope'" in refold("export", "--format=openai", "--thread=nope", status=2).err
