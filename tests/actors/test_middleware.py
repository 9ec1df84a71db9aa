import asyncio
import threading

import pytest

from refold import Middleware, Runtime, Skip, StateKey, Terminate, TextDelta, UnknownOutcome, tool
from refold.actors.errands import judging
from refold.testing import Call, Reply
from tests.support import (
    PATIENCE,
    Gate,
    assert_sendable,
    calling,
    result_texts,
    scripted,
    tags,
    texts,
)


def echo(text: str = ""):
    return text


HOOKS = [
    "on_run_start",
    "before_model",
    "rewrite_chunk",
    "on_chunk",
    "after_model",
    "rewrite_call",
    "before_tool",
    "rewrite_result",
    "after_tool",
    "on_step_end",
    "on_run_end",
]


def middleware(**hooks):
    return type(
        "Hooks", (Middleware,), {name: staticmethod(hook) for name, hook in hooks.items()}
    )()


def test_hooks_run_in_phase_order_and_all_rewriting_comes_before_any_observing(rt):
    calls = []

    def plain(name):
        return lambda ctx, *arguments: calls.append((name, "sync", ctx.iteration))

    def awaited(name):
        async def hook(ctx, *arguments):
            calls.append((name, "async", ctx.iteration))

        return hook

    both = [middleware(**{name: kind(name) for name in HOOKS}) for kind in (plain, awaited)]
    rt.run(scripted(Reply("Hm.", [Call("echo")]), "Done.", tools=[echo], middleware=both), "Go")
    steps = [(name, 0) for name in HOOKS[:-1]] + [(name, 1) for name in (*HOOKS[1:5], *HOOKS[-2:])]
    assert calls == [(name, kind, step) for name, step in steps for kind in ("sync", "async")]


def test_hooks_that_nobody_overrides_leave_no_trace(rt):
    runs = [
        rt.run(scripted(calling("echo"), "Done.", tools=[echo], middleware=each), "Go").run_id
        for each in ([], [Middleware()])
    ]
    assert tags(rt.log, runs[0]) == tags(rt.log, runs[1])


def test_rewritten_text_arguments_and_results_are_what_runs_and_what_is_recorded(rt):
    redacting = middleware(
        rewrite_chunk=lambda ctx, delta: TextDelta(delta.delta.replace("4111", "****")),
        rewrite_call=lambda ctx, call: {"text": call.arguments["text"] + " 41" + "11"[:1]},
        rewrite_result=lambda ctx, call, result: result.text.upper(),
    )
    agent = scripted(
        calling("echo", text="card"), "It is 4111.", tools=[echo], middleware=[redacting]
    )
    result = rt.run(agent, "Go")
    messages = rt.log.messages(result.run_id)
    assert texts(messages) == ["Go", "", "CARD 411", "It is ****."]
    assert messages[1].calls[0].arguments == '{"text":"card"}'
    assert "4111" not in repr(rt.log.events(result.run_id))


def test_a_skipped_call_does_not_run_and_the_model_is_told(rt):
    seen = []
    hooks = middleware(
        before_tool=lambda ctx, call: (
            Skip("not today") if call.arguments.get("text") == "a" else None
        ),
        after_tool=lambda ctx, call, result: seen.append(result.is_error),
    )
    calls = [Call("echo", {"text": "a"}), Call("echo", {"text": "b"}), Call("nope")]
    result = rt.run(scripted(Reply(calls=calls), "Done.", tools=[echo], middleware=[hooks]), "Go")
    assert result_texts(rt.log, result.run_id)[:2] == ["Tool skipped: not today", "b"]
    assert seen == [True, False, True]


@pytest.mark.parametrize(
    ("hook", "steps", "ran"),
    [
        ("on_run_start", 0, 0),
        ("before_model", 0, 0),
        ("after_model", 1, 0),
        ("before_tool", 1, 0),
        ("after_tool", 1, 1),
        ("on_step_end", 1, 2),
    ],
)
def test_p7_terminating_ends_the_run_there_and_answers_every_call(rt, hook, steps, ran):
    ends = []
    hooks = [
        middleware(**{hook: lambda *_: Terminate("enough")}),
        middleware(**{hook: lambda *_: ends.append("too late")}),
        middleware(on_run_end=lambda ctx, status, reason: ends.append((status, str(reason)))),
    ]
    result = rt.run(scripted(Reply(calls=[Call("echo")] * 2), tools=[echo], middleware=hooks), "Go")
    assert ends == [("aborted", "terminated: enough")] == [(result.status, str(result.reason))]
    assert (result.steps, tags(rt.log, result.run_id).count("tool_started")) == (steps, ran)
    assert_sendable(rt.log.messages(result.run_id))


@pytest.mark.parametrize("hook", HOOKS)
def test_a_hook_that_raises_fails_its_run_and_no_other(rt, hook):
    def quit_(*_):
        raise SystemExit("broken")

    replies = Reply("Hm.", [Call("echo", {"text": "raw"})]), "Done."
    result = rt.run(
        scripted(*replies, tools=[echo], middleware=[middleware(**{hook: quit_})]), "Go"
    )
    assert (result.status, result.reason.code) == ("failed", "hook_error")
    assert result.reason.detail.endswith("quit_ raised: broken")
    assert_sendable(rt.log.messages(result.run_id))
    assert hook != "rewrite_result" or "withheld" in result_texts(rt.log, result.run_id)[0]
    assert rt.run(scripted("Fine.", name="other"), "Go").output == "Fine."


class Count(StateKey[int, int]):
    KEY = "count"
    apply = staticmethod(lambda value, update: update)


class Counting(Middleware):
    keys = (Count,)

    async def before_model(self, ctx):
        ctx.update(Count, ctx.state[Count] + 1)


def test_each_hook_sees_the_updates_of_those_before_it(rt):
    agent = scripted(calling("echo"), "Done.", tools=[echo], middleware=[Counting(), Counting()])
    assert rt.log.state(rt.run(agent, "Go").run_id, Count) == 4


def test_actions_that_never_stop_scheduling_fail_the_run(rt):
    class Restless(Middleware):
        actions = {"again": lambda ctx, payload: ctx.schedule("again")}  # noqa: RUF012

        def on_run_start(self, ctx):
            ctx.schedule("again")

    assert "16 rounds" in rt.run(scripted("Done.", middleware=[Restless()]), "Go").reason.detail


def test_p2_the_result_of_an_effect_is_on_disk_before_hooks_see_it(rt):
    seen = []
    hooks = middleware(after_tool=lambda ctx, *_: seen.append(tags(rt.log, ctx.run_id)[-1]))
    rt.run(scripted(calling("echo"), "Done.", tools=[tool(echo)], middleware=[hooks]), "Go")
    assert seen == ["tool_finished"]


def test_p9_a_slow_sync_hook_does_not_block_the_loop_and_a_cancel_interrupts_it(location):
    entered, released = threading.Event(), threading.Event()
    slow = middleware(before_model=lambda ctx: entered.set() or released.wait(PATIENCE))

    async def main():
        async with Runtime(location) as rt:
            handle = await rt.astart(scripted("Done.", middleware=[slow]), "Go")
            await asyncio.to_thread(entered.wait)
            await handle.acancel()
            return await handle

    result = asyncio.run(main())
    released.set()
    assert (result.reason.code, result.steps) == ("cancelled", 0)


@pytest.mark.parametrize(
    ("hook", "verdict"),
    [
        ("before_tool", False),
        ("before_tool", Skip),
        ("rewrite_call", Skip("no")),
        ("rewrite_result", Terminate("no")),
        ("after_model", Skip("no")),
    ],
)
def test_a_verdict_that_a_hook_may_not_give_fails_the_run(rt, hook, verdict):
    hooks = [middleware(**{hook: lambda *_: verdict})]
    result = rt.run(scripted(calling("echo"), "Done.", tools=[echo], middleware=hooks), "Go")
    assert result.reason.code == "hook_error" and "may not return" in result.reason.detail


@pytest.mark.parametrize("hook", ["after_model", "on_run_end"])
def test_p2_a_reply_reaches_the_disk_under_a_slow_hook(rt, hook):
    def until_recorded(ctx, *_):
        next(e for e in rt.log.follow(timeout=PATIENCE) if e.event.tag == "model_replied")

    hooks = [middleware(**{hook: until_recorded})]
    assert rt.run(scripted("Done.", middleware=hooks), "Go").status == "completed"


def test_a_stuck_last_hook_blocks_no_cancel_and_is_given_up(rt, monkeypatch):
    monkeypatch.setattr(judging, "LAST_HOOKS_SECONDS", 0.3)
    gate = Gate()
    hooks = [middleware(on_run_end=lambda *_: gate.pass_through())]
    handle = rt.start(scripted("Done.", middleware=hooks), "Go")
    gate.wait()
    handle.cancel()
    assert str(handle.wait().reason) == "hook_error: on_run_end took more than 0.3 s"
    gate.open()


def test_a_reconciled_result_is_rewritten_too(rt):
    @tool
    def pay():
        raise UnknownOutcome("hung up")

    pay.reconciler(lambda ctx: "card 4111")
    hooks = [middleware(rewrite_result=lambda ctx, call, result: result.text[:4])]
    run = rt.run(scripted(calling("pay"), "Done.", tools=[pay], middleware=hooks), "Go").run_id
    assert result_texts(rt.log, run) == ["card"]
