"""Agents that talk, through the real SDKs, to a server that refuses invalid requests."""

import asyncio
import json
import os
import signal
import subprocess
import sys
import threading

import msgspec
import pytest

from refold import Agent, Compaction, Image, Retry, Runtime, ToolContext, tool
from refold.events.messages import Reasoning
from refold.projections.steering import ContextMessage
from tests.providers.calling import APIS
from tests.providers.picky import Picky, Turn
from tests.providers.server import KEY, Answer, Server, chat_stream, chunk, fragment, refusal, sse

A, B = '{"order": "A"}', '{"order": "B"}'
THOUGHTS = ("First this.", "", None)
LOOK = Turn("Looking.", [("lookup", A)], THOUGHTS)
DONE = Turn("Done.", thoughts=["That is all."])
CUTS = {"openai": '"tool_calls"}', "openai-responses": ".completed", "anthropic": "stop_reason"}


class Desk:
    def __init__(self, path, server):
        self.path, self.server, self.looked_up = path, server, []

    def script(self, *turns):
        self.picky = Picky(*turns)
        self.server.answers = [self.picky]

    def agent(self, api, *tools, **options):
        async def lookup(order: str = "none") -> str:
            """Find an order."""
            self.looked_up.append(order)
            return f"Order {order} is paid."

        options = {"retry": Retry(base_delay=0.001)} | options
        return Agent("desk", f"{api}:m", tools=[lookup, *tools], **options)

    def run(self, agent, text="Hi"):
        """One turn of the thread, in a runtime of its own."""
        with Runtime(self.path, [agent]) as rt:
            result = rt.run(agent, text, thread="t")
            self.messages = list(rt.log.messages(result.run_id))
        return result

    def answers(self, agent, text="Hi"):
        result = self.run(agent, text)
        assert result.status == "completed", result.reason
        return result.output

    @property
    def last_request(self):
        return json.dumps(self.server.requests[-1].body)


@pytest.fixture
def desk(tmp_path, monkeypatch):
    with Server() as server:
        yield Desk(tmp_path / "log", server.point(monkeypatch))
        assert server.is_left(), "a closed runtime must leave no connection open"


every_api = pytest.mark.parametrize("api", APIS)


@every_api
def test_p7_signed_empty_and_redacted_thinking_survives_a_restart(desk, api):
    @tool(approval=True)
    def refund(order: str) -> str:
        """Refund an order."""
        return "Refunded."

    desk.script(LOOK, Turn(calls=[("refund", A)], thoughts=THOUGHTS), DONE)
    agent = desk.agent(api, refund)
    (item,) = (waiting := desk.run(agent)).pending
    with Runtime(desk.path, [agent]) as rt:
        rt.approve(item.id, by="bo")
        assert rt.get(waiting.run_id).wait().output == "Done."
    assert desk.answers(agent, "Thanks") == "Done."
    assert desk.last_request.count("First this.") == 2
    if api == "anthropic":
        blocks = desk.server.requests[-1].body["messages"][1]["content"]
        kinds = ["thinking", "thinking", "redacted_thinking", "text", "tool_use"]
        assert [block["type"] for block in blocks] == kinds


@pytest.mark.parametrize("order", [APIS, APIS[::-1]])
def test_p7_a_thread_changes_provider_between_turns(desk, order):
    for turn, api in enumerate(order * 2):
        desk.script(Turn("Looking.", [("lookup", A)], [f"By {api}."]), DONE)
        assert desk.answers(desk.agent(api)) == "Done."
        assert [other for other in APIS if f"By {other}." in desk.last_request] == [api]
        assert desk.last_request.count("Order A is paid.") == turn + 1


@every_api
@pytest.mark.parametrize("ending", ["cancel", "timeout", "reject"])
def test_p7_each_call_has_one_result_however_it_ended(desk, api, ending):
    entered = threading.Event()

    @tool(effect="read", approval=ending == "reject", timeout=0.01 if ending == "timeout" else 60)
    async def stall() -> str:
        """Never return."""
        entered.set()
        await asyncio.Event().wait()

    desk.script(Turn(calls=[("lookup", A), ("stall", "")], thoughts=THOUGHTS), DONE)
    agent = desk.agent(api, stall)
    with Runtime(desk.path, [agent]) as rt:
        handle = rt.start(agent, "Hi", thread="t")
        if ending == "cancel":
            assert entered.wait(10)
            handle.cancel()
        elif ending == "reject":
            rt.reject(handle.wait().pending[0].id, by="bo")
        assert handle.wait().status == ("aborted" if ending == "cancel" else "completed")
    assert desk.answers(agent, "And now?") == "Done."
    assert desk.looked_up == ["A"]


KILLED = """
import os, signal, sys
from refold import Agent, Runtime
async def lookup(order: str = "none") -> str:
    "Find an order."
    if order == "B":
        os.kill(os.getpid(), signal.SIGKILL)
    return "Paid."
agent = Agent("desk", "anthropic:m", tools=[lookup])
with Runtime(sys.argv[1], [agent]) as rt:
    rt.run(agent, "Hi", thread="t", run_id="killed")
"""


def test_p7_history_is_sendable_after_a_kill_in_the_second_of_two_calls(desk):
    desk.script(Turn(calls=[("lookup", A), ("lookup", B)], thoughts=THOUGHTS), DONE)
    child = subprocess.run([sys.executable, "-c", KILLED, desk.path], env=os.environ, check=False)
    assert child.returncode == -signal.SIGKILL
    agent = desk.agent("anthropic")
    with Runtime(desk.path, [agent]) as rt:
        handle = rt.get("killed")
        assert [item.kind for item in handle.wait().pending] == ["unknown_outcome"]
        handle.cancel()
    assert desk.answers(agent, "And now?") == "Done."
    assert "First this." in desk.last_request
    assert (desk.looked_up, desk.picky.answered) == ([], 2)


@every_api
def test_p7_a_cancelled_reply_keeps_its_text_and_frees_its_connection(desk, api):
    cut = Picky(Turn("Half a", [("lookup", A)], THOUGHTS, cut_at='"name": "lookup"'))
    desk.server.answers = [lambda asked: Answer(cut(asked), then="hang")]
    agent = desk.agent(api)
    with Runtime(desk.path, [agent]) as rt:
        handle = rt.start(agent, "Hi", thread="t")
        next(each for each in handle.stream() if "Half a" in repr(each))
        handle.cancel()
        assert handle.wait().status == "aborted"
        assert desk.server.is_left()
    desk.script(DONE)
    assert desk.answers(agent, "Go on") == "Done."
    assert "Half a" in desk.last_request


def test_p7_thinking_cut_before_its_signature_never_goes_back(desk):
    desk.script(Turn(thoughts=["Unsigned."], cut_at="signature_delta"), LOOK, DONE)
    assert desk.answers(desk.agent("anthropic")) == "Done."
    assert "Unsigned." not in desk.last_request


@every_api
@pytest.mark.parametrize("strategy", ["truncate", "summarize"])
@pytest.mark.parametrize("keep", range(1, 7))
def test_p7_compaction_leaves_a_history_that_the_server_takes(desk, api, strategy, keep):
    worker, summarizer = Picky(*[LOOK, LOOK, DONE] * 3), Picky(Turn("A summary.", thoughts=["Hm."]))
    desk.server.answers = [lambda asked: (worker if "tools" in asked.body else summarizer)(asked)]
    agent = desk.agent(api, compaction=Compaction(tokens=10 * keep, keep=keep, strategy=strategy))
    with Runtime(desk.path, [agent]) as rt:
        outputs = [rt.run(agent, f"Question {n}", thread="t").output for n in range(3)]
    assert worker.refused + summarizer.refused == []
    assert outputs == ["Done."] * 3
    assert desk.last_request.count("is paid") < 6


@pytest.mark.parametrize("change", ["prompt", "tools"])
def test_p7_bound_thinking_is_dropped_when_what_precedes_it_changes(desk, change):
    def wave() -> None:
        """Wave."""

    desk.script(LOOK, DONE, Turn(calls=[("lookup", B)], thoughts=["Afresh."]), DONE)
    desk.answers(desk.agent("anthropic"))
    assert any(type(part) is Reasoning for each in desk.messages for part in each.parts)
    changed = (
        desk.agent("anthropic", wave)
        if change == "tools"
        else desk.agent("anthropic", prompt="New.")
    )
    assert desk.answers(changed) == "Done."
    assert "First this." not in desk.last_request
    assert "Afresh." in desk.last_request


class Verdict(msgspec.Struct):
    paid: bool


def test_p7_bound_thinking_is_dropped_when_the_output_type_changes(desk):
    desk.script(LOOK, DONE, Turn('{"paid": true}'))
    desk.answers(desk.agent("anthropic"))
    assert desk.answers(desk.agent("anthropic", output=Verdict)) == Verdict(True)


@pytest.mark.parametrize("target", ["system", "suffix_system"])
def test_p7_bound_thinking_and_a_context_message_get_along(desk, target):
    async def remind(ctx: ToolContext) -> str:
        """Set a reminder."""
        ctx.add_context(ContextMessage("tone", "Be kind.", target=target, persistent=True))
        return "Set."

    desk.script(Turn(calls=[("remind", "")], thoughts=THOUGHTS), LOOK, DONE)
    assert desk.answers(desk.agent("anthropic", remind)) == "Done."
    assert "Be kind." in desk.last_request


@every_api
def test_a_typed_answer_follows_an_image_from_a_tool(desk, api):
    async def scan() -> Image:
        """Scan the receipt."""
        return Image("data:image/png;base64,UkVDRUlQVA==")

    desk.script(Turn(calls=[("scan", ""), ("lookup", A)]), Turn('{"paid": true}'))
    assert desk.answers(desk.agent(api, scan, output=Verdict)) == Verdict(True)
    assert "UkVDRUlQVA==" in desk.last_request


@pytest.mark.parametrize("marks", [{}, {"index": 0}, {"index": 0, "id": "same"}, {"id": ""}])
def test_calls_with_odd_ids_and_the_wrong_label_each_run_once(desk, marks):
    calls = sse(fragment(A, "lookup", **marks), fragment(B, "lookup", **marks), chunk("stop"))
    desk.server.answers = [calls, calls, Picky(DONE)]
    assert desk.answers(desk.agent("openai")) == "Done."
    assert desk.looked_up == ["A", "B"] * 2


@every_api
@pytest.mark.parametrize("arguments", ['{"order": "A', "", '{"order": "A"'])
def test_arguments_cut_off_by_the_cap_are_never_run(desk, api, arguments):
    desk.script(Turn(calls=[("lookup", arguments)], capped=True), DONE)
    assert desk.answers(desk.agent(api)) == "Done."
    assert desk.looked_up == []
    assert [each.parts[0].is_error for each in desk.messages if each.role == "tool"] == [True]


@every_api
@pytest.mark.parametrize("ending", [b"", sse({"type": "error", "error": {"type": "api_error"}})])
def test_a_broken_stream_runs_no_tool_and_doubles_no_text(desk, api, ending):
    broken = Picky(Turn("Done.", [("lookup", A)], cut_at=CUTS[api]))
    desk.server.answers = [lambda asked: broken(asked) + ending, Picky(DONE)]
    assert desk.answers(desk.agent(api)) == "Done."
    assert [each.text for each in desk.messages] == ["Hi", "Done."]

    desk.server.answers.pop()
    assert desk.run(desk.agent(api)).status == "failed"
    assert (desk.looked_up, len(desk.server.requests)) == ([], 2 + Retry().attempts)


@every_api
def test_a_permanent_error_is_tried_once_and_its_key_stays_out_of_the_log(desk, api):
    desk.server.answers = [refusal(401, f"The key {KEY} is wrong.")]
    agent = desk.agent(api)
    with Runtime(desk.path, [agent]) as rt:
        result = rt.run(agent, "Hi")
        recorded = repr(list(rt.log.events(result.run_id)))
    assert (result.status, len(desk.server.requests)) == ("failed", 1)
    assert "The key *** is wrong." in recorded
    assert KEY not in recorded


def test_a_character_split_between_two_deltas_is_stored_and_sent_back(desk):
    desk.server.answers = [chat_stream("\ud83d", "\ude00 and \ud83d"), Picky(DONE)]
    assert desk.answers(desk.agent("openai")) == "😀 and \ufffd"
    assert desk.answers(desk.agent("openai")) == "Done."
