import asyncio
import json

import pytest

from refold import (
    Agent,
    Compaction,
    InvalidInput,
    Middleware,
    ModelError,
    NotFound,
    Retry,
    Runtime,
    Stop,
    UnknownOutcome,
    audit,
    open_log,
    tool,
)
from refold.projections.loading import Loader
from refold.testing import Call, FunctionModel, Reply
from tests.actors.audit.forging import replacing, rewritten
from tests.actors.audit.shop import Shop, Total, boss_of, parrot
from tests.support import Gate, calling, scripted

pytestmark = pytest.mark.both_back_ends


class Counting(Middleware):
    def on_run_start(self, ctx):
        ctx.update(Total, 1)

    def before_model(self, ctx):
        ctx.update(Total, 2)

    def before_tool(self, ctx, call):
        ctx.update(Total, 3)

    def after_tool(self, ctx, call, result):
        ctx.update(Total, ctx.state[Total])

    def on_run_end(self, ctx, status, reason):
        pass


def eventful(rt):
    """Runs that take every kind of turn. Returns their agents."""

    @tool
    def doubtful() -> str:
        raise UnknownOutcome("the line went dead")

    @tool(effect="read")
    def broken() -> str:
        raise ValueError("no such order")

    @tool(approval=True, approval_seconds=0.001)
    def hasty() -> str:
        return "ran"

    failures = [ModelError("busy", passing=True)]

    def flaky(request):
        if failures:
            raise failures.pop()
        return "at last"

    shop = Shop(approval=True, middleware=[Counting()])
    waiting = rt.run(shop.agent, "Refund A7", thread="t")
    queued = [rt.start(shop.agent, "again", thread="t") for _ in range(2)]
    queued[0].cancel()
    rt.get(waiting.run_id).send("hurry")
    rt.approve(waiting.pending[0].id, by="bo")
    rt.get(waiting.run_id).wait()
    rt.reject(queued[1].wait().pending[0].id, by="bo")
    rt.get(waiting.run_id).fork(1, prompt="Be stern.", results={0: "nothing"}).wait()

    calls = Reply(calls=[Call("broken"), Call("missing"), Call("broken", "{"), Call("doubtful")])
    unlucky = scripted(calls, "so be it", name="unlucky", tools=[doubtful, broken])
    rt.settle(rt.run(unlucky, "go").pending[0].id, by="bo", result="it happened")
    agents = [
        boss_of(parrot(name="worker")),
        Agent("flaky", FunctionModel(flaky), retry=Retry(base_delay=0.001)),
        scripted(calling("transfer_to_second"), name="first", handoffs=[parrot(name="second")]),
        scripted("many", "3", name="typed", output=int),
        scripted(calling("hasty"), "too late", name="hasty", tools=[hasty]),
        scripted(*[calling("broken")] * 9, name="stuck", tools=[broken], stop=Stop(repeats=2)),
    ]
    for agent in agents:
        rt.run(agent, "go")
    forgetful = parrot(name="forgetful", compaction=Compaction(tokens=40, keep=1))
    for turn in range(6):
        rt.run(forgetful, f"this is turn number {turn} of a long talk", thread="long")
    return [shop.agent, unlucky, forgetful, *agents]


def test_p5_runs_of_every_kind_replay_the_same_with_and_without_their_code(location):
    with Runtime(location) as rt:
        agents = eventful(rt)
    with open_log(location) as log:
        runs = log.runs()
        seen = {entry.event.tag for run in runs for entry in log.events(run.run_id)}
        told = []
        replays = audit.replay_all(log, progress=lambda *numbers: told.append(numbers))
        assert (replays.failures, replays.runs) == ([], len(runs))
        assert told[-1] == (len(runs), len(runs))
        assert all(audit.replay(log, run.run_id).status == "same" for run in runs)
        for agent in agents:
            assert audit.replay_all(log, agent=agent).failures == []
    assert seen >= {"compacted", "handed_off", "child_finished", "step_retried", "inbox_read"}


def refund_once(location, ledger):
    @tool
    def refund() -> str:
        ledger.add("refund")
        return "ok"

    agent = scripted(calling("refund"), "Done.", tools=[refund])
    with Runtime(location, [agent]) as rt:
        rt.run(agent, "go", run_id="r", thread="t")


def test_p5_a_run_replays_the_same_wherever_it_was_killed(everywhere):
    for location, _, _ in everywhere(refund_once):
        assert audit.replay(location, "r").status == "same"


def test_a_run_that_is_being_driven_replays_as_far_as_it_has_come(rt):
    gate = Gate()
    handle = rt.start(scripted(calling("pass_through"), "ok", tools=[gate.pass_through]), "go")
    gate.wait()
    replay = asyncio.run(audit.areplay(rt.log, handle.run_id))
    gate.open()
    assert (replay.status, replay.steps) == ("same", 1)


def test_p5_a_tools_error_is_reused_as_recorded_wherever_its_source_has_moved(rt):
    def agent(blank_lines):
        names = {}
        exec("\n" * blank_lines + "def find() -> str: raise ValueError('no such order')", names)
        return scripted(calling("find"), "Sorry.", tools=[names["find"]])

    run_id = rt.run(agent(0), "go").run_id
    assert audit.replay(rt.log, run_id, agent=agent(40)).status == "same"
    assert rt.log.request(run_id, 1).messages[-1].text == "no such order"


def without(tag):
    def change(record):
        events = [event for event in json.loads(record.body) if event["type"] != tag]
        return json.dumps(events).encode() if events else b""

    return change


REVIEWED = b'{"type":"calls_reviewed"},'


@pytest.mark.parametrize(
    ("change", "step", "event", "field"),
    [
        (replacing(b"Refund A7", b"Refund A8"), 0, "step_started", "request"),
        (replacing(b'{\\"cents\\":100}', b'{\\"cents\\":7}'), 1, "step_started", "request"),
        (replacing(b'["approval"]', b'["allowed"]'), 1, "calls_gated", "verdicts[0]"),
        (without("decided"), 1, "tool_started", "type"),
        (without("tool_started"), 0, "tool_finished", "type"),
        (replacing(REVIEWED, REVIEWED * 2), 0, "calls_reviewed", "type"),
        (
            replacing(b'"step":0,"call":0,"content"', b'"step":0,"call":9,"content"'),
            0,
            "tool_finished",
            "type",
        ),
        (
            replacing(b'ed","status":"completed"', b'ed","status":"failed"'),
            2,
            "run_finished",
            "status",
        ),
    ],
)
def test_a_rehashed_forgery_is_named_by_event_and_field(new_location, change, step, event, field):
    with Runtime(location := new_location()) as rt:
        rt.approve(
            rt.run(Shop(approval=True).agent, "Refund A7", run_id="r").pending[0].id, by="bo"
        )
        rt.get("r").wait()
    forged = rewritten(location, new_location(), change)
    assert audit.verify(forged).ok
    found = audit.replay(forged, "r").divergence
    assert (found.step, found.kind, found.event, found.field) == (step, "log", event, field)
    assert audit.replay_all(forged).failures[0].divergence == found


def test_a_run_that_cannot_be_read_is_reported_and_the_others_are_replayed(new_location):
    with Runtime(location := new_location()) as rt:
        for word in ("good", "bad"):
            rt.run(parrot(), word)
    replays = audit.replay_all(rewritten(location, new_location(), replacing(b'"bad"', b"bad")))
    assert (replays.runs, [each.status for each in replays.failures]) == (2, ["damaged"])


@pytest.mark.parametrize("agent", [None, parrot(prompt="changed")])
def test_p8_interleaved_threads_are_each_read_once(rt, monkeypatch, agent):
    for turn in range(12):
        rt.run(parrot(), "word", thread=f"thread {turn % 3}")
    monkeypatch.setattr(Loader, "heritage", None)
    replays = audit.replay_all(rt.log, agent=agent)
    assert (replays.runs, replays.steps) == (12, 12)
    assert [each.divergence.kind for each in replays.failures] == (["prompt"] * 12 if agent else [])


def test_p9_an_account_replays_only_its_own_runs(rt):
    run_id = rt.run(parrot(), "hello", account="acme").run_id
    assert audit.replay(rt.log.for_account("acme"), run_id).ok
    with pytest.raises(NotFound):
        audit.replay(rt.log.for_account("other"), run_id)
    with pytest.raises(InvalidInput, match="whole log"):
        audit.replay_all(rt.log.for_account("acme"))
