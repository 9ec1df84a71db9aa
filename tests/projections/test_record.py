import asyncio
import threading
from datetime import UTC, datetime
from hashlib import sha256
from itertools import groupby

import pytest
from hypothesis import given, settings
from msgspec.structs import asdict

from refold import (
    Agent,
    Compaction,
    ModelError,
    NotFound,
    Prompt,
    RunId,
    Runtime,
    Stop,
    ToolContext,
    Usage,
    sender,
    tool,
)
from refold.projections.record import ReplayRecord, parts
from refold.testing import Call, FunctionModel, Reply, ScriptedModel
from tests.projections.stories import Skipper, ask, count, look, pay, stories, wipe
from tests.support import Gate, calling, scripted


def record_of(rt, agent, **options):
    return rt.log.record(rt.run(agent, "Go", **options).run_id)


def history(log, run_id):
    """The run's record at each of its positions."""
    positions = sorted({entry.position for entry in log.events(run_id)})
    return [log.record(run_id, at=position) for position in positions]


def outcomes(record):
    return [each.outcome for each in record.command_outcomes]


def test_a_received_record_is_empty():
    run_id, now = RunId.new(), datetime.now(UTC)
    record = ReplayRecord.received(run_id, "ann", "acme", now)
    assert {name: value for name, value in asdict(record).items() if value} == {
        "turn_id": run_id,
        "conversation_id": "ann",
        "account_id": "acme",
        "phase": "received",
        "effort": "medium",
        "recorded_at": now,
        "status": "running",
    }
    assert record.discarded_answers() == record.pending_reconciliations() == []


@settings(max_examples=50)
@given(stories)
def test_p4_a_record_explains_every_call_and_never_rewrites_its_past(rt, story):
    run_id = story.play(rt).run_id
    records = history(rt.log, run_id)
    assert records[-1] == rt.log.record(run_id)
    for before, record in zip([records[0], *records], records, strict=False):
        acts = record.understanding.acts if record.understanding else ()
        assert len(acts) == len(record.act_outcomes) == len(record.command_outcomes)
        allowed = {each.command_ref for each in record.policy_decisions if each.allowed}
        assert allowed >= {each.command_ref for each in record.command_outcomes if each.attempts}
        unknown = [each.attempt_id for each in outcomes(record) if each.kind == "outcome_unknown"]
        assert record.pending_reconciliations() == unknown
        assert record.effects_may_exist >= before.effects_may_exist
        assert not (record.phase == "failed" and (unknown or record.event_ids))
        for name in ("event_ids", "interactions_created", "reconciliation_attempt_ids"):
            assert getattr(record, name)[: len(getattr(before, name))] == getattr(before, name)
        for old, new in zip(outcomes(before), outcomes(record), strict=False):
            assert old == new or old.kind not in ("committed", "failed", "rejected")
    assert {each.kind for each in outcomes(record)} <= {"committed", "failed", "rejected"}
    assert [act.operation for act in acts] == rt.log.graph(run_id).tool_sequence
    revisions = {
        (done.case_ref.case_id, done.outcome.new_revision)
        for done in record.command_outcomes
        if done.case_updates
    }
    assert len(revisions) == len(set(record.event_ids))


def test_each_call_that_does_not_run_says_why(rt):
    calls = [Call("nothing"), Call("count"), Call("wipe"), Call("look", id="skip")]
    tools = [count, wipe, look]
    agent = scripted(
        Reply(calls=calls), "Done.", tools=tools, forbid=["destructive"], middleware=[Skipper()]
    )
    record = record_of(rt, agent)
    assert record.act_outcomes == ("rejected", "needs_value", "rejected", "rejected")
    assert [each.code for each in outcomes(record)] == [
        "unknown_tool",
        "invalid_arguments",
        "forbidden_risk_class",
        "skipped_by_middleware",
    ]
    assert [(d.command_ref.command_id, d.allowed) for d in record.policy_decisions] == [
        ("u1.a3", False),
        ("u1.a4", False),
    ]
    assert record.target_resolutions == (parts.TargetResolution("u1.a2", parts.Missing()),)
    assert not record.effects_may_exist


def test_the_plan_hash_leaves_out_the_providers_call_ids(rt):
    calls = [Call("look", id="x"), Call("look", id="y"), Call("look", {"fail": True}, id="x")]
    first, second, other = (
        record_of(rt, scripted(Reply(calls=[call]), "Done.", tools=[look])) for call in calls
    )
    assert first.plan_hash == second.plan_hash != other.plan_hash
    assert first.reduction_plan_hash != second.reduction_plan_hash


def test_a_record_shows_who_decided_what_on_which_arguments(rt):
    calls = [Call("count", {"name": "a"}), Call("count", {"name": "b"})]
    result = rt.run(scripted(Reply(calls=calls), "Done.", tools=[count]), "Go")
    first, second = (item.id for item in result.pending)
    waiting = rt.log.record(result.run_id)
    assert (waiting.phase, waiting.status) == ("reduced", "waiting")
    assert outcomes(waiting) == [parts.AwaitingConfirmation(item) for item in (first, second)]
    assert {each.reason_key for each in waiting.policy_decisions} == {
        "policy.confirmation_required"
    }
    assert waiting.response_block_ids == (f"{result.run_id}/card/1", f"{result.run_id}/card/2")

    rt.reject(second, by="cy", reason="once is enough")
    rt.approve(first, by="bo", arguments={"name": "a", "by": 2})
    rt.get(result.run_id).wait()
    record = rt.log.record(result.run_id)
    assert [(i.act, i.item.arguments, i.status, i.by, i.content) for i in record.interactions] == [
        ("u1.a1", {"name": "a"}, "resolved", "bo", '{"name":"a","by":2}'),
        ("u1.a2", {"name": "b"}, "declined", "cy", "once is enough"),
    ]
    edited, rejected = record.command_outcomes
    approved = sha256(b'{"by":2,"name":"a"}').hexdigest()
    assert edited.origin == parts.ConfirmedInteraction(first, approved, "bo")
    assert (edited.arguments, edited.case_updates) == ({"name": "a", "by": 2}, (2,))
    assert (rejected.outcome.code, rejected.origin.kind) == ("declined", "model_proposal")
    assert [each.allowed for each in record.policy_decisions] == [True, False]
    assert record.reduction_plan_hash == waiting.reduction_plan_hash
    assert rt.log.record(result.run_id, at=waiting.position) == waiting


def test_an_approval_that_went_stale_allows_nothing(rt):
    agent = scripted(calling("count", name="a"), "Done.", tools=[count])
    slow, quick = rt.run(agent, "Go"), rt.run(agent, "Go")
    for result in (quick, slow):
        rt.approve(result.pending[0].id, by="bo")
        rt.get(result.run_id).wait()
    record = rt.log.record(slow.run_id)
    stale, exact = (each.resolution for each in record.target_resolutions)
    assert (stale.kind, stale.current_revision, exact.case_ref.expected_revision) == ("stale", 1, 1)
    assert [case.expected_revision for case in record.loaded_cases] == [0]
    assert [each.status for each in record.interactions] == ["resolved", "active"]
    assert not record.policy_decisions[0].allowed


def test_an_expired_approval_and_a_question_that_the_end_made_pointless(rt):
    hurried = tool(wipe.callback.function, approval=True, approval_seconds=0.001)
    handle = rt.start(scripted(calling("wipe"), calling("ask"), tools=[hurried, ask]), "Go")
    next(entry for entry in rt.log.follow() if entry.event.tag == "question_asked")
    handle.cancel("too late")
    handle.wait()
    record = rt.log.record(handle.run_id)
    assert [each.status for each in record.interactions] == ["expired", "invalidated"]
    assert [each.code for each in outcomes(record)] == ["expired", "run_ended"]
    assert (record.phase, str(record.reason)) == ("failed", "cancelled: too late")
    assert record.response_block_ids == (f"{handle.run_id}/notice/cancelled",)


def test_p2_a_run_that_ends_in_doubt_is_not_failed_and_settling_ends_the_doubt(rt):
    handle = rt.start(scripted(calling("pay"), tools=[pay]), "Go")
    [item] = handle.wait().pending
    handle.cancel()
    handle.wait()
    record = rt.log.record(handle.run_id)
    assert (record.status, record.phase) == ("aborted", "executing")
    assert record.pending_reconciliations() == [item.id]

    rt.settle(item.id, by="bo", result="paid")
    record = rt.log.record(handle.run_id)
    assert (record.phase, outcomes(record)) == ("committed", [parts.Committed("paid")])
    assert (record.pending_reconciliations(), record.reconciliation_attempt_ids) == ([], (item.id,))


def test_the_outbox_counts_as_of_the_position(location):
    @tool
    def notify(ctx: ToolContext) -> str:
        ctx.enqueue("mail", "Hello")
        return "queued"

    @sender("mail")
    def mail(message):
        if message.attempt_count == 1:
            raise ConnectionError("the line dropped")

    @mail.reconciler
    def check(message):
        raise ConnectionError("still down")

    with Runtime(location, senders=[mail]) as rt:
        run_id = rt.run(scripted(calling("notify"), "Done.", tools=[notify]), "Go").run_id
        next(entry for entry in rt.log.follow() if entry.event.tag == "reconcile_failed")
        [item], doubted = rt.log.pending(), rt.log.record(run_id)
        assert (doubted.phase, doubted.pending_reconciliations()) == ("delivered", [item.id])
        assert doubted.interactions[0].reconciler_failures[0] == "still down"
        rt.settle(item.id, by="bo", retry=True)
    with Runtime(location) as rt:
        record = rt.log.record(run_id)
        assert record.outbox == tuple(rt.log.outbox()) and record.outbox[0].status == "completed"
        assert record.reconciliation_attempt_ids == (item.id,)
        assert (record.pending_reconciliations(), record.interactions[0].by) == ([], "bo")
        assert record.recorded_at == record.outbox[0].completed_at
        assert rt.log.record(run_id, at=doubted.position) == doubted
        past = [rt.log.record(run_id, at=at) for at in range(2, record.position + 1)]
        statuses = [each.outbox[0].status if each.outbox_ids else None for each in past]
        assert [status for status, _ in groupby(statuses)] == [
            *(None, "pending", "dispatching", "outcome_unknown"),
            *("pending", "dispatching", "completed"),
        ]
        assert all(each.position <= at for at, each in enumerate(past, 2))


def test_repairs_form_a_chain_whose_rounds_are_counted(rt):
    record = record_of(rt, scripted(calling("look"), "a", "b", "c", tools=[look], output=int))
    assert [(task.task_id, task.parent, task.unit) for task in record.tasks[1:]] == [
        ("u2/step", None, "u2"),
        ("u2/step#repair1", "u2/step", "u3"),
        ("u2/step#repair2", "u2/step#repair1", "u4"),
    ]
    assert [each.round for each in record.discarded_answers()] == [1, 2, 3]
    assert (record.budget.max_depth, record.budget.exhausted) == (3, "chain_depth")


@pytest.mark.parametrize(
    ("limit", "bound"),
    [({"max_iterations": 1}, "model_calls"), ({"stop": Stop(tokens=5)}, "prompt_tokens")],
)
def test_a_budget_that_runs_out_after_an_effect_does_not_fail_the_turn(rt, limit, bound):
    reply = Reply(calls=[Call("wipe")], usage=Usage(10, 1))
    record = record_of(rt, scripted(reply, tools=[wipe], **limit))
    assert (record.budget.exhausted, record.status, record.phase) == (bound, "aborted", "committed")


def test_a_model_that_fails_or_is_interrupted_fails_the_turn(rt):
    def refuse(request):
        raise ModelError("no such key", code="auth")

    record = record_of(rt, Agent("agent", FunctionModel(refuse)))
    assert (record.phase, record.understanding) == ("failed", None)
    assert record.provider_attempts[0].outcome == parts.Failed("auth", "no such key")
    assert record.tasks[0].verdict == parts.Failed("model_error", "no such key")

    asked = threading.Event()

    async def hang(request):
        asked.set()
        await asyncio.Event().wait()

    handle = rt.start(Agent("slow", FunctionModel(hang)), "Go")
    asked.wait()
    assert rt.log.record(handle.run_id).tasks[0].verdict == parts.InProgress()
    handle.cancel()
    handle.wait()
    assert rt.log.record(handle.run_id).provider_attempts[0].outcome == parts.Cancelled()


def test_a_summary_is_a_task_and_is_paid_for(rt):
    def answer(request):
        if not request.tools:
            return Reply("So far, looking.", usage=Usage(50, 5))
        return calling("look") if request.iteration < 5 else "Done."

    unpinned = tool(look.callback.function, effect="read")
    rule = Compaction(tokens=250, keep=2, strategy="summarize")
    record = record_of(rt, Agent("agent", FunctionModel(answer), "", [unpinned], compaction=rule))
    assert [task.task_id for task in record.tasks[3:6]] == ["u4/step", "u5/summary", "u5/step"]
    assert (record.budget.model_calls, record.budget.prompt_tokens) == (7, 50)


def test_a_record_names_every_prompt_message_and_turn_that_the_model_read(rt):
    gate = Gate()
    wait = tool(gate.pass_through, name="wait")
    script = [calling("wait"), calling("transfer_to_billing"), "Done."]
    billing = Agent("billing", ScriptedModel(script), Prompt("Bill.", "billing", "4"), version="9")
    earlier = rt.run(scripted("Hello."), "Hi", thread="t")
    desk = scripted(*script, name="desk", prompt="Help.", tools=[wait], handoffs=[billing])
    handle = rt.start(desk, "Go", thread="t")
    gate.wait()
    handle.send("And hurry")
    unread = rt.log.record(handle.run_id)
    assert (outcomes(unread), len(unread.input)) == ([parts.InProgress()], 1)
    gate.open()
    handle.wait()
    record = rt.log.record(handle.run_id)
    assert [message.text for message in record.input] == ["Go", "And hurry"]
    assert record.previous_turn_id == earlier.run_id
    assert [(v.key, v.version) for v in record.workflow_versions] == [
        ("desk", "1"),
        ("billing", "9"),
    ]
    assert record.prompt_refs == (
        parts.PromptRef(None, None, sha256(b"Help.").hexdigest()),
        parts.PromptRef("billing", "4", sha256(b"Bill.").hexdigest()),
    )


def test_a_fork_is_explained_from_its_own_first_step_under_its_own_prompt(rt):
    agent = scripted(calling("look"), "Done.", prompt=Prompt("Old", "main"), tools=[look])
    source = rt.start(agent, "Go")
    source.wait()
    fork = source.fork(1, prompt="New")
    fork.wait()
    record, graph = rt.log.record(fork.run_id), rt.log.graph(fork.run_id)
    assert (record.fork.source, [task.unit for task in record.tasks]) == (source.run_id, ["u2"])
    assert record.prompt_refs == (parts.PromptRef(None, None, sha256(b"New").hexdigest()),)
    assert graph.prompt_hash == sha256(b"Newlook").hexdigest()
    assert [rt.log.request(fork.run_id, step).prompt for step in (0, 1)] == ["Old", "New"]


def test_p9_there_is_no_record_of_another_accounts_run_or_from_before_its_start(rt):
    run_id = rt.run(scripted("Done."), "Go", account="acme").run_id
    assert asyncio.run(rt.log.for_account("acme").arecord(run_id)).account_id == "acme"
    with pytest.raises(NotFound, match="no run"):
        rt.log.for_account("other").record(run_id)
    with pytest.raises(NotFound, match="starts at position"):
        rt.log.record(run_id, at=1)


def test_a_blocked_run_says_why_and_who_gave_it_up(location):
    with Runtime(location) as rt:
        result = rt.run(scripted(calling("count", name="a"), tools=[count]), "Go")
    with Runtime(location, [scripted()]) as rt:
        rt.approve(result.pending[0].id, by="bo")
        [blocked] = rt.get(result.run_id).wait().pending
        rt.settle(blocked.id, by="cy", error="the tool is gone")
        rt.get(result.run_id).wait()
        record = rt.log.record(result.run_id)
    last = record.interactions[-1]
    assert (last.act, last.item.reason, last.by) == (None, "the code has no tool 'count'", "cy")
    assert (record.phase, outcomes(record)[0].code) == ("failed", "run_ended")
