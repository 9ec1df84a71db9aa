"""Cancels, deadlines, timeouts, stop conditions and retries."""

import asyncio
import threading

import pytest

from refold import (
    Agent,
    AlreadyDecided,
    InvalidInput,
    ModelError,
    Price,
    Retry,
    Runtime,
    Stop,
    TextDelta,
    ToolContext,
    UnknownOutcome,
    Usage,
    tool,
)
from refold.actors import tool as tool_actor
from refold.events.messages import Text
from refold.events.requests import Completion
from refold.testing import Call, FunctionModel, Reply
from tests.support import (
    Gate,
    assert_sendable,
    calling,
    result_texts,
    scripted,
    tags,
    texts,
    watched,
)

QUICKLY = Retry(base_delay=0.001)


class Streaming:
    """Each attempt plays the next list: text is streamed, an error raised, and `...` hangs."""

    name = "streaming"

    def __init__(self, *attempts):
        self.attempts, self.hanging = list(attempts), threading.Event()

    async def stream(self, request):
        attempt = self.attempts.pop(0)
        for item in attempt:
            if item is ...:
                self.hanging.set()
                await asyncio.Event().wait()
            elif isinstance(item, Exception):
                raise item
            elif item is None:
                return
            else:
                yield TextDelta(item)
        yield Completion((Text("".join(attempt)),))


@tool(effect="read")
def look(n: int = 0):
    return "ok"


def test_p7_a_cancel_keeps_the_partial_text_and_the_next_request_is_valid(location):
    model = Streaming([*"0123456789", ...])
    with Runtime(location) as rt:
        handle = rt.start(Agent("agent", model), "Count", thread="ann")
        model.hanging.wait()
        handle.cancel("changed my mind")
        result = handle.wait()
        handle.cancel()
        with pytest.raises(AlreadyDecided, match="has ended"):
            handle.send("Hello?")
    assert (result.status, str(result.reason)) == ("aborted", "cancelled: changed my mind")
    assert result.output == "0123456789"
    agent, requests = watched("Done.")
    with Runtime(location) as rt:
        rt.run(agent, "Go on", thread="ann")
    said = [(message.text, message.incomplete) for message in requests[0].messages]
    assert said == [("Count", False), ("0123456789", True), ("Go on", False)]


def test_another_runtime_can_cancel_a_run_and_send_it_messages(location):
    gate = Gate()
    wait = tool(gate.pass_through, name="wait", effect="read")
    agent, requests = watched(calling("wait"), "Done.", tools=[wait])
    model = Streaming(["Hm", ...])
    with Runtime(location) as owner, Runtime(location) as other:
        run = owner.start(agent, "Go").run_id
        gate.wait()
        other.get(run).send("Also this")
        gate.open()
        assert other.get(run).wait().output == "Done."
        assert texts(requests[1].messages) == ["Go", "", "null", "Also this"]

        run = owner.start(Agent("slow", model), "Go").run_id
        model.hanging.wait()
        other.get(run).cancel()
        assert other.get(run).wait().output == "Hm"


def test_a_message_sent_during_the_last_reply_starts_another_step(rt):
    gate = Gate()
    agent = Agent("agent", FunctionModel(lambda r: gate.pass_through() or r.messages[-1].text))
    handle = rt.start(agent, "first")
    gate.wait()
    handle.send("second")
    gate.open()
    assert handle.wait().output == "second"


def test_a_deadline_interrupts_a_model_call_and_ends_a_waiting_run(rt):
    hanging = Agent("hanging", Streaming(["Hm", ...]), stop=Stop(seconds=0.05))
    assert rt.run(hanging, "Go").reason.code == "timeout"
    gated = scripted(
        calling("pay"),
        tools=[tool(look.callback.function, name="pay", approval=True)],
        stop=Stop(seconds=0.3),
    )
    run = rt.start(gated, "Go").run_id
    next(e for e in rt.log.follow() if e.stream == run and e.event.tag == "run_finished")
    assert rt.get(run).wait().reason.code == "timeout"
    assert rt.log.pending() == []
    assert_sendable(rt.log.messages(run))


def test_p7_cancelling_interrupts_a_read_and_answers_the_calls_after_it(rt):
    gate, noticed = Gate(), []

    @tool(effect="read")
    def wait(ctx: ToolContext):
        noticed.append(ctx)
        gate.pass_through()

    pay = tool(lambda: "paid", name="pay")
    calls = [Call("look"), Call("wait"), Call("pay")]
    handle = rt.start(scripted(Reply(calls=calls), tools=[look, wait, pay]), "Go")
    gate.wait()
    next(chunk for chunk in handle.stream() if chunk.event.tag == "tool_finished")
    handle.cancel()
    handle.wait()
    gate.open()
    assert result_texts(rt.log, handle.run_id) == [
        "ok",
        "Tool was interrupted: the run was aborted (cancelled)",
        "Tool not run: the run was aborted (cancelled)",
    ]
    assert noticed[0].cancelled


def test_p2_cancelling_lets_a_payment_under_way_bring_its_result(rt):
    gate = Gate()
    pay = tool(lambda: gate.pass_through() or "paid", name="pay")
    handle = rt.start(scripted(Reply(calls=[Call("pay")] * 2), tools=[pay]), "Go")
    gate.wait()
    handle.cancel()
    gate.open()
    assert handle.wait().pending == ()
    assert [text[:12] for text in result_texts(rt.log, handle.run_id)] == ["paid", "Tool not run"]


def test_p2_a_payment_that_outlasts_a_cancel_stays_unknown_until_its_result_comes(rt, monkeypatch):
    monkeypatch.setattr(tool_actor, "GRACE_SECONDS", 0)
    gate = Gate()
    pay = tool(lambda: gate.pass_through() or "paid", name="pay")
    handle = rt.start(scripted(calling("pay"), tools=[pay]), "Go")
    gate.wait()
    handle.cancel()
    result = handle.wait()
    assert (result.status, result.pending[0].kind) == ("aborted", "unknown_outcome")
    assert result_texts(rt.log, handle.run_id)[0].startswith("Outcome unknown")
    gate.open()
    decided = next(entry.event for entry in rt.log.follow() if entry.event.tag == "decided")
    assert (decided.by, decided.content, rt.log.pending()) == ("tool", "paid", [])


@pytest.mark.parametrize(
    ("effect", "attempts", "status"),
    [("read", 1, "completed"), ("idempotent", 3, "waiting"), ("once", 1, "waiting")],
)
def test_p2_a_timeout_fails_only_a_read_and_repeats_only_what_is_safe(rt, effect, attempts, status):
    @tool(effect=effect, timeout=0.01)
    async def hang():
        await asyncio.Event().wait()

    result = rt.run(scripted(calling("hang"), "Done.", tools=[hang]), "Go")
    assert (result.status, tags(rt.log, result.run_id).count("tool_started")) == (status, attempts)
    told = result.pending[0].reason if result.pending else result_texts(rt.log, result.run_id)[0]
    assert told == "Tool timed out after 0.01 s"


def test_p2_no_reconciler_is_believed_while_a_timed_out_call_still_runs(rt, ledger):
    gate = Gate()

    @tool(timeout=0.2)
    def pay():
        gate.pass_through()
        return "paid"

    pay.reconciler(lambda ctx: ledger.add("asked"))
    handle = rt.start(scripted(calling("pay"), "Done.", tools=[pay]), "Go")
    assert handle.wait().status == "waiting"
    gate.open()
    next(entry for entry in rt.log.follow() if entry.event.tag == "run_finished")
    assert (ledger["asked"], result_texts(rt.log, handle.run_id)) == ([], ["paid"])


def test_a_tool_can_say_that_it_does_not_know(rt):
    def pay():
        raise UnknownOutcome("the bank hung up")

    (item,) = rt.run(scripted(calling("pay"), tools=[pay]), "Go").pending
    assert (item.kind, item.reason) == ("unknown_outcome", "the bank hung up")
    with pytest.raises(InvalidInput, match="takes result or error or retry"):
        rt.approve(item.id, by="bo")
    with pytest.raises(InvalidInput, match="exactly one"):
        rt.settle(item.id, by="bo")
    rt.get(item.run_id).cancel()
    with pytest.raises(AlreadyDecided, match="nothing more can run"):
        rt.settle(item.id, by="bo", retry=True)


PRICED = {"prices": {"testing:function": Price(input=1000, cached_input=100, output=2000)}}
COSTLY = Reply("Looking.", [Call("look")], Usage(1000, 100, cached_input_tokens=500))


@pytest.mark.parametrize(
    ("replies", "options", "code", "steps", "ran"),
    [
        ([COSTLY] * 9, {"max_iterations": 3}, "max_iterations", 3, 3),
        ([COSTLY] * 9, {"stop": Stop(tokens=2200)}, "token_budget", 2, 2),
        ([COSTLY] * 9, {"stop": Stop(cost=2), **PRICED}, "cost_budget", 3, 3),
        (
            [calling("x"), COSTLY, *[calling("x")] * 9],
            {"stop": Stop(errors=2)},
            "consecutive_errors",
            4,
            1,
        ),
        ([calling("x"), COSTLY, COSTLY], {"stop": Stop(on_tool=("look",))}, "stop_tool", 2, 1),
        ([calling("look"), COSTLY], {"stop": Stop(on_text=r"^Look")}, "stop_text", 2, 1),
        ([COSTLY] * 9, {"stop": Stop(repeats=3)}, "loop", 3, 2),
        ([calling("look", n=n % 2) for n in range(9)], {"stop": Stop(repeats=2)}, "loop", 4, 3),
        (
            [*(calling("look", n=n) for n in range(9)), "Done."],
            {"stop": Stop(repeats=2)},
            "end_turn",
            10,
            9,
        ),
    ],
)
def test_a_stop_condition_ends_the_run_before_more_is_spent_and_keeps_its_work(
    rt, replies, options, code, steps, ran
):
    agent, requests = watched(*replies, tools=[look], **options)
    result = rt.run(agent, "Go")
    assert (result.reason.code, result.steps, len(requests)) == (code, steps, steps)
    assert result_texts(rt.log, result.run_id).count("ok") == ran
    assert result.cost == pytest.approx(0.75 * steps if "prices" in options else 0)
    assert_sendable(rt.log.messages(result.run_id))


def test_effort_changes_the_budget_and_the_reasoning(rt):
    agent, requests = watched(*[COSTLY] * 20, tools=[look], max_iterations=4)
    for effort, steps, reasoning in (("low", 2, "low"), ("medium", 4, None), ("high", 12, "high")):
        assert rt.run(agent, "Go", effort=effort).steps == steps
        assert requests[-1].settings.reasoning_effort == reasoning


@pytest.mark.parametrize("finish", ["max_tokens", "refusal"])
def test_a_reply_that_was_cut_off_or_declined_is_not_a_completed_run(rt, finish):
    class Short:
        name = "short"

        async def stream(self, request):
            yield Completion((Text("Well"),), finish)

    result = rt.run(Agent("agent", Short()), "Go")
    assert (result.status, result.reason.code, result.output) == ("aborted", finish, "Well")


def test_a_failure_in_mid_stream_is_retried_without_doubling_the_text(rt):
    model = Streaming(["Hel", ModelError("overloaded", passing=True)], ["He", None], ["Hel", "lo"])
    result = rt.run(Agent("agent", model, retry=QUICKLY), "Go")
    assert texts(rt.log.messages(result.run_id)) == ["Go", "Hello"]
    assert tags(rt.log, result.run_id).count("model_failed") == 2


def test_retries_back_off_and_obey_retry_after(rt):
    busy = ModelError("busy", passing=True)
    asked = ModelError("slow down", passing=True, retry_after=0.15)
    model = Streaming([busy], [busy], [asked], ["Done."])
    run = rt.run(Agent("agent", model, retry=Retry(attempts=4, base_delay=0.02)), "Go").run_id
    times = [e.time for e in rt.log.events(run) if e.event.tag in ("model_failed", "step_retried")]
    waits = [
        (end - start).total_seconds() for start, end in zip(times[::2], times[1::2], strict=True)
    ]
    assert all(wait >= least for wait, least in zip(waits, (0.02, 0.04, 0.15), strict=True))


def test_fallbacks_follow_spent_retries_and_permanent_errors(rt):
    first = Streaming(*[[ModelError("busy", passing=True)]] * 4)
    second, third = (
        Streaming([ValueError("a bug")], ["unused"]),
        Streaming(["Done."], [ModelError("no key")]),
    )
    assert (
        rt.run(Agent("a", first, fallbacks=[second, third], retry=QUICKLY), "Go").output == "Done."
    )
    assert (len(first.attempts), len(second.attempts)) == (1, 1)
    result = rt.run(Agent("b", third), "Go")
    assert (result.status, str(result.reason)) == ("failed", "model_error: no key")
