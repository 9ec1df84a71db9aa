"""Real kills of real processes."""

import threading

import pytest

from refold import Agent, AlreadyDecided, Runtime, StoreError, ToolContext, open_log, tool
from refold.projections.fold import MAX_CRASHES
from refold.testing import Call, FunctionModel, Reply
from tests.support import (
    Gate,
    assert_sendable,
    calling,
    die,
    in_child,
    intercept,
    processes,
    result_texts,
    scripted,
    tags,
    watched,
)

pytestmark = pytest.mark.both_back_ends


def shop(ledger, after_effect=lambda name: None):
    def effect(name, kind):
        def perform(ctx: ToolContext):
            ledger.add(name, ctx.idempotency_key)
            after_effect(name)
            return name

        return tool(perform, name=name, effect=kind)

    def model(request):
        ledger.add("model", request.iteration)
        first = Reply(calls=[Call("look"), Call("reserve"), Call("pay"), Call("look")])
        return [first, calling("pay"), "Done."][request.iteration]

    tools = [effect("look", "read"), effect("reserve", "idempotent"), effect("pay", "once")]
    return Agent("shop", FunctionModel(model), tools=tools)


def play_shop(location, ledger):
    """Run it to its end, settling each unknown outcome by what the ledger shows."""
    agent = shop(ledger)
    with Runtime(location, [agent]) as rt:
        result, doubts = rt.run(agent, "Buy", run_id="order", thread="ann"), 0
        while result.status == "waiting":
            (item,) = result.pending
            assert (item.kind, item.tool) == ("unknown_outcome", "pay")
            if len(ledger["pay"]) > result_texts(rt.log, "order").count("pay"):
                rt.settle(item.id, by="bo", result="pay")
            else:
                rt.settle(item.id, by="bo", retry=True)
            result, doubts = rt.get("order").wait(), doubts + 1
        return result, doubts


def test_p2_p3_killed_before_and_after_every_commit_a_run_ends_the_same(everywhere):
    doubted = 0
    for location, ledger, (result, doubts) in everywhere(play_shop):
        doubted += doubts
        assert (result.status, result.output) == ("completed", "Done.")
        assert len(ledger["pay"]) == len(set(ledger["pay"])) == 2
        assert len(set(ledger["reserve"])) == 1
        with open_log(location) as log:
            assert result_texts(log, "order") == ["look", "reserve", "pay", "look", "pay"]
            assert_sendable(log.messages("order"))
            # Nothing ran without an intent of its own, and nothing recorded ran again.
            happened = tags(log, "order")
            assert happened.count("model_replied") == 3
            assert len(ledger["model"]) <= 3 + happened.count("step_retried") <= 4
            ran = sum(len(ledger[name]) for name in ("look", "reserve", "pay"))
            assert ran <= happened.count("tool_started") <= 6
            assert len(log.runs()) == 1
            assert log.verify().ok
    assert doubted == 4  # either side of each payment


def die_after(location, ledger, fatal):
    with Runtime(location) as rt:
        rt.run(shop(ledger, lambda name: name == fatal and die()), "Buy", run_id="order")


def test_p2_a_payment_cut_off_is_unknown_until_settled_and_is_not_made_again(location, ledger):
    assert in_child(die_after, location, ledger, "pay")
    for _ in range(2):
        with Runtime(location, [shop(ledger)]) as rt:
            result = rt.get("order").wait()
            assert (result.status, len(ledger["pay"])) == ("waiting", 1)
            assert rt.log.pending() == list(result.pending)
    with Runtime(location) as without_code:
        for _ in range(2):
            without_code.settle(result.pending[0].id, by="bo", error="declined")
        with pytest.raises(AlreadyDecided, match="error, by bo"):
            without_code.settle(result.pending[0].id, by="cy", retry=True)
    with Runtime(location, [shop(ledger)]) as rt:
        assert rt.get("order").wait().status == "completed"
        assert result_texts(rt.log, "order")[2] == "declined"
        assert rt.log.pending() == []


def test_p2_an_idempotent_call_cut_off_is_repeated_under_the_same_key(location, ledger):
    assert in_child(die_after, location, ledger, "reserve")
    with Runtime(location, [shop(ledger)]) as rt:
        assert rt.get("order").wait().status == "completed"
    first, second = ledger["reserve"]
    assert first == second


def test_p2_a_call_is_not_repeated_if_todays_code_withdraws_its_safety(location, ledger):
    assert in_child(die_after, location, ledger, "reserve")
    corrected = scripted(name="shop", tools=[tool(lambda: ledger.add("reserve"), name="reserve")])
    with Runtime(location, [corrected]) as rt:
        assert rt.get("order").wait().pending[0].kind == "unknown_outcome"
    assert len(ledger["reserve"]) == 1


def start_and_die(location, count):
    gate = Gate()
    with Runtime(location, max_active=7) as rt:
        agent = Agent("agent", FunctionModel(lambda request: gate.pass_through()))
        for number in range(count):
            rt.start(agent, "Go", run_id=f"run-{number}")
        die()


def test_p3_a_run_killed_as_soon_as_it_started_is_listed_and_joined(location):
    assert in_child(start_and_die, location, 1)
    with open_log(location) as log:
        assert log.run("run-0").reason == "blocked: no open runtime has the agent 'agent'"
        assert [item.kind for item in log.pending()] == ["blocked"]
    with Runtime(location) as rt:
        assert "no open runtime has the agent" in rt.get("run-0").wait().pending[0].reason
        assert rt.run(scripted("Done."), "Go", run_id="run-0").output == "Done."
        assert len(rt.log.runs()) == 1


def test_a_run_whose_agent_is_gone_can_be_cancelled(location):
    assert in_child(start_and_die, location, 1)
    with Runtime(location) as rt:
        rt.get("run-0").cancel()
        assert rt.get("run-0").wait().status == "aborted"


def test_p3_many_runs_recover_through_a_failed_read_and_a_failed_commit(location, monkeypatch):
    assert in_child(start_and_die, location, 250)
    faults = {"read": [None, None, True], "commit": [None, None, True]}

    def failing(name):
        def wrapper(real, *arguments):
            if faults[name] and faults[name].pop(0):
                raise StoreError("a passing fault")
            return real(*arguments)

        return wrapper

    intercept(monkeypatch.setattr, read=failing("read"), commit=failing("commit"))
    with Runtime(location, [scripted("Done.")], max_active=50) as rt:
        finished = (e for e in rt.log.follow(timeout=30) if e.event.tag == "run_finished")
        assert len({next(finished).stream for _ in range(250)}) == 250
        assert {run.status for run in rt.log.runs()} == {"completed"}
    assert faults == {"read": [], "commit": []}


def bystanders_and_killer(location, life):
    """In its first two lives, the process dies with all three runs in their model calls."""
    all_started, all_in_flight = Gate(), threading.Barrier(3 if life < 2 else 1)

    def model(request):
        all_in_flight.wait()
        if request.messages[0].text == "kill":
            all_started.pass_through()
            die()
        return Gate().pass_through() if life < 2 else "Done."

    agent = Agent("agent", FunctionModel(model))
    with Runtime(location, [agent]) as rt:
        handles = [rt.start(agent, name, run_id=name) for name in ("a", "kill", "b")]
        all_started.open()
        for handle in handles:
            handle.wait()


def test_p3_a_run_that_kills_its_process_is_blocked_and_the_others_finish(location):
    deaths = 0
    while in_child(bystanders_and_killer, location, deaths):
        deaths += 1
        assert deaths <= MAX_CRASHES
    with Runtime(location, [scripted("Mended.")]) as rt:
        assert [rt.get(name).wait().output for name in "ab"] == ["Done.", "Done."]
        (item,) = rt.log.pending()
        assert (item.kind, item.reason) == (
            "blocked",
            "4 processes in a row died while they drove it",
        )
        rt.settle(item.id, by="bo", retry=True)
        assert rt.get("kill").wait().output == "Mended."


def hold_in_tool(location, ledger, gate):
    with Runtime(location) as rt:
        rt.run(shop(ledger, lambda name: gate.pass_through()), "Buy", run_id="order")


def test_p3_another_process_leaves_a_held_run_alone_and_takes_over_when_its_owner_dies(
    location, ledger
):
    gate = Gate(processes)
    owner = processes.Process(target=hold_in_tool, args=(location, ledger, gate))
    owner.start()
    try:
        gate.wait()
        with Runtime(location, [shop(ledger)]) as rt:
            before = tags(rt.log, "order")
            handle = rt.start(shop(ledger), "Buy", run_id="order")
            assert tags(rt.log, "order") == before
            owner.kill()
            assert handle.wait().status == "completed"
    finally:
        owner.kill()
    assert len(ledger["pay"]) == 2


def test_p3_a_run_resumes_under_its_recorded_prompt_or_says_why_not(location):
    pay = tool(lambda: "paid", name="pay", approval=True)
    with Runtime(location) as rt:
        item = rt.run(
            scripted(calling("pay"), prompt="Old.", tools=[pay]), "Go", run_id="r"
        ).pending[0]
    with Runtime(location, [scripted(prompt="New.")]) as rt:
        rt.approve(item.id, by="bo")
        assert [(i.kind, i.reason) for i in rt.get("r").wait().pending] == [
            ("blocked", "the code has no tool 'pay'")
        ]
    agent, requests = watched(
        None, "Done.", prompt="New.", tools=[pay, tool(lambda: 1, name="new")]
    )
    with Runtime(location, [agent]) as rt:
        assert rt.get("r").wait().output == "Done."
        assert result_texts(rt.log, "r") == ["paid"]
    assert (requests[0].prompt, [t.name for t in requests[0].tools]) == ("Old.", ["pay"])
