import asyncio
import json
import signal
import subprocess
import sys
import threading
import time

import pytest
from opentelemetry import trace
from opentelemetry.sdk.trace import SpanProcessor, TracerProvider

from refold import (
    Agent,
    Compaction,
    ModelError,
    NotFound,
    Retry,
    Runtime,
    Settings,
    UnknownOutcome,
    Usage,
    open_log,
    otel,
    tool,
)
from refold.otel import Tracing
from refold.testing import Call, FunctionModel, Reply, ScriptedModel


class Spans(SpanProcessor):
    def __init__(self):
        self.started, self.ended = [], []
        self.provider = TracerProvider(shutdown_on_exit=False)
        self.provider.add_span_processor(self)
        self.span = self.provider.get_tracer("host").start_as_current_span

    def on_start(self, span, parent_context=None):
        self.started.append(span)

    def on_end(self, span):
        self.ended.append(span)

    @property
    def all_ended(self):
        return len(self.started) == len(self.ended)

    def named(self, name):
        return [span for span in self.started if span.name == name]

    def tree(self, parent=None, depth=0):
        lines = []
        for span in self.started:
            if (span.parent and span.parent.span_id) == parent:
                error = f" ! {span.attributes['error.type']}" if not span.status.is_ok else ""
                lines += ["  " * depth + span.name + error]
                lines += self.tree(span.context.span_id, depth + 1)
        return lines

    def facts(self):
        return [
            (
                span.name,
                span.kind,
                span.start_time,
                span.end_time,
                dict(span.attributes),
                span.status.description,
                [(event.name, event.timestamp, dict(event.attributes)) for event in span.events],
            )
            for span in sorted(self.started, key=lambda span: span.start_time)
        ]


@pytest.fixture
def spans():
    return Spans()


@pytest.fixture
def rt(tmp_path, spans, caplog):
    with Runtime(tmp_path / "log", observers=[Tracing(spans.provider)]) as rt:
        yield rt
    assert "an observer raised" not in [record.msg for record in caplog.get_records("call")]


def exported(log, run_id, **options):
    past = Spans()
    Tracing(past.provider, **options).export(log, run_id)
    assert past.all_ended
    assert trace.get_current_span() is trace.INVALID_SPAN
    return past


def assert_same_from_the_log(spans, log, run_id, **options):
    past = exported(log, run_id, **options)
    assert spans.all_ended
    assert past.tree() == spans.tree()
    assert past.facts() == spans.facts()


def calling(*tools, name="support", **options):
    named = [each if hasattr(each, "name") else tool(each) for each in tools]
    calls = [Call(each.name, {"prompt": "private question"}) for each in named]
    replies = [Reply(calls=calls, usage=Usage(10, 2, 4)), Reply("private answer")]
    return Agent(name, ScriptedModel(replies, "openai:m"), "private prompt", named, **options)


@tool(effect="read")
def lookup(prompt: str) -> str:
    return "private result"


@tool(approval=True)
def refund(prompt: str) -> str:
    return "done"


def broken(prompt: str) -> str:
    raise ValueError("private failure")


def test_a_run_its_model_calls_and_its_tools_follow_the_conventions(rt, spans):
    agent = calling(lookup, broken, settings=Settings(temperature=0.5))
    run = rt.run(agent, "private input", thread="t", account="acme")
    assert spans.tree() == [
        "invoke_agent support",
        "  chat m",
        "  execute_tool lookup",
        "  execute_tool broken ! tool_error",
        "  chat m",
    ]
    chat = spans.named("chat m")[0]
    assert chat.kind is trace.SpanKind.CLIENT
    assert dict(chat.attributes) == {
        "gen_ai.operation.name": "chat",
        "gen_ai.provider.name": "openai",
        "gen_ai.request.model": "m",
        "gen_ai.request.temperature": 0.5,
        "gen_ai.response.finish_reasons": ("tool_call",),
        "gen_ai.usage.input_tokens": 10,
        "gen_ai.usage.output_tokens": 2,
        "gen_ai.usage.cache_read.input_tokens": 4,
        "gen_ai.agent.name": "support",
        "gen_ai.conversation.id": "t",
        "refold.account": "acme",
        "refold.run.id": str(run.run_id),
        "refold.step": 0,
        "refold.attempt": 1,
    }
    assert "private" not in repr(spans.facts())
    assert_same_from_the_log(spans, rt.log, run.run_id)


def test_content_is_there_when_asked_for_with_the_threads_history(tmp_path, spans):
    agent = calling(lookup)
    with Runtime(tmp_path / "log") as rt:
        rt.run(agent, "earlier", thread="t")
    with Runtime(tmp_path / "log", observers=[Tracing(spans.provider, content=True)]) as rt:
        run = rt.run(agent, "later", thread="t")
        assert_same_from_the_log(spans, rt.log, run.run_id, content=True)
    last = spans.named("chat m")[-1].attributes
    given = json.loads(last["gen_ai.input.messages"])
    assert given[0] == {"role": "user", "parts": [{"type": "text", "content": "earlier"}]}
    assert given[-1]["parts"][0]["response"] == "private result"
    assert json.loads(last["gen_ai.output.messages"])[0]["finish_reason"] == "stop"
    (used,) = spans.named("execute_tool lookup")
    assert used.attributes["gen_ai.tool.call.arguments"] == '{"prompt":"private question"}'
    assert used.attributes["gen_ai.tool.call.result"] == "private result"


def test_each_attempt_has_a_span_and_a_failed_run_is_an_error(rt, spans):
    def refuse(request):
        raise ModelError("private", code="overloaded", passing=True, retry_after=0)

    models = [FunctionModel(refuse, name) for name in ("openai:m", "anthropic:n")]
    run = rt.run(Agent("a", models[0], fallbacks=models[1:], retry=Retry(attempts=2)), "Go")
    assert spans.tree() == [
        "invoke_agent a ! model_error",
        *["  chat m ! overloaded"] * 2,
        *["  chat n ! overloaded"] * 2,
    ]
    assert "private" not in repr(spans.facts())
    assert_same_from_the_log(spans, rt.log, run.run_id)


@pytest.mark.parametrize("host", ["sync", "async"])
def test_runs_join_the_callers_trace_and_what_they_call_nests_under_them(tmp_path, spans, host):
    def blocking(prompt: str) -> None:
        with spans.span("SELECT"):
            pass

    async def awaited(prompt: str) -> None:
        with spans.span("GET"):
            pass

    def model(request):
        with spans.span("POST"):
            calls = [Call(name, {"prompt": ""}) for name in ("blocking", "awaited")]
            return "Done" if request.iteration else Reply(calls=calls)

    agent = Agent("a", FunctionModel(model, "x:m"), tools=[blocking, awaited])
    runtime = Runtime(tmp_path / "log", observers=[Tracing(spans.provider)])

    async def main():
        async with runtime as rt:
            with spans.span("request") as request:
                await rt.arun(agent, "Go")
                assert trace.get_current_span() is request

    if host == "async":
        asyncio.run(main())
    else:
        with runtime as rt, spans.span("request"):
            rt.run(agent, "Go")
    assert spans.tree() == [
        "request",
        "  invoke_agent a",
        *["    chat m", "      POST"],
        *["    execute_tool blocking", "      SELECT"],
        *["    execute_tool awaited", "      GET"],
        *["    chat m", "      POST"],
    ]


def test_p8_a_waiting_run_holds_no_span_and_goes_on_in_the_same_trace(rt, spans):
    run = rt.run(calling(refund), "Go")
    assert spans.all_ended
    assert spans.started[0].attributes["refold.run.status"] == "waiting"
    assert [event.name for event in spans.started[0].events] == ["refold.approval_requested"]
    rt.approve(run.pending[0].id, by="bo")
    rt.get(run.run_id).wait()
    assert spans.tree() == [
        "invoke_agent support",
        "  chat m",
        "  invoke_agent support",
        "    execute_tool refund",
        "    chat m",
    ]
    assert_same_from_the_log(spans, rt.log, run.run_id)


def test_a_sub_agent_nests_within_its_call(rt, spans):
    run = rt.run(calling(calling(lookup, name="child").as_tool()), "Go")
    assert spans.tree() == [
        "invoke_agent support",
        "  chat m",
        "  execute_tool child",
        "    invoke_agent child",
        *["      chat m", "      execute_tool lookup", "      chat m"],
        "  chat m",
    ]
    (call,), (child,) = spans.named("execute_tool child"), spans.named("invoke_agent child")
    assert call.start_time <= child.start_time < child.end_time <= call.end_time
    assert_same_from_the_log(spans, rt.log, run.run_id)


def test_a_background_sub_agent_nests_under_its_call(rt, spans):
    child = calling(lookup, name="child").as_tool(background=True, name="research")
    model = ScriptedModel([Reply(calls=[Call("research", {"prompt": "Go"})]), "Wait", "Done"])
    run = rt.run(Agent("a", model, tools=[child]), "Go")
    tree = spans.tree()
    assert tree[tree.index("  execute_tool research") + 1] == "    invoke_agent child"
    assert_same_from_the_log(spans, rt.log, run.run_id)


def test_p8_no_span_stays_open_above_a_sub_agent_that_waits_for_a_person(rt, spans):
    child = calling(calling(refund, name="grandchild").as_tool(), name="child")
    run = rt.run(calling(child.as_tool()), "Go")
    assert spans.all_ended
    rt.approve(run.pending[0].id, by="bo")
    assert rt.get(run.run_id).wait().status == "completed"
    assert len({span.context.trace_id for span in spans.started}) == 1
    assert_same_from_the_log(spans, rt.log, run.run_id)


def test_p8_spans_end_when_a_sub_agent_runs_out_of_sight(tmp_path, spans, monkeypatch):
    class ParentsOnly(Tracing):
        def committed(self, state, events, time):
            if state.start.parent is None:
                super().committed(state, events, time)

    monkeypatch.setattr(otel, "LINGER_SECONDS", 0.01)
    with Runtime(tmp_path / "log", observers=[ParentsOnly(spans.provider)]) as rt:
        rt.run(calling(calling(refund, name="child").as_tool()), "Go")
        while not spans.all_ended:
            time.sleep(0.01)
    assert spans.tree() == ["invoke_agent support", "  chat m", "  execute_tool child"]


def test_a_quick_read_does_not_take_the_time_of_a_slow_neighbour(rt, spans):
    done = threading.Event()

    @tool(effect="read")
    def slow(prompt: str) -> None:
        done.wait()
        time.sleep(0.05)

    @tool(effect="read")
    def quick(prompt: str) -> None:
        done.set()

    run = rt.run(calling(slow, quick), "Go")
    (first,), (second,) = spans.named("execute_tool slow"), spans.named("execute_tool quick")
    assert second.end_time < first.end_time
    assert_same_from_the_log(spans, rt.log, run.run_id)


def test_an_unknown_outcome_is_told_from_a_failure(rt, spans):
    def pay(prompt: str) -> None:
        raise UnknownOutcome("private")

    run = rt.run(calling(pay), "Go")
    assert spans.tree()[-1] == "  execute_tool pay ! unknown_outcome"
    assert_same_from_the_log(spans, rt.log, run.run_id)


def test_the_tokens_of_a_summary_are_on_a_span(rt, spans):
    model = FunctionModel(lambda request: Reply("word " * 200, usage=Usage(7, 1)))
    agent = Agent("a", model, compaction=Compaction(tokens=100, keep=1, strategy="summarize"))
    runs = [rt.run(agent, "Go", thread="t") for _ in range(3)]
    assert any(span.attributes.get("refold.compaction") for span in spans.ended)
    tokens = sum(span.attributes.get("gen_ai.usage.input_tokens", 0) for span in spans.ended)
    assert tokens == sum(run.usage.input_tokens for run in runs)


def test_the_log_shows_the_call_that_was_cut_off_with_its_process(tmp_path):
    script = """
import os
from refold import Agent, Runtime
from refold.testing import Call, Reply, ScriptedModel
def pay() -> None:
    os.kill(os.getpid(), 9)
agent = Agent("a", ScriptedModel([Reply(calls=[Call("pay")])], "x:m"), tools=[pay])
with Runtime("log", agents=[agent]) as rt:
    rt.run(agent, "Go", run_id="r", account="acme")
"""
    for code in (-signal.SIGKILL, 0):
        assert subprocess.run([sys.executable, "-c", script], cwd=tmp_path).returncode == code
    with open_log(tmp_path / "log", account="acme") as log:
        run_id = log.run("r").run_id
        assert exported(log, "r").tree() == [
            "invoke_agent a",
            "  chat m",
            "  execute_tool pay ! interrupted",
            "  invoke_agent a",
        ]
    with open_log(tmp_path / "log", account="other") as log, pytest.raises(NotFound):
        exported(log, run_id)


def test_a_fork_has_spans_only_for_its_own_steps(rt, spans):
    source = rt.start(calling(lookup), "Go")
    source.wait()
    spans.started.clear()
    spans.ended.clear()
    run = source.fork(at=1).wait()
    assert spans.tree() == ["invoke_agent support", "  chat m"]
    assert_same_from_the_log(spans, rt.log, run.run_id)
