import asyncio
from datetime import UTC, datetime
from pathlib import Path

import pytest

from refold import (
    Case,
    InvalidInput,
    NotFound,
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
from refold.actors.audit import erasing
from refold.actors.audit.erasing import Eraser, OfThread
from refold.projections.log import reader_of
from tests.actors.audit.forging import records_of
from tests.actors.audit.shop import Shop, boss_of, parrot
from tests.support import Gate, calling, result_texts, scripted

pytestmark = pytest.mark.both_back_ends


def in_files(location, text):
    """A database's files are its server's, so there this looks at all that it will hand out."""
    if "://" in location:
        with open_log(location) as log:
            return text in repr((records_of(location), rows(log)))
    # Opening a file that this process has locked would drop the lock; those hold no data.
    files = (p for p in Path(location).rglob("*") if p.is_file() and p.stat().st_size)
    return any(text.encode() in path.read_bytes() for path in files if path.name != "lock.mdb")


def rows(log):
    return dict(reader_of(log).store.rows(b"", b"\xff", 100_000))


class Notes(Case[list[str], str]):
    KEY = "notes"

    @classmethod
    def apply(cls, value, update):
        return [*value, update]


def clerk(text, error=None):
    @tool(case=(Notes, "file"))
    def note(ctx: ToolContext, file: str) -> list[str]:
        if error:
            raise error
        ctx.case.update(text)
        return ctx.case.value

    return scripted(calling("note", file="f"), "Noted.", name="clerk", tools=[note])


def test_p6_an_erased_thread_is_in_no_file_and_the_log_still_verifies(location):
    @tool
    def mail(ctx: ToolContext) -> str:
        ctx.enqueue("mail", "needle-in-mail")
        return "queued"

    @sender("mail")
    def send(delivery):
        raise OSError("needle-in-error")

    mailer = scripted(calling("mail"), "Sent.", name="mailer", tools=[mail])
    with Runtime(location, senders=[send]) as rt:
        kept = rt.run(parrot(), "straw", thread="bo").run_id
        first = rt.run(
            boss_of(parrot(name="worker")), "needle-in-input", thread="needle-ann"
        ).run_id
        rt.run(mailer, "go", thread="needle-ann")
        fork = rt.get(first).fork(1, prompt="needle-in-prompt", thread="side").wait().run_id
        rt.run(parrot(), "needle-in-later-turn", thread="side")
        rt.run(Shop(approval=True).agent, "needle-waits", thread="needle-ann")
        rt.run(parrot(), "needle-queues", thread="needle-ann")
    anchor = audit.anchor(location)
    assert in_files(location, "needle")
    preview = audit.erase(location, thread="needle-ann", dry_run=True)
    assert audit.anchor(location) == anchor

    with pytest.raises(InvalidInput, match="may have happened"):
        audit.erase(location, thread="needle-ann")
    erasure = audit.erase(location, thread="needle-ann", force=True)
    assert erasure == preview == audit.Erasure(2, 7, 1, unfinished=2, deliveries=1, unknown=1)
    assert not in_files(location, "needle")
    assert audit.verify(location, anchor=anchor).ok
    assert {audit.replay(location, run).status for run in (first, fork)} == {"erased"}
    with open_log(location) as log:
        assert [run.run_id for run in log.runs()] == [kept]
        assert log.pending() == log.outbox() == []
        assert all(kept.bytes in key + value for key, value in rows(log).items())
        assert b"streams_erased" in reader_of(log).store.scan(log.size() - 1, 1)[0].body
        with pytest.raises(NotFound, match="erased"):
            log.messages(first)
        assert audit.replay_all(log) == audit.Replays(runs=1, steps=1, erased=8)


def test_a_live_runtime_does_not_bring_the_content_back_and_the_name_starts_afresh(rt, location):
    shop = Shop(approval=True)
    rt.run(parrot(), "needle", thread="t")
    waiting = rt.run(shop.agent, "needle", thread="t", run_id="r")
    audit.erase(location, thread="t")
    with pytest.raises(NotFound, match="erased"):
        rt.approve(waiting.pending[0].id, by="bo")
    with pytest.raises(RefoldError, match="erased"):
        rt.run(shop.agent, "needle", thread="t", run_id="r")
    assert rt.run(parrot(), "hello", thread="t").output == "hello"
    assert rt.run(parrot(), "again", thread="t").output == "hello again"
    assert not shop.paid and not in_files(location, "needle")
    assert audit.erase(location, thread="t").runs == 2


@pytest.mark.parametrize("own_handle", [False, True])
def test_a_run_that_is_being_driven_is_cancelled_and_erased(rt, location, own_handle):
    gate = Gate()

    @tool(effect="read")
    async def slow() -> str:
        gate.arrive()
        await asyncio.Event().wait()

    rt.start(scripted(calling("slow"), tools=[slow]), "needle", thread="t")
    rt.start(parrot(), "needle", thread="t")
    gate.wait()
    erasure = asyncio.run(audit.aerase(rt.log if own_handle else location, thread="t"))
    assert (erasure.runs, erasure.unfinished) == (2, 2)
    assert not in_files(location, "needle")
    assert rt.run(parrot(), "hello", thread="t").output == "hello"


def test_what_slips_in_while_an_erasure_is_prepared_goes_too(rt):
    source = rt.run(parrot(), "needle", thread="t").run_id
    for meanwhile in ("fork", "turn"):
        eraser = Eraser(reader_of(rt.log).store, OfThread("t", None), None)
        if meanwhile == "fork":
            rt.get(source).fork(0).wait()
        else:
            rt.run(parrot(), "needle", thread="t")
        assert eraser.erase().runs == 2
        assert rt.log.runs() == []
        source = rt.run(parrot(), "needle", thread="t").run_id


def test_a_case_outlives_a_thread_and_goes_with_its_account(rt, location):
    for account in ("acme", "other"):
        rt.run(clerk(f"note of {account}"), "go", thread="t", account=account)
    rt.run(parrot(), "needle", account="acme")
    with pytest.raises(InvalidInput, match="several accounts"):
        audit.erase(location, thread="t")
    assert audit.erase(location, thread="t", account="acme").cases == 0
    again = rt.run(clerk("more"), "go", account="acme").run_id
    assert result_texts(rt.log, again) == ['["note of acme"]']

    assert audit.erase(location, account="acme") == audit.Erasure(runs=2, cases=1)
    assert not in_files(location, "acme") and not in_files(location, "needle")
    assert rt.log.for_account("other").case(Notes, "f").value == ["note of other"]
    later = rt.run(clerk("later"), "go", account="acme").run_id
    assert "was erased" in result_texts(rt.log, later)[0]


def test_p2_a_run_in_doubt_gives_up_its_case_only_if_the_erasure_is_forced(rt, location):
    holder = rt.run(clerk("first", UnknownOutcome("no answer")), "go")
    behind = rt.start(clerk("second"), "go")
    assert behind.wait().pending == holder.pending
    assert audit.erase(location, run_id=holder.run_id, dry_run=True).unknown == 1
    with pytest.raises(InvalidInput, match="1 with an unknown outcome"):
        audit.erase(location, run_id=holder.run_id)
    assert behind.wait().pending == holder.pending
    assert audit.erase(location, run_id=holder.run_id, force=True).unknown == 1
    assert behind.wait().status == "completed"
    assert audit.replay_all(location).ok
    assert not any(views.check(location, name).differences for name in ("runs", "queues", "outbox"))


def test_retention_keeps_a_live_forks_source_and_a_waiting_approval(location):
    shop = Shop(approval=True)
    with Runtime(location) as rt:
        rt.run(parrot(), "needle", thread="old")
        rt.run(boss_of(parrot(name="worker")), "needle")
        source = rt.run(parrot(), "source", thread="forked").run_id
        rt.run(parrot(), "old turn", thread="active")
        waiting = rt.run(shop.agent, "Refund A7")
        cutoff = datetime.now(UTC)
        rt.get(source).fork(0, thread="fork").wait()
        rt.run(parrot(), "new turn", thread="active")
    assert audit.erase(location, before=cutoff) == audit.Erasure(threads=1, runs=3, kept=2)
    assert not in_files(location, "needle")
    with Runtime(location, [shop.agent]) as rt:
        rt.approve(waiting.pending[0].id, by="bo")
        assert rt.get(waiting.run_id).wait().status == "completed"
        assert rt.run(parrot(), "more", thread="fork").output == "source more"
    assert audit.verify(location).erased and audit.replay_all(location).ok
    assert audit.erase(location, before=datetime.now(UTC)).runs == 6


def test_an_erasure_that_names_nothing_or_a_part_is_refused(rt):
    on_thread = rt.run(parrot(), "hi", thread="t", account="acme").run_id
    rt.run(boss_of(parrot(name="worker")), "go")
    child, size = rt.log.runs(agent="worker")[0].run_id, rt.log.size()
    for log, options, error, message in (
        (rt.log, {}, InvalidInput, "one of"),
        (rt.log, {"thread": None, "account": "acme"}, InvalidInput, "no None"),
        (rt.log, {"run_id": None, "account": "acme"}, InvalidInput, "no None"),
        (rt.log, {"before": datetime.now(UTC).date()}, InvalidInput, "takes a datetime"),
        (rt.log.for_account("acme"), {}, InvalidInput, "one of"),
        (rt.log, {"account": ""}, InvalidInput, "one of"),
        (rt.log, {"thread": "", "account": "acme"}, InvalidInput, "a thread must be"),
        (rt.log, {"thread": "t", "run_id": on_thread}, InvalidInput, "one of"),
        (rt.log, {"thread": "typo"}, NotFound, "nothing of the thread"),
        (rt.log, {"thread": "t", "account": ""}, NotFound, "nothing of the thread"),
        (rt.log, {"run_id": on_thread}, InvalidInput, "part of the thread 't'"),
        (rt.log, {"run_id": child}, InvalidInput, "sub-agent"),
        (rt.log.for_account("other"), {"thread": "t"}, NotFound, "nothing of the thread"),
        (rt.log.for_account("other"), {"account": "acme"}, InvalidInput, "cannot be read as"),
    ):
        with pytest.raises(error, match=message):
            audit.erase(log, **options)
    assert rt.log.size() == size


@pytest.mark.parametrize("by_sender", [False, True])
def test_p2_an_effect_in_flight_is_neither_erased_nor_cancelled(location, by_sender):
    gate = Gate()

    @tool
    def pay(ctx: ToolContext) -> None:
        ctx.enqueue("bank", 1) if by_sender else gate.pass_through()

    with Runtime(location, senders=[sender("bank")(lambda row: gate.pass_through())]) as rt:
        handle = rt.start(scripted(calling("pay"), "Paid.", tools=[pay]), "go", thread="t")
        gate.wait()
        assert audit.erase(location, thread="t", dry_run=True).in_flight == 1
        with pytest.raises(InvalidInput, match="1 in flight"):
            audit.erase(location, thread="t")
        gate.open()
        assert handle.wait().status == "completed"
    assert audit.erase(location, thread="t").runs == 1


def test_p6_a_repeated_erasure_takes_the_fork_that_a_cut_off_one_left(rt, location, monkeypatch):
    source = rt.run(Shop().agent, "needle", thread="t").run_id
    rt.get(source).fork(1).wait()
    with monkeypatch.context() as patch:  # as if the fork had come just before the first commit
        patch.setattr(erasing, "with_forks", lambda groups: [g for g in groups if g.runs])
        audit.erase(location, thread="t")
    assert len(rt.log.runs()) == 1
    assert audit.erase(location, thread="t") == audit.Erasure(1, 1, forks=1, unfinished=1)
    assert rt.log.runs() == []


def test_p9_an_account_does_not_learn_that_anothers_run_was_erased(rt):
    run_id = rt.run(parrot(), "hello", account="acme").run_id
    audit.erase(rt.log, account="acme")
    with pytest.raises(NotFound, match="there is no run"):
        audit.replay(rt.log.for_account("other"), run_id)
