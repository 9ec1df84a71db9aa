import json
import subprocess
import sys
from hashlib import sha256
from types import SimpleNamespace

import pytest
from msgspec.structs import asdict

from examples import refunds
from refold import RunId, open_log
from refold.events.ids import derive
from refold.events.run import CaseRef
from refold.projections.record import ReplayRecord
from refold.projections.record import parts as p

RUN = RunId.of("ticket-42", "acme")
APPROVAL, DOUBT = f"{RUN}:1", f"{RUN}:2"
A7 = CaseRef("order", "A7", 0)
REVISION = derive("case change", "acme", "order", "A7", 1)
PROMPT = p.PromptRef("refunds", "3", sha256(b"Look an order up before you refund it.").hexdigest())
ACTS = [
    {"id": "u1.a1", "operation": "lookup", "arguments": {"order": "A7"}},
    {"id": "u2.a1", "operation": "refund", "arguments": {"order": "A7", "cents": 4200}},
    {"id": "u2.a2", "operation": "delete_order", "arguments": {"order": "A7"}},
]
REFS = [p.CommandRef(act["id"][:2], act["id"]) for act in ACTS]
MISFIT = "Expected `int`, got `str` - at `$.refunded_cents`"


def digest(data):
    return sha256(json.dumps(data, sort_keys=True, separators=(",", ":")).encode()).hexdigest()


@pytest.fixture(scope="module")
def day(tmp_path_factory):
    path, bank = tmp_path_factory.mktemp("refunds") / "log", refunds.Bank()
    refunds.mailbox.clear()
    output = refunds.handle_ticket(path, bank)
    with open_log(path) as log:
        yield SimpleNamespace(log=log, record=log.record(RUN), bank=bank, output=output)


def test_the_refund_is_paid_once_and_announced_once(day):
    assert day.output == refunds.Resolution(4200, "Refunded in full.")
    assert list(day.bank.payments.values()) == [4200]
    assert refunds.mailbox == [{"subject": "Your refund for order A7", "cents": 4200}]
    order = day.log.for_account("acme").case(refunds.Order, "A7")
    assert (order.value.refunded, order.revision) == (4200, 1)


def test_all_24_fields_are_filled(day):
    names = ReplayRecord.__struct_fields__[:24]
    assert (names[0], names[-1]) == ("turn_id", "recorded_at")
    assert all(asdict(day.record)[name] for name in names)


def test_the_record_says_whose_turn_it_was_and_what_it_read(day):
    record = day.record
    assert (record.turn_id, record.conversation_id, record.account_id) == (
        RUN,
        "customer-9",
        "acme",
    )
    assert (record.phase, record.effort) == ("delivered", "high")
    assert record.recorded_at == max(entry.time for entry in day.log.follow(timeout=0))
    assert record.workflow_versions == (
        p.WorkflowVersionRecord("support", "7", "agent"),
        p.WorkflowVersionRecord("order", "2", "case"),
    )
    assert record.loaded_cases == (A7,)
    assert record.prompt_refs == (PROMPT,)


def test_the_record_says_what_was_proposed(day):
    record = day.record
    units = [p.Unit(f"u{n}", "support", reply.text) for n, reply in enumerate(refunds.SCRIPT, 1)]
    assert record.understanding == p.Understanding((*units,), (*(p.Act(**act) for act in ACTS),))
    assert record.plan_hash == digest(ACTS)
    assert record.target_resolutions == (
        p.TargetResolution("u1.a1", p.Exact(A7)),
        p.TargetResolution("u2.a1", p.Exact(A7)),
    )


def test_the_record_says_what_was_allowed_and_by_whom(day):
    record = day.record
    assert record.act_outcomes == ("ready_to_execute", "awaiting_confirmation", "rejected")
    verdicts = [("allowed", None), ("approval", asdict(A7)), ("forbidden", None)]
    gated = [
        act | {"verdict": verdict, "case": case}
        for act, (verdict, case) in zip(ACTS, verdicts, strict=True)
    ]
    assert record.reduction_plan_hash == digest({"turn_id": str(RUN), "acts": gated})
    reading = p.Policy("read_only", "none", "per_case", "read")
    paying = p.Policy("external_regulated", "explicit_click", "per_case", "once")
    deleting = p.Policy("destructive", "none", "per_command", "once")
    assert record.policy_decisions == (
        p.PolicyDecision(REFS[0], reading, None, True, "policy.allowed"),
        p.PolicyDecision(REFS[1], paying, "confirm_command", True, "policy.confirmed.allowed"),
        p.PolicyDecision(REFS[2], deleting, None, False, "policy.forbidden_risk_class"),
    )
    assert record.interactions_created == (APPROVAL,)
    assert [(each.item.id, each.choice, each.by) for each in record.interactions] == [
        (APPROVAL, "approve", "duty-manager"),
        (DOUBT, "result", "reconciler"),
    ]


def test_the_record_says_what_was_done(day):
    record = day.record
    done = record.command_outcomes
    assert [each.command_ref for each in done] == REFS
    assert [each.outcome for each in done] == [
        p.Committed('{"paid":4200,"refunded":0}'),
        p.Committed("Refunded 4200 cents.", 1, (REVISION,)),
        p.Rejected("forbidden_risk_class", "Tool not run: policy forbids destructive actions"),
    ]
    assert [each.origin for each in done] == [
        p.ModelProposal(digest(ACTS[0])),
        p.ConfirmedInteraction(APPROVAL, digest(ACTS[1]["arguments"]), "duty-manager"),
        p.ModelProposal(digest(ACTS[2])),
    ]
    assert [(each.case_ref, each.case_updates, each.attempts) for each in done] == [
        (A7, (), 1),
        (A7, (4200,), 1),
        (None, (), 0),
    ]
    assert [done[1].idempotency_key] == list(day.bank.payments)
    assert record.event_ids == (REVISION,)
    [sent] = day.log.outbox(status="completed")
    assert record.outbox_ids == (sent.outbox_id,)
    assert record.response_block_ids == (f"{RUN}/receipt/u2.a1", f"{RUN}/answer/u4")


def test_the_record_says_what_was_in_doubt_and_until_when(day):
    assert day.record.reconciliation_attempt_ids == (DOUBT,)
    assert day.record.pending_reconciliations() == []
    at = next(e.position for e in day.log.events(RUN) if e.event.tag == "outcome_unknown")
    then = day.log.record(RUN, at=at)
    assert (then.phase, then.event_ids, then.outbox_ids) == ("executing", (), ())
    assert then.pending_reconciliations() == [DOUBT]


def test_the_record_says_what_was_asked_of_models(day):
    record, busy = day.record, ("overloaded", "too many requests")
    assert [
        (a.task_id, a.attempt, a.model_key, a.outcome, a.input_tokens, a.finish_reasons)
        for a in record.provider_attempts
    ] == [
        ("u1/step", 1, "large", p.Failed(*busy), None, ()),
        ("u1/step", 2, "large", p.FellBack(*busy), None, ()),
        ("u1/step", 3, "small", p.Succeeded(), 310, ("tool_use",)),
        ("u2/step", 1, "large", p.Succeeded(), 350, ("tool_use",)),
        ("u3/step", 1, "large", p.Succeeded(), 440, ("end_turn",)),
        ("u3/step#repair1", 1, "large", p.Succeeded(), 490, ("end_turn",)),
    ]
    shared = {(a.provider_key, a.prompt_ref, a.temperature) for a in record.provider_attempts}
    assert shared == {("scripted", PROMPT, 0)}
    assert [(t.task_id, t.parent, t.depth, t.verdict, t.output_tokens) for t in record.tasks] == [
        ("u1/step", None, 1, p.Accepted(), 18),
        ("u2/step", None, 1, p.Accepted(), 52),
        ("u3/step", None, 1, p.Rejected("invalid_output", MISFIT), 16),
        ("u3/step#repair1", "u3/step", 2, p.Accepted(), 17),
    ]
    assert {task.params for task in record.tasks} == {p.TaskParams(0, None, "high")}
    requests = [e.event.request for e in day.log.events(RUN) if e.event.tag == "step_started"]
    assert [task.input_digest for task in record.tasks] == requests
    assert record.discarded_answers() == [p.DiscardedAnswer("step", 1, "invalid_output", MISFIT)]
    assert record.budget == p.BudgetReport(4, 1590, 2, None, 103, pytest.approx(0.005515))


def test_the_example_runs_as_a_script():
    out = subprocess.check_output([sys.executable, refunds.__file__], text=True)
    assert "approve by duty-manager" in out and out.endswith("Unsettled\n  nothing\n")
