import logging
import threading

import pytest

from refold import InvalidInput, Runtime, open_log
from refold.actors import projecting
from refold.views import ProjectionFailed, View, check, rebuild, view_status
from tests.projections.views.conftest import anywhere, postgres_server, postgres_url  # noqa: F401
from tests.projections.views.support import (
    agent,
    caught_up,
    contents,
    count_words,
    counting,
    die_after,
    read,
    say,
    states,
    until,
    view_rows,
    words,
)
from tests.support import Gate, in_child

LIVE = ("words", 1, "live")


@pytest.fixture
def location(anywhere):  # noqa: F811
    return anywhere


@pytest.fixture(autouse=True)
def quick_ticks(monkeypatch):
    monkeypatch.setattr(projecting, "TICK_SECONDS", 0.005)


def test_a_projection_follows_the_runs_of_any_process(location):
    with Runtime(location, projections=[words]) as rt:
        rt.run(agent, "a")
        say(location, "a b")
        caught_up(location, LIVE)
        assert rt.stats().projection_lag == {"words": 0}
    assert sorted(value[-1:] for value in view_rows(location).values()) == [b"1", b"2"]


def follow_until_killed(location, commits):
    die_after(commits, batch=2)
    with Runtime(location, projections=[words]):
        threading.Event().wait()


def test_p4_killed_during_a_projection_it_catches_up_unprompted_and_equals_a_rebuild(location):
    say(location, "a", projections=[words])
    say(location, *["a b"] * 6)
    for commits in (0, 1, 2):
        assert in_child(follow_until_killed, location, commits)
    assert view_status(location)[0].lag
    with Runtime(location, projections=[words]):
        caught_up(location, LIVE)
    assert read(location, words) == {"a": 7, "b": 6}
    assert check(location, words).differences == 0


def test_a_second_worker_folds_nothing_while_the_first_has_the_view(location):
    gate, folded = Gate(), []

    def held(view, event, at):
        gate.pass_through()
        count_words(view, event, at)

    def noted(view, event, at):
        folded.append(event.input[0].text)
        count_words(view, event, at)

    with Runtime(location, projections=[counting(fold=held)]) as first:
        caught_up(location, LIVE)
        first.run(agent, "a")
        gate.wait()
        say(location, "b", projections=[counting(fold=noted)])
        assert folded == []
        gate.open()
        with Runtime(location, projections=[words]) as second:
            for rt in (first, second) * 10:
                rt.run(agent, "c")
            caught_up(location, LIVE)
    assert read(location, words) == {"a": 1, "b": 1, "c": 20}


@pytest.mark.parametrize("error", [ValueError("secret"), SystemExit("secret"), KeyboardInterrupt()])
def test_one_that_raises_is_parked_at_its_record_and_holds_up_nothing(location, error, caplog):
    def picky(view, event, at):
        count_words(view, event, at)
        if "bad" in view and threading.current_thread() is not threading.main_thread():
            raise error

    fragile = counting("fragile", picky)
    with Runtime(location, projections=[fragile, words]) as rt:
        runs = [rt.run(agent, text).run_id for text in ("a", "a bad", "a")]
        position = rt.log.events(runs[1])[0].position
        caught_up(location, ("fragile", 1, "parked"), LIVE)
        assert rt.stats().parked == {"fragile": position}
    parked = view_status(location)[0]
    assert (parked.position, parked.error.split(":")[0]) == (position - 1, type(error).__name__)
    assert [r.exc_info[1].position for r in caplog.records if r.levelno == logging.ERROR] == [
        position
    ]
    mended = counting("fragile")
    with Runtime(location, projections=[mended]):
        caught_up(location, ("fragile", 1, "live"), LIVE)
    assert read(location, mended) == {"a": 3, "bad": 1}


def test_p9_a_parked_view_refuses_reads_and_tells_an_account_nothing_of_another(location):
    fragile = counting(fold=lambda view, event, at: int(event.input[0].text))
    say(location, "secret", account="acme", projections=[fragile])
    with pytest.raises(ProjectionFailed, match="secret"):
        read(location, fragile)
    with pytest.raises(ProjectionFailed, match="record 2") as caught:
        read(location, fragile, "globex")
    assert "secret" not in str(caught.value)
    assert caught.value.__context__ is None


def test_a_value_that_cannot_be_stored_parks_at_the_record_that_made_it(location):
    def careless(view, event, at):
        view["last"] = "text" if event.input[0].text == "bad" else 1

    _, bad, _ = say(location, "a", "bad", "a")
    with pytest.raises(ProjectionFailed, match="Expected `int`") as caught:
        rebuild(location, counting(fold=careless))
    with open_log(location) as log:
        assert caught.value.position == log.events(bad)[0].position


def test_a_fold_that_hangs_holds_up_neither_runs_nor_the_close(location, monkeypatch):
    monkeypatch.setattr(projecting, "CLOSE_SECONDS", 0.05)
    gate = Gate()
    stuck = counting("stuck", lambda view, event, at: gate.pass_through())
    with Runtime(location, projections=[stuck, words]) as rt:
        rt.run(agent, "a")
        gate.wait()
        assert rt.run(agent, "a").status == "completed"
        until(lambda: rt.stats().projection_lag["words"] == 0)
    gate.open()


def shout(view, event, at):
    for word in event.input[0].text.upper().split():
        view[word] = view.get(word, 0) + 1


def test_a_new_version_builds_beside_the_old_and_then_replaces_it(location):
    gate = Gate()

    def held(view, event, at):
        gate.pass_through()
        shout(view, event, at)

    with Runtime(location, projections=[words]) as old:
        old.run(agent, "a")
        caught_up(location, LIVE)
        with Runtime(location, projections=[counting(fold=held, version=2)]) as new:
            gate.wait()
            new.run(agent, "b")
            until(lambda: view_status(location)[0].lag == 0)
            assert states(location) == [LIVE, ("words", 2, "building")]
            gate.open()
            caught_up(location, ("words", 2, "live"))
            until(lambda: len(view_rows(location)) == 2)
            assert contents(old.log, words) == {"a": 1, "b": 1}
            say(location, projections=[words])
            assert states(location) == [("words", 2, "live")]
    assert read(location, counting(fold=shout, version=2)) == {"A": 1, "B": 1}


def test_a_rollback_builds_the_older_version_again(location):
    say(location, "a", projections=[counting(fold=shout, version=2)])
    say(location, projections=[words])
    assert states(location) == [LIVE]
    assert read(location, words) == {"a": 1}


def test_another_scope_is_a_new_version_even_if_its_number_was_forgotten(location):
    first, _ = say(location, "a", "a", projections=[words])
    say(location, projections=[by_run := counting(per="run")])
    assert read(location, by_run, run_id=first) == {"a": 1}
    assert len(view_rows(location)) == 2


def test_an_open_runtime_rebuilds_a_projection_that_is_asked_for_by_name(location):
    with Runtime(location, projections=[words]) as rt:
        rt.run(agent, "a")
        caught_up(location, LIVE)
        before = view_rows(location)
        rebuild(location, "words")
        after = view_rows(location)
        assert list(after.values()) == list(before.values())
        assert after.keys().isdisjoint(before)
        assert View(rt.log, words).get("a") == 1
    with pytest.raises(InvalidInput, match="MODULE:PROJECTION"):
        rebuild(location, "words")


def test_two_projections_of_one_name_are_refused(tmp_path):
    with pytest.raises(InvalidInput, match="two projections"):
        Runtime(tmp_path, projections=[words, counting(version=2)])
