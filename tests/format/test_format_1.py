"""A log that format 1 wrote stays usable: these tests read a kept file, and make none."""

import pytest

from refold import NotFound, Runtime, audit, open_log
from refold.events.codec import EVENT_TYPES
from tests.format.story import ANSWER, Lookups, Order, clerk, mail, unpack


@pytest.fixture
def kept(tmp_path):
    return unpack(tmp_path)


def test_it_holds_every_type_of_event(kept):
    with open_log(kept) as log:
        assert {entry.event.tag for entry in log.follow(timeout=0)} == EVENT_TYPES.keys()


def test_p4_it_reads_as_it_did(kept):
    with open_log(kept) as log:
        acme = log.for_account("acme")
        statuses = [log.run(name).status for name in ("expire", "doubt", "block", "leak", "pause")]
        assert statuses == ["completed", "completed", "aborted", "failed", "running"]
        assert [message.text for message in acme.messages("again")] == ["again", ANSWER]
        assert acme.state("again", Lookups) == 4
        assert acme.case(Order, "A7").value == 50
        assert [(row.status, row.payload) for row in log.outbox()] == [
            ("completed", {"order": "A7"})
        ]
        assert acme.record("refund").status == "completed"
        with pytest.raises(NotFound, match="erased"):
            log.events("gone")


def test_p6_it_verifies_against_the_anchor_and_so_does_the_bundle_made_with_it(kept):
    anchor = (kept.parent / "anchor.json").read_text()
    verdict = audit.verify(kept, anchor=anchor)
    assert verdict.ok
    assert verdict.erased
    bundle = (kept.parent / "bundle.json").read_bytes()
    assert audit.verify_bundle(bundle, anchor=anchor).ok
    assert audit.replay(bundle).status == "same"


def test_p5_it_replays(kept):
    replays = audit.replay_all(kept)
    assert (replays.failures, replays.runs, replays.erased) == ([], 10, 1)


def test_p3_its_unfinished_runs_resume_and_its_thread_goes_on(kept):
    agent = clerk()
    with Runtime(kept, [agent], senders=[mail]) as rt:
        assert rt.get("pause").wait().status == "completed"
        waiting = rt.get("wait", account="acme")
        (item,) = waiting.wait().pending
        assert "restored" in item.reason
        rt.approve(item.id, by="bo")
        assert waiting.wait().status == "completed"
        assert rt.log.for_account("acme").case(Order, "A7").value == 110
        assert rt.run(agent, "once more", thread="t", account="acme").output == 7
    assert audit.verify(kept).ok
    assert audit.replay_all(kept).ok
