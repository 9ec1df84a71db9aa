"""A thread cannot be stopped, so its effect must not be repeated while it may still happen."""

import pytest

from refold import NOT_DONE, InvalidInput, Runtime, ToolContext, sender, tool
from tests.actors.test_outbox import NOTIFIER, until
from tests.support import Gate, calling, result_texts, scripted

pytestmark = pytest.mark.both_back_ends


def slow_payer(ledger, gate, **options):
    @tool(**options)
    def pay():
        gate.pass_through()
        ledger.add("paid")
        return "paid"

    pay.reconciler(lambda ctx: "found" if ledger["paid"] else NOT_DONE)
    return scripted(calling("pay"), "Done.", tools=[pay])


def first(log, tag):
    return next(entry.event for entry in log.follow(timeout=30) if entry.event.tag == tag)


@pytest.mark.parametrize("timeout", [None, 0.2], ids=["cut off", "timed out"])
def test_p2_a_call_that_outlives_its_runtime_is_not_repeated_by_another(location, ledger, timeout):
    gate = Gate()
    agent = slow_payer(ledger, gate, timeout=timeout)
    with Runtime(location, close_timeout=0.05) as rt:
        handle = rt.start(agent, "Go", run_id="run")
        gate.wait()
        if timeout:
            handle.wait()
    with Runtime(location, [agent]) as rt:
        (item,) = rt.get("run").wait().pending
        assert "still running" in first(rt.log, "reconcile_failed").error
        for undone in ({"retry": True}, {"error": "declined"}):
            with pytest.raises(InvalidInput, match="still running"):
                rt.settle(item.id, by="bo", **undone)
        gate.open()
        first(rt.log, "run_finished")
        assert (result_texts(rt.log, "run"), len(ledger["paid"])) == (["found"], 1)


def test_closing_waits_for_the_late_result_of_a_call_that_timed_out(location, ledger):
    gate = Gate()
    agent = slow_payer(ledger, gate, timeout=0.2)
    with Runtime(location) as rt:
        assert rt.run(agent, "Go", run_id="run").status == "waiting"
        gate.open()
    with Runtime(location) as rt:
        assert result_texts(rt.log, "run") == ["paid"]


def test_p2_a_send_that_outlives_its_runtime_is_not_repeated_by_another(location, ledger):
    gate = Gate()
    email = sender("email", timeout=0.2)(lambda row: gate.pass_through() or ledger.add("sent"))
    email.reconciler(lambda row: bool(ledger["sent"]) or NOT_DONE)
    with Runtime(location, senders=[email], close_timeout=0.05) as rt:
        rt.run(NOTIFIER, "Go")
        item = until(rt.log, "outcome_unknown").item
        with pytest.raises(InvalidInput, match="still running"):
            rt.settle(item.id, by="bo", retry=True)
    with Runtime(location, senders=[email]) as rt:
        with pytest.raises(InvalidInput, match="still running"):
            rt.settle(item.id, by="bo", retry=True)
        gate.open()
        assert (until(rt.log, "completed").attempt_count, len(ledger["sent"])) == (1, 1)


def test_a_destination_that_hangs_holds_up_no_other(location):
    gate, other = Gate(), Gate()

    def notify(ctx: ToolContext):
        for destination in (*["slow"] * 40, "quick"):
            ctx.enqueue(destination, None)

    senders = [
        sender("slow")(lambda row: gate.pass_through()),
        sender("quick")(lambda row: other.arrive()),
    ]
    with Runtime(location, senders=senders) as rt:
        rt.run(scripted(calling("notify"), "Done.", tools=[notify]), "Go")
        other.wait()
        gate.open()
