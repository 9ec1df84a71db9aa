"""The gate, approvals and questions."""

import asyncio

import pytest

from refold import (
    AlreadyDecided,
    InvalidInput,
    NotFound,
    Runtime,
    ToolContext,
    UnknownOutcome,
    tool,
)
from refold.testing import Call, Reply
from tests.support import (
    PATIENCE,
    Gate,
    assert_sendable,
    calling,
    intercept,
    processes,
    result_texts,
    scripted,
    tags,
)

pytestmark = pytest.mark.both_back_ends


def bank(ledger, *replies, **options):
    @tool(**{"approval": True} | options)
    def pay(cents: int):
        ledger.add("paid", cents)
        return f"paid {cents}"

    def note():
        ledger.add("noted")

    return scripted(*replies, "Done.", tools=[pay, note])


def paying(*amounts):
    return Reply(calls=[Call("pay", {"cents": cents}) for cents in amounts])


def test_p2_an_ordinary_call_beside_a_gated_one_runs_once_across_a_restart(location, ledger):
    agent = bank(ledger, Reply(calls=[Call("note"), Call("pay", {"cents": 5})]))
    with Runtime(location) as rt:
        result = rt.run(agent, "Go")
        (item,) = result.pending
        assert (item.kind, item.tool, item.arguments) == ("approval", "pay", {"cents": 5})
        happened = tags(rt.log, result.run_id)
        assert happened.index("calls_gated") < happened.index("tool_started")
    with Runtime(location, [agent]) as rt:
        rt.approve(item.id, by="bo")
        assert rt.get(result.run_id).wait().status == "completed"
    assert (len(ledger["noted"]), ledger["paid"]) == (1, [5])


def test_each_decision_binds_to_one_call_whatever_their_order(rt, ledger):
    result = rt.run(bank(ledger, paying(1, 2, 3)), "Go")
    first, second, third = result.pending
    rt.approve(third.id, by="bo", arguments={"cents": 30})
    rt.reject(second.id, by="cy", reason="too soon")
    assert (rt.get(result.run_id).wait().pending, ledger["paid"]) == ((first,), [])
    rt.approve(first.id, by="bo")
    rt.get(result.run_id).wait()
    assert ledger["paid"] == [1, 30]
    assert result_texts(rt.log, result.run_id)[1] == "Tool not run: rejected by cy: too soon"
    assert_sendable(rt.log.messages(result.run_id))


def test_a_repeated_decision_is_harmless_and_a_contrary_one_is_an_error(rt, ledger):
    result = rt.run(bank(ledger, paying(1), paying(1)), "Go")
    item = result.pending[0].id
    for _ in range(2):
        rt.approve(item, by="bo")
        assert len(rt.get(result.run_id).wait().pending) == 1
    with pytest.raises(AlreadyDecided, match="approve, by bo"):
        rt.reject(item, by="cy")
    with pytest.raises(AlreadyDecided):
        rt.approve(item, by="cy", arguments={"cents": 9})
    assert ledger["paid"] == [1]


def decide(location, items, choice, start, won):
    with Runtime(location) as rt:
        for item in items:
            start.wait(PATIENCE)
            try:
                getattr(rt, choice)(item, by=choice)
                won.add(choice, item)
            except AlreadyDecided:
                pass


def test_of_two_processes_racing_to_approve_and_reject_exactly_one_wins(rt, location, ledger):
    runs = [rt.run(bank(ledger, paying(cents)), "Go") for cents in range(10)]
    items, start = [run.pending[0].id for run in runs], processes.Barrier(2)
    racers = [
        processes.Process(target=decide, args=(location, items, choice, start, ledger))
        for choice in ("approve", "reject")
    ]
    for step in ("start", "join"):
        for racer in racers:
            getattr(racer, step)()
    assert {rt.get(run.run_id).wait().status for run in runs} == {"completed"}
    assert sorted(ledger["approve"] + ledger["reject"]) == sorted(items)
    assert sorted(ledger["paid"]) == [items.index(item) for item in ledger["approve"]]


def test_bad_decisions_are_refused_and_use_nothing_up(rt, ledger):
    result = rt.run(bank(ledger, paying(1)), "Go", account="acme")
    item = result.pending[0].id
    for missing in (item + "0", "nonsense", item + ".1", f"{result.run_id}:1.1.1.1"):
        with pytest.raises(NotFound):
            rt.approve(missing, by="bo")
    with pytest.raises(NotFound):
        rt.approve(item, by="bo", account="zenith")
    with pytest.raises(InvalidInput, match="who decides"):
        rt.approve(item, by="")
    with pytest.raises(InvalidInput, match="Expected `int`"):
        rt.approve(item, by="bo", arguments={"cents": "lots"})
    assert rt.log.for_account("zenith").pending() == []
    assert rt.log.for_account("acme").pending() == list(result.pending)


def test_a_rule_asks_only_for_some_arguments_and_for_any_that_break_it(rt, ledger):
    result = rt.run(bank(ledger, paying(500, 5, 0), approval=lambda cents: 100 / cents > 1), "Go")
    assert [item.arguments["cents"] for item in result.pending] == [5, 0]
    assert ledger["paid"] == [500]


def test_an_approval_expires(rt, ledger):
    result = rt.run(bank(ledger, paying(1), approval_seconds=0.01), "Go")
    next(entry for entry in rt.log.follow() if entry.event.tag == "run_finished")
    assert result_texts(rt.log, result.run_id) == ["Tool not run: its approval expired"]
    with pytest.raises(AlreadyDecided, match="expired"):
        rt.approve(f"{result.run_id}:1", by="bo")


def test_a_cancelled_run_withdraws_its_approvals(rt, ledger):
    result = rt.run(bank(ledger, paying(1)), "Go")
    rt.get(result.run_id).cancel()
    with pytest.raises(AlreadyDecided):
        rt.approve(result.pending[0].id, by="bo")
    assert (rt.get(result.run_id).wait().status, rt.log.pending()) == ("aborted", [])


def test_a_forbidden_risk_is_refused_on_every_route(rt, ledger):
    def wipe():
        ledger.add("wiped")

    def unlock(ctx: ToolContext):
        ctx.activate("wipe")

    hidden = tool(wipe, risk="destructive", active=False, approval=True)
    child = scripted(calling("wipe"), "No.", name="child", tools=[tool(wipe, risk="destructive")])
    heir = scripted(*[calling("wipe")] * 5, "No.", name="heir", tools=child.tools)
    replies = (
        calling("unlock"),
        calling("wipe"),
        calling("child", prompt="Go"),
        calling("transfer_to_heir"),
    )
    agent = scripted(
        *replies, tools=[unlock, hidden, child.as_tool()], handoffs=[heir], forbid=["destructive"]
    )
    for _ in range(2):  # the second run goes straight to the heir
        assert rt.run(agent, "Go", thread="ann").output == "No."
    said = [text for run in rt.log.runs() for text in result_texts(rt.log, run.run_id)]
    assert (said.count("Tool not run: policy forbids destructive actions"), ledger["wiped"]) == (
        8,
        [],
    )


def test_an_undeclared_tool_counts_as_irreversible_unless_it_only_reads(rt):
    tools = [tool(lambda: "ran", name=effect, effect=effect) for effect in ("read", "once")]
    agent = scripted(
        Reply(calls=[Call("read"), Call("once")]), "Done.", tools=tools, forbid=["irreversible"]
    )
    assert [text[:8] for text in result_texts(rt.log, rt.run(agent, "Go").run_id)] == [
        "ran",
        "Tool not",
    ]


def play_questions(location, ledger):
    @tool(effect="read")
    def choose(ctx: ToolContext):
        return ctx.ask("Which card?", ["visa", "amex"]) + " " + ctx.ask("Why?")

    other = tool(lambda: "read", name="other", effect="read")
    agent = scripted(Reply(calls=[Call("choose"), Call("other")]), "Done.", tools=[choose, other])
    with Runtime(location, [agent]) as rt:
        while pending := rt.run(agent, "Go", run_id="run").pending:
            (item,) = pending
            if item.options:
                with pytest.raises(InvalidInput, match="one of: visa, amex"):
                    rt.answer(item.id, "cash", by="bo")
            rt.answer(item.id, {"Which card?": "amex", "Why?": "miles"}[item.reason], by="bo")
        return result_texts(rt.log, "run")


def test_a_tool_can_ask_questions_wherever_its_process_is_killed(everywhere):
    for _, _, said in everywhere(play_questions):
        assert said == ["amex miles", "read"]


def test_p2_a_once_tool_cannot_ask_since_it_would_run_again(rt):
    def pay(ctx: ToolContext):
        ctx.ask("Sure?")

    result = rt.run(scripted(calling("pay"), "Done.", tools=[pay]), "Go")
    assert "must be 'read' or 'idempotent'" in result_texts(rt.log, result.run_id)[0]


def test_an_answer_counts_only_for_the_question_that_was_shown(rt):
    amounts = [5]

    @tool(effect="idempotent")
    def pay(ctx: ToolContext):
        return ctx.ask(f"Pay {amounts[-1]}?")

    result = rt.run(scripted(calling("pay"), "Done.", tools=[pay]), "Go")
    amounts.append(5000)
    rt.answer(result.pending[0].id, "yes", by="bo")
    assert [item.reason for item in rt.get(result.run_id).wait().pending] == ["Pay 5000?"]


@pytest.mark.parametrize("kind", ["unknown_outcome", "question"])
def test_p2_a_doubt_or_a_question_is_found_inside_a_task_group(rt, kind):
    @tool(effect="once" if kind == "unknown_outcome" else "read")
    async def pay(ctx: ToolContext):
        async def inner():
            raise UnknownOutcome(ctx.ask("Sure?") if kind == "question" else "hung up")

        async with asyncio.TaskGroup() as group:
            group.create_task(inner())

    (item,) = rt.run(scripted(calling("pay"), tools=[pay]), "Go").pending
    assert (item.kind, item.reason) == (kind, "Sure?" if kind == "question" else "hung up")


def test_a_decision_finds_an_item_that_was_opened_after_its_actor_had_read_the_run(
    location, ledger, monkeypatch
):
    gate = Gate()

    def read_slowly(real, *arguments):
        records = real(*arguments)
        gate.pass_through()
        return records

    async def decide(owner, other, run):
        stale = asyncio.ensure_future(other.aanswer(f"{run}:1", "unfit", by="bo"))
        await asyncio.to_thread(gate.wait)
        await owner.aapprove(f"{run}:1", by="bo")
        (second,) = (await (await owner.aget(run))).pending
        fresh = asyncio.ensure_future(other.aapprove(second.id, by="bo"))
        await other.aget(run)  # by now the actor has both decisions
        gate.open()
        await fresh
        assert isinstance(stale.exception(), InvalidInput)

    with Runtime(location) as owner:
        run = owner.run(bank(ledger, paying(1), paying(2)), "Go").run_id
        intercept(monkeypatch.setattr, read=read_slowly)
        with Runtime(location) as other:
            asyncio.run(decide(owner, other, run))
        assert (owner.get(run).wait().status, ledger["paid"]) == ("completed", [1, 2])
