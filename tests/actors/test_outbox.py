import json
import threading
from collections import Counter
from functools import partial
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.request import Request, urlopen

import pytest

from refold import (
    NOT_DONE,
    AlreadyDecided,
    NotFound,
    Refused,
    Runtime,
    ToolContext,
    Undelivered,
    open_log,
    sender,
    tool,
)
from refold.events.outbox import SendEnded, SendStarted
from refold.projections.outbox import fold_delivery
from refold.projections.state import micros
from tests.actors.test_cases import Order
from tests.support import Gate, calling, result_texts, scripted

pytestmark = pytest.mark.both_back_ends


def notify(ctx: ToolContext, fail: bool = False):
    ctx.enqueue("email", {"to": "ann"})
    if fail:
        raise ValueError("on second thoughts")


NOTIFIER = scripted(calling("notify", fail=True), calling("notify"), "Done.", tools=[notify])


def until(log, *statuses):
    """The one delivery, as soon as it has one of these statuses."""
    return next(r for _ in log.follow(timeout=30) for r in log.outbox() if r.status in statuses)


def test_p1_a_message_is_sent_once_its_result_and_its_intent_are_on_disk(location):
    seen = []

    @sender("email")
    def email(delivery):
        with open_log(location) as log:
            seen.append((delivery.payload, log.outbox()[0].status, result_texts(log, "run")))

    with Runtime(location, senders=[email]) as rt:
        rt.run(NOTIFIER, "Go", run_id="run")
    assert seen == [({"to": "ann"}, "dispatching", ["on second thoughts", "null"])]
    with open_log(location) as log:
        (row,) = log.outbox(status="completed", destination="email")
        assert (row.attempt_count, log.outbox(status="pending"), log.outbox(after=row)) == (
            1,
            [],
            [],
        )


def test_enqueueing_for_an_unknown_destination_is_an_error_result(rt):
    assert "no sender for 'email'" in result_texts(rt.log, rt.run(NOTIFIER, "Go").run_id)[1]


@pytest.mark.parametrize(
    ("error", "deduplicated", "status", "attempts"),
    [
        (Undelivered("no route"), False, "completed", 2),
        (Refused("no such user"), False, "failed", 1),
        (ConnectionResetError(), False, "outcome_unknown", 1),
        (SystemExit(), True, "completed", 2),
    ],
)
def test_p2_a_message_is_sent_again_only_if_that_is_certain_to_be_safe(
    location, error, deduplicated, status, attempts
):
    keys = []

    @sender("email", deduplicated=deduplicated)
    async def email(delivery):
        keys.append(delivery.idempotency_key)
        if len(keys) == 1:
            raise error

    with Runtime(location, senders=[email]) as rt:
        rt.run(NOTIFIER, "Go")
        row = until(rt.log, "completed", "failed", "outcome_unknown")
    assert (row.status, row.attempt_count, keys) == (
        status,
        attempts,
        [str(row.outbox_id)] * attempts,
    )


def test_attempts_back_off_and_run_out(location):
    with Runtime(location, senders=[sender("email")(lambda delivery: None)]) as rt:
        rt.run(NOTIFIER, "Go")
        row, delays = until(rt.log, "completed"), []
    for attempt in range(1, 6):
        row = fold_delivery(row, SendStarted(attempt), 0)
        row = fold_delivery(row, SendEnded(attempt, "undelivered"), 0)
        delays.append(row.next_attempt_at and micros(row.next_attempt_at) // 10**6)
    assert (delays, row.status) == ([1, 4, 16, 60, None], "failed")


def test_a_person_settles_a_doubtful_delivery(location):
    sent = []
    email = sender("email")(lambda delivery: sent.append(1) or 1 / (len(sent) - 1))
    with Runtime(location, senders=[email]) as rt, Runtime(location) as elsewhere:
        run = rt.run(NOTIFIER, "Go", account="acme").run_id
        until(rt.log, "outcome_unknown")
        (item,) = rt.log.pending()
        assert (item.run_id, item.tool, item.arguments) == (run, "outbox:email", {"to": "ann"})
        assert rt.log.for_account("zenith").outbox() == []
        with pytest.raises(NotFound):
            elsewhere.settle(item.id, by="bo", retry=True, account="zenith")
        for _ in range(2):
            elsewhere.settle(item.id, by="bo", retry=True)
        with pytest.raises(AlreadyDecided):
            elsewhere.settle(item.id, by="cy", error="give up")
        assert (until(rt.log, "completed").attempt_count, rt.log.pending()) == (2, [])


def test_p2_a_slow_send_is_unknown_but_not_reconciled_until_it_is_over(location):
    gate, asked = Gate(), []
    email = sender("email", timeout=0.2)(lambda delivery: gate.pass_through())
    email.reconciler(lambda delivery: asked.append(1) or NOT_DONE)
    with Runtime(location, senders=[email]) as rt:
        rt.run(NOTIFIER, "Go")
        assert until(rt.log, "outcome_unknown").detail == "timed out after 0.2 s"
        gate.open()
        assert (until(rt.log, "completed").attempt_count, asked) == (1, [])


@pytest.fixture
def bank():
    """A server that counts what it receives, and does not deduplicate."""
    received = Counter()

    class Handler(BaseHTTPRequestHandler):
        def do_POST(self):
            received[self.path] += 1
            self.do_GET()

        def do_GET(self):
            self.send_response(200)
            self.end_headers()
            self.wfile.write(b"%d" % received[self.path])

        def log_message(self, *_):
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        yield f"http://127.0.0.1:{server.server_port}", received
        server.shutdown()


def play_refunds(url, location, ledger):
    def ask(method, path):
        with urlopen(Request(f"{url}/{path}", method=method)) as response:
            return json.load(response)

    def settle_up(ctx, cents):
        ctx.case.update(cents)
        ctx.enqueue("receipts", cents)
        return "refunded"

    @tool(approval=True, case=(Order, "order"))
    def refund(ctx: ToolContext, order: str, cents: int):
        ask("POST", f"pay/{ctx.idempotency_key}")
        return settle_up(ctx, cents)

    @refund.reconciler
    def check(ctx, order, cents):
        return settle_up(ctx, cents) if ask("GET", f"pay/{ctx.idempotency_key}") else NOT_DONE

    receipts = sender("receipts")(lambda row: ask("POST", f"receipt/{row.idempotency_key}"))
    receipts.reconciler(lambda row: bool(ask("GET", f"receipt/{row.idempotency_key}")) or NOT_DONE)
    replies = [calling("refund", order="A7", cents=cents) for cents in (30, 40)]
    agent = scripted(*replies, "Done.", tools=[refund])
    with Runtime(location, [agent], senders=[receipts]) as rt:
        while pending := rt.run(agent, "Go", run_id="run").pending:
            assert [item.kind for item in pending] == ["approval"]
            rt.approve(pending[0].id, by="bo")


def test_p2_killed_at_every_commit_nothing_is_paid_or_sent_twice_or_lost(everywhere, bank):
    url, received = bank
    for location, _, _ in everywhere(partial(play_refunds, url)):
        assert sorted((path.split("/")[1], count) for path, count in received.items()) == [
            *[("pay", 1)] * 2,
            *[("receipt", 1)] * 2,
        ]
        received.clear()
        with open_log(location) as log:
            assert (log.case(Order, "A7").value, log.case(Order, "A7").revision) == (70, 2)
            assert [(row.payload, row.status) for row in log.outbox()] == [
                (30, "completed"),
                (40, "completed"),
            ]
            assert (log.run("run").status, log.pending()) == ("completed", [])
