from uuid import uuid4

import pytest
from hypothesis import example, given, settings

from refold import Runtime
from refold.projections import transcript
from refold.projections.loading import Given, fold_run
from refold.projections.log import reader_of
from refold.testing import Reply
from tests.projections.stories import CALLS, Story, stories


@pytest.fixture(scope="module")
def rt(tmp_path_factory):
    with Runtime(tmp_path_factory.mktemp("transcripts") / "log") as runtime:
        yield runtime


def assert_as_the_fold_has_it(log, run_id):
    known, timeline = reader_of(log).timeline(run_id)
    sources = Given(reader_of(log).loader)
    for end in range(1, len(timeline) + 1):
        expected = fold_run(known, timeline[:end], sources).messages
        assert transcript.transcript_of(known, timeline[:end], sources) == expected
    assert log.messages(run_id) == expected


@settings(max_examples=40)
@given(stories, stories)
@example(  # a message sent while the run waits, and then every kind of call
    Story([Reply(calls=CALLS[4:5])], [6], False, False), Story([Reply(calls=CALLS)], [], True, True)
)
def test_p4_the_transcript_is_the_folds_at_every_position(rt, first, second):
    thread = str(uuid4())
    for story in (first, second):
        assert_as_the_fold_has_it(rt.log, story.play(rt, thread=thread).run_id)


def test_a_forks_transcript_starts_with_what_it_shares(rt):
    source = Story([Reply(calls=CALLS[:1])] * 2, [], False, False).play(rt)
    fork = source.fork(1, results={"look": "something else"})
    fork.wait()
    assert rt.log.messages(fork.run_id)[2].text == "something else"
    assert_as_the_fold_has_it(rt.log, fork.run_id)


def test_replies_results_approvals_retries_and_handoffs_need_no_fold(rt, monkeypatch):
    replies = [Reply(calls=CALLS[:5]), Reply(calls=CALLS[-1:]), Reply(calls=CALLS[:1])]
    run_id = Story(replies, [], True, True).play(rt).run_id
    monkeypatch.delattr(transcript, "fold_run")
    results = [message for message in rt.log.messages(run_id) if message.role == "tool"]
    assert [message.pinned for message in results] == [True] + [False] * 6
