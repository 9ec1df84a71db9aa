import pytest

from refold import (
    RefoldError,
    Runtime,
    ToolContext,
    UnknownOutcome,
    audit,
    open_log,
    sender,
    tool,
    views,
)
from tests.actors.audit.shop import Shop, boss_of
from tests.support import PATIENCE, calling, intercept, scripted, tags


@pytest.mark.parametrize("nested", [False, True])
def test_p2_a_backup_from_any_moment_repeats_no_effect(new_location, monkeypatch, nested):
    sent, paid, copies = [], [], []

    @tool
    def pay(ctx: ToolContext) -> str:
        paid.append(ctx.idempotency_key)
        ctx.enqueue("mail", "a receipt")
        return "paid"

    @sender("mail")
    def send(delivery):
        sent.append(delivery.payload)

    payer = scripted(calling("pay"), calling("pay"), "Done.", tools=[pay])
    agent, location = boss_of(payer) if nested else payer, new_location()

    def commit(real, batches):
        outcome = real(batches)
        copies.append(new_location())
        audit.backup(location, copies[-1])
        return outcome

    with monkeypatch.context() as patch:
        intercept(patch.setattr, commit=commit)
        with Runtime(location, [agent], senders=[send]) as rt:
            rt.run(agent, "go")
    assert len(paid) == len(sent) == 2

    asked = set()
    for copy in copies:
        with Runtime(copy, [agent], senders=[send]) as rt:
            for run in rt.log.runs():
                rt.get(run.run_id).wait()
        with open_log(copy) as log:
            asked |= {(item.kind, item.tool) for item in log.pending()}
        assert len(paid) == len(sent) == 2
        assert audit.verify(copy).ok and audit.replay_all(copy).ok
        assert not any(views.check(copy, name).differences for name in ("runs", "queues", "outbox"))
    assert asked == {
        ("approval", "pay"),
        ("unknown_outcome", "pay"),
        ("unknown_outcome", "outbox:mail"),
    }


@pytest.mark.both_back_ends
def test_p2_a_restored_approval_is_asked_for_again_with_a_warning(new_location):
    shop, location, copies = Shop(approval=True), new_location(), [new_location(), new_location()]
    with Runtime(location) as rt:
        (old,) = rt.run(shop.agent, "Refund A7", run_id="r").pending
    audit.backup(location, copies[0])
    with Runtime(location) as rt:
        rt.approve(old.id, by="bo")
    audit.backup(location, copies[1])

    for paid, copy in enumerate(copies):
        for _ in range(2):
            with Runtime(copy, [shop.agent]) as rt:
                (item,) = rt.get("r").wait().pending
                assert item.id != old.id and "may already have happened" in item.reason
                assert tags(rt.log, "r").count("log_restored") == 1
        with Runtime(copy, [shop.agent]) as rt:
            assert len(shop.paid) == paid
            rt.approve(item.id, by="bo")
            assert rt.get("r").wait().status == "completed"
        assert len(shop.paid) == paid + 1
        assert audit.replay_all(copy, agent=shop.agent).ok


def test_runs_that_start_after_a_restore_go_on_as_usual(new_location):
    shop, copy = Shop(), new_location()
    with Runtime(new_location()) as rt:
        rt.run(shop.agent, "Refund A7", thread="t")
        audit.backup(rt.log, copy)
    with Runtime(copy) as rt:
        assert rt.run(shop.agent, "Refund A7", thread="t").status == "completed"


@pytest.mark.parametrize("deduplicated", [False, True])
def test_p2_a_restored_delivery_is_sent_only_if_that_is_safe_or_asked(new_location, deduplicated):
    @tool
    def mail(ctx: ToolContext) -> str:
        ctx.enqueue("mail", "hello")
        return "queued"

    sent, copy = [], new_location()
    send = sender("mail", deduplicated=deduplicated)(sent.append)
    with Runtime(new_location()) as rt:
        rt._dispatcher.services.destinations = ["mail"]  # so that it stays queued
        rt.run(scripted(calling("mail"), "ok", tools=[mail]), "go")
        audit.backup(rt.log, copy)
    with Runtime(copy, senders=[send]) as rt:
        for entry in rt.log.follow(timeout=PATIENCE):
            if entry.event.tag == "send_ended" and entry.event.outcome == "delivered":
                break
            if entry.event.tag == "send_ended" and not deduplicated:
                assert not sent and "restored" in rt.log.pending()[0].reason
                rt.settle(rt.log.pending()[0].id, by="bo", retry=True)
    assert len(sent) == 1


def doubting(done):
    @tool
    def pay(ctx: ToolContext) -> None:
        if ctx.attempt == 1:
            raise UnknownOutcome("no answer")
        done.append("paid")

    return scripted(calling("pay"), "ok", tools=[pay])


def test_p2_a_restored_unknown_outcome_is_not_retried_by_the_old_decision(new_location):
    done, copy = [], new_location()
    agent = doubting(done)
    with Runtime(new_location()) as rt:
        (old,) = rt.run(agent, "go", run_id="r").pending
        audit.backup(rt.log, copy)
    with Runtime(copy, [agent]) as rt:
        (item,) = rt.get("r").wait().pending
        assert "restored from a backup" in item.reason and "no answer" in item.reason
        with pytest.raises(RefoldError, match="restored"):
            rt.settle(old.id, by="bo", retry=True)
        assert not done
        rt.settle(item.id, by="bo", retry=True)
        assert rt.get("r").wait().status == "completed" and done == ["paid"]
        assert [i.status for i in rt.log.record("r").interactions] == ["invalidated", "resolved"]
    assert audit.replay_all(copy).ok


def test_the_doubt_of_a_run_that_has_ended_names_the_restore(new_location):
    agent, copy = doubting([]), new_location()
    with Runtime(new_location()) as rt:
        handle = rt.get(rt.run(agent, "go").run_id)
        handle.cancel()
        assert handle.wait().status == "aborted"
        audit.backup(rt.log, copy)
    with Runtime(copy, [agent]) as rt:
        (item,) = rt.log.pending()
        assert "restored from a backup" in item.reason
        rt.settle(item.id, by="bo", result="paid")
        assert rt.log.pending() == []
    assert audit.replay_all(copy).ok and not views.check(copy, "runs").differences


def test_p2_a_restored_delivery_in_doubt_is_not_resent_by_the_old_decision(new_location):
    @tool
    def mail(ctx: ToolContext) -> None:
        ctx.enqueue("mail", "hello")

    @sender("mail")
    def send(delivery):
        raise OSError("no answer")

    copy = new_location()
    with Runtime(new_location(), senders=[send]) as rt:
        rt.run(scripted(calling("mail"), "ok", tools=[mail]), "go")
        next(e for e in rt.log.follow(timeout=PATIENCE) if e.event.tag == "send_ended")
        (old,) = rt.log.pending()
        audit.backup(rt.log, copy)
    with Runtime(copy, senders=[send]) as rt:
        with pytest.raises(RefoldError, match="restored"):
            rt.settle(old.id, by="bo", retry=True)
        (item,) = rt.log.pending()
        assert "restored from a backup" in item.reason
        assert [i.item for i in rt.log.record(old.run_id).interactions] == [old, item]
        rt.settle(item.id, by="bo", result="sent")
        assert [row.status for row in rt.log.outbox()] == ["completed"]
    assert not views.check(copy, "outbox").differences
