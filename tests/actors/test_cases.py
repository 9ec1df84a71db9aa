import asyncio

import pytest

from refold import NOT_DONE, Case, InvalidInput, Runtime, ToolContext, UnknownOutcome, tool
from tests.support import calling, result_texts, scripted

pytestmark = pytest.mark.both_back_ends


class Order(Case[int, int]):
    """The cents refunded so far, of the 100 that were paid."""

    KEY = "order"

    @staticmethod
    def apply(value, update):
        if value + update > 100:
            raise ValueError("more than was paid")
        return value + update


def refunder(ledger, cents=60, then=lambda: None, name="agent", check=None, **options):
    @tool(case=(Order, "order"), **options)
    async def refund(ctx: ToolContext, order: str, cents: int):
        ctx.case.update(cents)
        await asyncio.sleep(0)
        ledger.add("paid", [ctx.case.revision, ctx.case.value])
        then()
        return "refunded"

    if check:
        refund.reconciler(check)
    return scripted(calling("refund", order="A7", cents=cents), "Done.", name=name, tools=[refund])


def hang_up():
    raise UnknownOutcome("the bank hung up")


def test_runs_take_turns_at_a_case_so_no_conflict_follows_an_effect(location, ledger):
    agent = refunder(ledger, cents=10)

    async def main():
        async with Runtime(location) as one, Runtime(location) as other:
            await asyncio.gather(*(rt.arun(agent, "Go", account="acme") for rt in [one, other] * 8))
            return one.log.for_account("acme").case(Order, "A7"), one.log.case(Order, "A7")

    ours, nobodys = asyncio.run(main())
    assert ledger["paid"] == [[revision, 10 * revision] for revision in range(10)]
    assert (ours.value, ours.revision, nobodys.revision) == (100, 10, 0)


def test_an_approval_for_an_older_revision_is_asked_again(rt, ledger):
    agent = refunder(ledger, cents=30, approval=True)
    first, second = (rt.run(agent, "Go") for _ in range(2))
    for result in (first, second):
        rt.approve(result.pending[0].id, by="bo")
        again = rt.get(result.run_id).wait().pending
    assert [(item.case.expected_revision, item.reason) for item in again] == [
        (1, "the case has changed since it was approved")
    ]
    assert len(ledger["paid"]) == 1
    rt.approve(again[0].id, by="bo")
    rt.get(second.run_id).wait()
    assert rt.log.case(Order, "A7").value == 60


def test_an_approval_edited_to_name_another_case_is_asked_again(rt, ledger):
    result = rt.run(refunder(ledger, approval=True), "Go")
    rt.approve(result.pending[0].id, by="bo", arguments={"order": "B8", "cents": 1})
    assert rt.get(result.run_id).wait().pending[0].case.case_id == "B8"


def test_an_unknown_outcome_keeps_its_case_until_it_is_settled(rt, ledger):
    doubtful = rt.run(refunder(ledger, then=hang_up), "Go")
    cancelled, patient = (rt.run(refunder(ledger, name="other"), "Go") for _ in range(2))
    assert (patient.status, patient.pending) == ("waiting", doubtful.pending)
    for result in (cancelled, doubtful):
        rt.get(result.run_id).cancel()
        assert rt.get(result.run_id).wait().status == "aborted"
    assert rt.get(patient.run_id).wait().pending == doubtful.pending
    rt.settle(doubtful.pending[0].id, by="bo", result="refunded")
    assert rt.get(patient.run_id).wait().status == "completed"
    assert [revision for revision, _ in ledger["paid"]] == [0, 1]


def test_a_reconciler_is_asked_again_with_backoff_and_can_change_the_case(rt, ledger):
    findings = iter([NOT_DONE, None, "found"])

    def check(ctx, order, cents):
        ctx.case.update(cents)
        return next(findings)

    result = rt.run(refunder(ledger, then=hang_up, check=check), "Go")
    next(entry for entry in rt.log.follow() if entry.event.tag == "run_finished")
    assert (result_texts(rt.log, result.run_id), len(ledger["paid"])) == (["found"], 2)
    assert rt.log.case(Order, "A7").value == 60
    times = {entry.event.tag: entry.time for entry in rt.log.events(result.run_id)}
    assert (times["decided"] - times["reconcile_failed"]).total_seconds() >= 1


def test_a_read_sees_its_case_but_cannot_change_it(rt, ledger):
    rt.run(refunder(ledger), "Go")

    @tool(effect="read", case=(Order, "order"))
    def look(ctx: ToolContext, order: str):
        return ctx.case.value

    reader = scripted(calling("look", order="A7"), "Done.", name="reader", tools=[look])
    assert result_texts(rt.log, rt.run(reader, "Go").run_id) == ["60"]
    meddler = rt.run(refunder(ledger, name="meddler", effect="read"), "Go")
    assert "cannot change its case" in result_texts(rt.log, meddler.run_id)[0]


def test_a_person_who_settles_can_change_the_case_as_the_tool_would_have(rt, location, ledger):
    (item,) = rt.run(refunder(ledger, then=hang_up), "Go").pending
    with pytest.raises(InvalidInput, match="more than was paid"):
        rt.settle(item.id, by="bo", result="refunded", case_updates=[60, 60])
    with Runtime(location) as codeless, pytest.raises(InvalidInput, match="with its agent"):
        codeless.settle(item.id, by="bo", result="refunded", case_updates=[60])
    rt.settle(item.id, by="bo", result="refunded", case_updates=[60])
    assert rt.log.case(Order, "A7").value == 60
