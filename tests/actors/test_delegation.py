"""Sub-agents and handoffs."""

import pytest

from refold import Agent, Runtime, Stop, ToolContext, Usage, open_log, tool
from refold.testing import Call, FunctionModel, Reply
from tests.support import Gate, assert_sendable, calling, result_texts, results, scripted, watched

pytestmark = pytest.mark.both_back_ends


def parent_of(child, *replies, **options):
    return scripted(
        *(replies or [calling("child", prompt="dig")]), "Done.", tools=[child.as_tool()], **options
    )


def play_twice(location, ledger):
    dig = tool(lambda: ledger.add("dug"), name="dig", effect="read")
    child = scripted(calling("dig"), Reply("Found.", usage=Usage(7, 1)), name="child", tools=[dig])
    agent = parent_of(child, *[calling("child", prompt="dig")] * 2)
    with Runtime(location, [agent], max_active=1) as rt:
        return rt.run(agent, "Go", run_id="run", thread="ann", account="acme")


def test_the_same_sub_agent_call_made_twice_runs_twice_wherever_it_is_killed(everywhere):
    for location, _, result in everywhere(play_twice):
        with open_log(location, account="acme") as log:
            assert result_texts(log, "run") == ["Found.", "Found."]
            children = [(run.parent, run.thread) for run in log.runs(agent="child")]
            assert (children, result.usage) == ([(result.run_id, "ann")] * 2, Usage(14, 2))
            tasks = [task for task in log.record("run").tasks if task.kind == "sub_agent"]
            assert [(task.task_id, task.sub_run, task.input_tokens) for task in tasks] == [
                (f"u{step}/child", run.run_id, 7)
                for step, run in enumerate(log.runs(agent="child"), 1)
            ]


def test_a_sub_agents_approval_surfaces_on_its_parent(rt):
    pay = tool(lambda: "paid", name="pay", approval=True)
    grandchild = scripted(calling("pay"), calling("pay"), "Paid.", name="child", tools=[pay])
    result = rt.run(
        parent_of(parent_of(grandchild, name="middle"), calling("middle", prompt="pay")), "Go"
    )
    for _ in range(2):
        assert [(item.tool, result.status) for item in result.pending] == [("pay", "waiting")]
        rt.approve(result.pending[0].id, by="bo")
        result = rt.get(result.run_id).wait()
    assert result.status == "completed"


def test_a_sub_agent_spends_its_parents_budget_and_its_failure_is_an_error_result(rt):
    costly = Reply("Digging.", [Call("dig")], Usage(40, 0))
    child, requests = watched(*[costly] * 9, name="child")
    asking = Reply(calls=[Call("child", {"prompt": "dig"})], usage=Usage(30, 0))
    result = rt.run(parent_of(child, asking, stop=Stop(tokens=100)), "Go")
    assert (result.reason.code, result.usage.total_tokens, len(requests)) == (
        "token_budget",
        110,
        2,
    )
    (answer,) = results(rt.log, result.run_id)
    assert answer.is_error
    assert answer.text == "sub-agent aborted (token_budget: 80 of 70 tokens used): Digging."


def test_p7_cancelling_a_run_cancels_its_sub_agents(rt):
    gate = Gate()
    child = Agent("child", FunctionModel(lambda request: gate.pass_through()))
    calls = [Call("behind", {"prompt": "dig"}), *[Call("child", {"prompt": "dig"})] * 2]
    tools = [child.as_tool(), child.as_tool(name="behind", background=True)]
    handle = rt.start(scripted(Reply(calls=calls), tools=tools), "Go")
    next(e for e in rt.log.follow() if getattr(e.event, "on", None) == "sub_agent")
    handle.cancel()
    assert handle.wait().reason.code == "cancelled"
    gate.open()
    assert [run.status for run in rt.log.runs()] == ["aborted"] * 3
    assert_sendable(rt.log.messages(handle.run_id))


def test_agents_that_delegate_in_a_circle_stop_at_a_depth(rt):
    child = scripted(calling("transfer_to_agent"), name="child", handoffs=["agent"])

    def model(request):
        return (
            "Done."
            if request.messages[-1].text[:4] in ("Done", "Inva")
            else calling("child", prompt="x")
        )

    assert (
        rt.run(Agent("agent", FunctionModel(model), tools=[child.as_tool()]), "Go").output
        == "Done."
    )
    assert len(rt.log.runs()) == 9


def test_a_thread_can_be_handed_back_and_other_agents_on_it_are_left_alone(rt):
    def route(name, target):
        def model(request):
            asked = request.iteration == 0 and request.messages[-1].text == target
            return calling(f"transfer_to_{target}") if asked else name

        return FunctionModel(model)

    billing = Agent("billing", route("billing", "triage"), handoffs=["triage"])
    triage = Agent("triage", route("triage", "billing"), handoffs=[billing])
    turns = [
        (triage, "billing"),
        (scripted("notes", name="notes"), "hi"),
        (triage, "hi"),
        (triage, "triage"),
        (triage, "hi"),
    ]
    outputs = [rt.run(agent, text, thread="ann").output for agent, text in turns]
    assert outputs == ["billing", "notes", "billing", "triage", "triage"]


def test_a_handoff_to_an_unknown_agent_blocks_until_there_is_one(location):
    def escalate(ctx: ToolContext):
        ctx.handoff("boss")

    agent = scripted(calling("escalate"), tools=[escalate])
    with Runtime(location) as rt:
        assert rt.run(agent, "Go", run_id="run").pending[0].reason == "the code has no agent 'boss'"
    with Runtime(location, [agent, scripted("", "Boss here.", name="boss")]) as rt:
        assert rt.get("run").wait().output == "Boss here."


def test_background_tasks_share_one_budget_with_their_parent(rt):
    spending = Reply(calls=[Call("nothing")], usage=Usage(10, 0))
    child = scripted(*[spending] * 40, name="child")
    starting = Reply(calls=[Call("child", {"prompt": "dig"})] * 3)
    tools = [child.as_tool(background=True)]
    result = rt.run(scripted(starting, *[spending] * 40, tools=tools, stop=Stop(tokens=320)), "Go")
    assert (result.reason.code, result.usage.total_tokens) == ("token_budget", 320)


def test_a_handoff_that_was_never_granted_does_not_haunt_the_thread(rt):
    def escalate(ctx: ToolContext):
        ctx.handoff("mistyped")

    for limit in (1, 9):
        agent = scripted(calling("escalate"), tools=[escalate], max_iterations=limit)
        for item in rt.run(agent, "Go", thread="ann").pending:
            rt.settle(item.id, by="bo", error="no such agent")
        assert rt.run(scripted("Hello.", name="other"), "Hi", thread="ann").output == "Hello."
