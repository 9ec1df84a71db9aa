from pathlib import Path

import pytest

from refold import Runtime
from tests.api.cli.driver import refold
from tests.projections.views.support import (
    agent,
    caught_up,
    counting,
    overwrite,
    say,
    stored,
    view_rows,
    words,
)

WORDS = "tests.projections.views.support:words"


@pytest.fixture(autouse=True)
def in_the_repository(monkeypatch):
    root = Path(__file__).parents[3]
    monkeypatch.chdir(root)
    monkeypatch.syspath_prepend(root)


def test_check_exits_with_1_until_the_built_in_views_are_rebuilt(location):
    say(location, "a", thread="ann")
    assert refold("rebuild", "--check", "--log", location).out.count("no difference") == 3
    overwrite(location, dict.fromkeys(stored(location, b"r", b"s")))
    assert "is missing" in refold("rebuild", "--check", "--log", location, status=1).out
    refold("rebuild", "queues", "--check", "--log", location)
    found = refold("rebuild", "--json", "--log", location).objects
    assert [(each["name"], each["differences"]) for each in found] == [
        ("runs", 1), ("queues", 0), ("outbox", 0),
    ]  # fmt: skip
    refold("rebuild", "--check", "--log", location)


def test_a_projection_is_built_and_checked_from_its_code(location):
    say(location, "\x1b[2J")
    assert refold("rebuild", WORDS, "--log", location).out == "words: rebuilt\n"
    refold("rebuild", WORDS, "--check", "--log", location)
    overwrite(location, dict.fromkeys(view_rows(location)))
    differing = refold("rebuild", WORDS, "--check", "--log", location, status=1)
    assert "the view has nothing, a rebuild has 1" in differing.out
    assert "\x1b" not in differing.out
    assert "words: left out" in refold("rebuild", "--check", "--log", location).err


def test_without_a_name_the_projections_of_open_runtimes_are_rebuilt_too(location):
    with Runtime(location, projections=[words]) as rt:
        rt.run(agent, "a")
        caught_up(location, ("words", 1, "live"))
        overwrite(location, dict.fromkeys(view_rows(location)))
        assert refold("rebuild", "--log", location).out.endswith("words: rebuilt\n")
    refold("rebuild", WORDS, "--check", "--log", location)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["nothing"], "it has: words"),
        (["words"], "MODULE:PROJECTION"),
        (["words", "--check"], "MODULE:PROJECTION"),
        ([WORDS + "s"], "has no projection 'wordss'"),
    ],
)
def test_a_view_that_cannot_be_rebuilt_is_refused_with_the_cause(location, arguments, message):
    say(location, "a", projections=[words])
    assert message in refold("rebuild", *arguments, "--log", location, status=2).err


def test_projections_shows_lag_and_exits_with_1_while_one_is_parked(location):
    def fold(view, event, at):
        raise ValueError("\x1b[2J")

    say(location, "a", projections=[words, counting("broken", fold)])
    say(location, "b")
    broken, live = refold("projections", "--json", "--log", location, status=1).objects
    assert (broken["state"], broken["position"]) == ("parked", 1)
    assert (live["state"], live["lag"], live["followed"]) == ("live", 2, False)
    table = refold("projections", "--log", location, status=1).out
    assert "record 2 raised ValueError: \\x1b[2J" in table
    refold("projections", "--drop", "broken", "--log", location)
    assert "broken" not in refold("projections", "--log", location).out
