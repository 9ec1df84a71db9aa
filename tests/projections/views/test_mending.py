from contextlib import closing
from pathlib import Path

import pytest

from refold import Runtime, ToolContext, UnknownOutcome, audit, open_log, sender, tool
from refold.projections.views import mending
from refold.projections.views.definition import BUILT_IN
from refold.store.interface import ANY, Append, Claim
from refold.store.opening import open_store
from refold.views import check, rebuild
from tests.api.cli.driver import refold
from tests.projections.views.support import agent, overwrite, say, stored, until, words
from tests.support import calling, scripted

AIRLINE = Path(__file__).parents[4] / "shared/data/transcripts/airline.jsonl"


@tool(approval=True)
def refund() -> str:
    """Refund."""
    return "done"


@tool
def notify(ctx: ToolContext) -> None:
    """Notify."""
    ctx.enqueue("mail", "hi")


@sender("mail")
def lossy(message):
    raise UnknownOutcome("no answer")


asking = scripted(calling("refund"), "done", tools=[refund], name="asking")
notifying = scripted(calling("notify"), "done", tools=[notify], name="notifying")


def fill(location):
    with Runtime(location, senders=[lossy]) as rt:
        rt.run(agent, "done", thread="ann", account="acme")
        waiting = rt.run(asking, "waits", thread="ann", account="acme")
        rt.run(agent, "queues", thread="ann", account="acme")
        rt.run(notifying, "sends", account="globex")
        until(lambda: rt.log.outbox(status="outcome_unknown"))
    return waiting


def index(location):
    return stored(location, b"a", b"z")


def differences(location, **options):
    return {view: check(location, view, **options).differences for view in BUILT_IN}


def test_p4_the_built_in_views_can_be_thrown_away(anywhere):
    fill(anywhere)
    whole = index(anywhere)
    assert {key[:1] for key in whole} == set(mending.TABLES)
    assert not any(differences(anywhere).values())
    overwrite(anywhere, dict.fromkeys(whole))
    found = differences(anywhere)
    assert all(found.values())
    assert sum(found.values()) == len(whole)
    assert index(anywhere) == {}
    for view in BUILT_IN:
        rebuild(anywhere, view, workers=2 if view == "runs" else None)
    assert index(anywhere) == whole


def test_changed_and_stray_rows_are_found_and_put_right(anywhere):
    run_id = fill(anywhere).run_id.bytes
    whole = index(anywhere)
    item, queued = (next(key for key in whole if key[:1] == table) for table in (b"p", b"q"))
    wrong = {
        b"r" + run_id: b"{}",
        b"r" + b"\x01" * 16: b"{}",
        b"l" + bytes(16) + run_id: b"",
        item[:9] + bytes(8) + item[17:]: b"{}",
        queued[:-1] + b"\x09": b"{}",
        b"p\xffjunk": b"",
        b"t": b"",
    }
    overwrite(anywhere, wrong)
    assert sum(differences(anywhere).values()) == len(wrong)
    for view in BUILT_IN:
        rebuild(anywhere, view)
    assert index(anywhere) == whole


def test_a_lost_wake_is_restored_and_a_stray_one_removed(anywhere):
    waiting = fill(anywhere)
    (finished,) = say(anywhere, "done")
    with Runtime(anywhere) as rt:
        rt.approve(waiting.pending[0].id, by="bo")
    with closing(open_store(anywhere, create=False)) as store:
        assert store.queues() == ["asking"]
        for run_id, wake in ((waiting.run_id, None), (finished, ("other", 0))):
            store.commit([[Append(run_id.bytes, ANY, 0, b"", None, Claim.RELEASE, wake)]])
        assert check(anywhere, "runs").differences == 2
        rebuild(anywhere, "runs")
        assert store.queues() == ["asking"]
    with Runtime(anywhere, [asking]) as rt:
        assert rt.get(waiting.run_id).wait().status == "completed"


@pytest.mark.parametrize("act", [check, rebuild])
def test_a_run_that_moves_while_it_is_compared_keeps_its_newer_rows(anywhere, monkeypatch, act):
    waiting = fill(anywhere)
    real = mending._Mender._settle

    def overtaken(mender, cases):
        monkeypatch.setattr(mending._Mender, "_settle", real)
        with Runtime(anywhere, [asking, agent]) as rt:
            rt.approve(waiting.pending[0].id, by="bo")
            rt.run(agent, "new", thread="ann", account="acme")
        real(mender, cases)

    monkeypatch.setattr(mending._Mender, "_settle", overtaken)
    comparison = act(anywhere, "runs")
    assert comparison is None or comparison.differences == 0
    assert not any(differences(anywhere).values())
    with open_log(anywhere) as log:
        assert {run.status for run in log.runs()} == {"completed"}


def test_rows_left_behind_for_an_erased_run_are_strays(anywhere):
    (run_id,) = say(anywhere, "secret")
    count = len(index(anywhere))
    with closing(open_store(anywhere, create=False)) as store:
        store.erase({run_id.bytes: ANY}, 0)
    assert check(anywhere, "runs").differences == count
    rebuild(anywhere, "runs")
    assert index(anywhere) == {}


def test_p4_forks_and_erasures_leave_the_built_in_views_as_a_rebuild_would(anywhere):
    waiting = fill(anywhere)
    with Runtime(anywhere, [asking]) as rt:
        rt.get(waiting.run_id).fork(0).wait()
    assert not any(differences(anywhere).values())
    for account in ("acme", "globex"):
        audit.erase(anywhere, account=account, force=True)
        assert not any(differences(anywhere).values())


@pytest.mark.skipif(not AIRLINE.exists(), reason=f"needs the transcripts at {AIRLINE}")
def test_p4_on_real_conversations_live_views_equal_their_rebuilds(location):
    with Runtime(location, projections=[words]):
        refold("import", AIRLINE, "--log", location)
    assert not any(differences(location).values())
    comparison = check(location, words)
    assert comparison.rows > 1000
    assert comparison.differences == 0


def test_a_stream_that_cannot_be_folded_is_reported_and_keeps_its_rows(location):
    (run_id,) = say(location, "a")
    whole = index(location)
    with closing(open_store(location, create=False)) as store:
        store.commit([[Append(run_id.bytes, ANY, 0, b'[{"type":"from_the_future"}]')]])
    comparison = check(location, "runs")
    assert comparison.unreadable == comparison.differences == 1
    assert str(run_id) in comparison.examples[0]
    with pytest.raises(mending.DamagedLog, match=str(run_id)):
        rebuild(location, "runs")
    assert index(location) == whole
