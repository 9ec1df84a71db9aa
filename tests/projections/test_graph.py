import asyncio
import threading
from datetime import UTC, datetime, timedelta
from hashlib import sha256

import pytest

from refold import (
    Agent,
    Compaction,
    ModelError,
    NotFound,
    Price,
    Retry,
    Runtime,
    ToolContext,
    UnknownOutcome,
    Usage,
    tool,
)
from refold.projections.digests import prompt_hash
from refold.projections.graph import ExecutionGraph, RunTelemetry, ToolCallRecord
from refold.projections.steering import ContextMessage
from refold.testing import Call, FunctionModel, Reply, ScriptedModel

NOON = datetime(2026, 1, 1, 12, tzinfo=UTC)


@tool(effect="read")
def read(path: str = "") -> str:
    """Read a file."""
    if path == "missing":
        raise FileNotFoundError("no such file")
    return "text " * 100


@tool
def write(path: str = "") -> str:
    """Write a file."""
    if path == "flaky":
        raise UnknownOutcome("the disk did not answer")
    return "done"


@pytest.fixture
def rt(tmp_path):
    with Runtime(tmp_path / "log") as runtime:
        yield runtime


def scripted(*steps, name="clerk", tools=(write, read), **options):
    replies = [Reply(calls=step, usage=Usage(100, 10)) for step in steps]
    model = ScriptedModel([*replies, Reply("Done.", usage=Usage(7, 3))])
    return Agent(name, model, options.pop("prompt", "You are helpful."), tools, **options)


def graph_of(rt, agent):
    return rt.log.graph(rt.run(agent, "Go").run_id)


def calls_of(graph):
    return [call for step in graph.steps for call in step.tool_calls]


def test_the_prompt_hash_is_of_the_prompt_and_the_sorted_names(rt):
    known = "5b2cef0c22322a244275b8ecd8f0d4b876d23432df1ad6ca416b5037e6b08b7e"
    assert graph_of(rt, scripted()).prompt_hash == known
    assert prompt_hash("é", ["b", "a", "B", "a"]) == sha256("éBaab".encode()).hexdigest()


def test_the_schema_digest_notices_what_the_prompt_hash_cannot(rt):
    def other(path: int) -> str: ...

    variants = [
        [write, read],
        [write, tool(read.callback.function, description="Read it.")],
        [write, tool(other, name="read", description="Read a file.")],
        [tool(other, name="re"), tool(other, name="readwrite", active=False)],
    ]
    graphs = [graph_of(rt, scripted(tools=tools)) for tools in variants]
    assert len({graph.prompt_hash for graph in graphs[:3]}) == 1
    assert len({graph.schema_digest for graph in graphs}) == 4
    assert graph_of(rt, scripted(tools=[read, write])).schema_digest == graphs[0].schema_digest


def test_a_graph_can_be_built_by_hand():
    graph, later = ExecutionGraph.new("hash", NOON), NOON + timedelta(seconds=2)
    assert graph.push_step(1, NOON) == 0
    assert (graph.steps[0].ended_at, graph.steps[0].prompt_tokens) == (NOON, 0)
    graph.finalize_step(0, later, 5, 6, "tool_use")
    record = ToolCallRecord("id", "read", True, later)
    graph.record_tool_call(0, record)
    for bad in (1, -1):
        graph.finalize_step(bad, NOON, 0, 0, None)
        graph.record_tool_call(bad, ToolCallRecord("id", "lost", False, later))
    [step] = graph.steps
    assert (step.duration_ms, step.completion_tokens, step.tool_calls) == (2000, 6, [record])
    assert graph.tool_sequence == ["read", "lost", "lost"]
    assert RunTelemetry.from_graph(graph, NOON - timedelta(seconds=1), False, 0).duration_ms == 0


def test_a_graph_has_every_step_and_every_call_refused_ones_included(rt):
    agent = scripted(
        [Call("read", id="a"), Call("write", id="b"), Call("erase", id="c")],
        [Call("read", {"path": "missing"}), Call("read", {"path": 3})],
        forbid=["irreversible"],
        prices={"testing:scripted": Price(input=1000, output=0)},
    )
    graph = graph_of(rt, agent)
    assert [(s.iteration, s.prompt_tokens, s.finish_reason) for s in graph.steps] == [
        (1, 100, "tool_use"),
        (2, 100, "tool_use"),
        (3, 7, "end_turn"),
    ]
    assert graph.tool_sequence == ["read", "write", "erase", "read", "read"]
    assert graph.diff_against(["read", "write", "read"]).diverges_at == 2
    calls = calls_of(graph)
    assert [c.status for c in calls] == ["succeeded", "refused", "refused", "failed", "refused"]
    assert [c.tool_use_id for c in calls[:3]] == ["a", "b", "c"]
    assert "forbids irreversible" in calls[1].reason and calls[3].reason == "no such file"
    assert graph.steps[0].ended_at <= calls[0].executed_at <= graph.steps[1].started_at

    telemetry = rt.log.telemetry(graph.run_id)
    assert (telemetry.total_iterations, telemetry.total_tool_calls) == (3, 5)
    assert (telemetry.total_prompt_tokens, telemetry.total_completion_tokens) == (207, 23)
    assert (telemetry.tool_error_count, telemetry.tools_used) == (4, ("read", "write", "erase"))
    assert telemetry.success and telemetry.total_cost_usd == pytest.approx(0.207)
    assert telemetry.run_ended_at == graph.run_ended_at


def test_a_fingerprint_depends_on_the_arguments_and_not_on_their_spelling(rt):
    texts = ['{"b": {"y": 1, "x": "\\u00e9"}, "a": 2}', '{"a":2,"b":{"x":"é","y":1}}', "{}"]
    calls = calls_of(graph_of(rt, scripted([Call("read", text) for text in texts])))
    expected = sha256(texts[1].encode()).hexdigest()[:16]
    assert [call.args_fingerprint == expected for call in calls] == [True, True, False]


def test_a_run_that_hits_its_limit_has_no_phantom_step(rt):
    graph = graph_of(rt, scripted([Call("read")], [Call("read")], max_iterations=2))
    assert (len(graph.steps), graph.status) == (2, "aborted")
    assert not rt.log.telemetry(graph.run_id).success


def test_a_run_whose_models_all_fail_has_a_graph_with_each_attempt(rt):
    def busy(request):
        raise ModelError("try later", code="overloaded", passing=True)

    first, second = FunctionModel(busy, "a:first"), FunctionModel(busy, "a:second")
    agent = Agent("clerk", first, fallbacks=[second], retry=Retry(attempts=2, base_delay=0.001))
    graph = graph_of(rt, agent)
    [step] = graph.steps
    assert [each.model for each in step.attempts] == ["a:first"] * 2 + ["a:second"] * 2
    assert {each.error for each in step.attempts} == {"overloaded: try later"}
    assert (graph.status, step.finish_reason) == ("failed", None) and step.duration_ms >= 2


def test_a_model_call_is_running_and_then_cut_off_if_its_runtime_goes_away(tmp_path):
    asked = threading.Event()

    async def hang_once(request):
        if not asked.is_set():
            asked.set()
            await asyncio.Event().wait()
        return "Done."

    agent = Agent("clerk", FunctionModel(hang_once))
    with Runtime(tmp_path / "log", close_timeout=0) as rt:
        run_id = rt.start(agent, "Go").run_id
        asked.wait()
        assert [each.status for each in rt.log.graph(run_id).steps[0].attempts] == ["running"]
    with Runtime(tmp_path / "log", [agent]) as rt:
        rt.get(run_id).wait()
        [step] = rt.log.graph(run_id).steps
        assert [each.status for each in step.attempts] == ["cut_off", "succeeded"]


def test_a_call_in_doubt_is_no_error_and_shows_who_settled_it(rt):
    result = rt.run(scripted([Call("write", {"path": "flaky"}), Call("read")]), "Go")
    graph = rt.log.graph(result.run_id)
    doubted, behind = calls_of(graph)
    assert (graph.status, graph.run_ended_at, behind.status) == ("waiting", None, "proposed")
    assert (doubted.status, doubted.is_error, doubted.executed_at) == ("unknown", False, None)
    assert doubted.reason == "the disk did not answer"

    rt.get(result.run_id).cancel()
    rt.get(result.run_id).wait()
    assert [c.status for c in calls_of(rt.log.graph(result.run_id))] == ["unknown", "cancelled"]

    rt.settle(result.pending[0].id, by="bo", result="it was written")
    settled = calls_of(rt.log.graph(result.run_id))[0]
    assert (settled.status, settled.decisions) == ("succeeded", (("result", "bo"),))


def test_handoffs_and_sub_agents_are_linked(rt):
    helper = scripted([Call("read")], name="helper")
    billing = scripted([], [], name="billing", prompt="Bill.", tools=[])
    desk = scripted(
        [Call("helper", {"prompt": "Look"})],
        [Call("transfer_to_billing")],
        tools=[helper.as_tool()],
        handoffs=[billing],
    )
    graph = graph_of(rt, desk)
    child = rt.log.graph(calls_of(graph)[0].sub_run)
    assert (child.agent, child.parent, child.tool_sequence) == ("helper", graph.run_id, ["read"])
    [handoff] = graph.handoffs
    assert (handoff.after_step, handoff.agent) == (2, "billing")
    assert handoff.prompt_hash == sha256(b"Bill.").hexdigest()


def test_p5_the_log_yields_every_request_as_the_model_was_given_it(rt):
    given = []

    @tool(effect="read")
    def note(ctx: ToolContext) -> str:
        ctx.add_context(ContextMessage("hint", "Be brief."))
        return "text " * 100

    def answer(request):
        given.append(request)
        return Reply(calls=[Call("note")]) if request.iteration < 3 else "Done."

    agent = Agent("clerk", FunctionModel(answer), "Hi", [note], compaction=Compaction(tokens=600))
    runs = [rt.run(agent, text, thread="t", effort="high").run_id for text in ("One", "Two")]
    assert [rt.log.request(run, step) for run in runs for step in range(4)] == given
    assert rt.log.graph(runs[1]).compactions
    assert asyncio.run(rt.log.arequest(runs[1], 0)).messages[0].text == "One"
    with pytest.raises(NotFound, match="no step 4"):
        rt.log.request(runs[0], 4)


def test_p9_the_run_of_another_account_has_no_graph(rt):
    run_id = rt.run(scripted(), "Go", account="acme").run_id
    other = rt.log.for_account("other")
    for reader in (other.graph, other.telemetry, lambda run: other.request(run, 0)):
        with pytest.raises(NotFound):
            reader(run_id)
