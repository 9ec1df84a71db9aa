import os
import subprocess
import sys
import textwrap
from contextlib import suppress
from pathlib import Path

import pytest

from refold import InvalidInput, NotFound, Runtime, audit, open_log
from refold.views import ProjectionFailed, View, check, drop, rebuild, view_status
from tests.projections.views.support import (
    agent,
    caught_up,
    count_words,
    counting,
    die_after,
    overwrite,
    pids,
    read,
    say,
    states,
    stored,
    view_rows,
    words,
    words_by_thread,
)
from tests.support import Gate, in_child

newer = counting(version=2)


def rebuild_until_killed(location, commits):
    die_after(commits, batch=4)
    rebuild(location, newer)


def test_p4_killed_after_any_commit_a_rebuild_leaves_one_whole_view_and_resumes(new_location):
    resumed_from = set()
    for commits in range(100):
        location = new_location()
        say(location, "a", "a b", "a", projections=[words])
        killed = in_child(rebuild_until_killed, location, commits)
        assert [state for _, _, state in states(location)].count("live") == 1
        assert read(location, words) == read(location, newer) == {"a": 3, "b": 1}
        reports = []
        rebuild(location, newer, progress=lambda done, _, reports=reports: reports.append(done))
        resumed_from.add(reports[0])
        assert states(location) == [("words", 2, "live")]
        assert len(view_rows(location)) == 2
        assert read(location, newer) == {"a": 3, "b": 1}
        if not killed:
            break
    assert {0, 4} <= resumed_from


def test_a_rebuild_that_raises_leaves_the_live_view_in_place(anywhere):
    say(anywhere, "a", projections=[words])
    with pytest.raises(ProjectionFailed, match="ZeroDivisionError"):
        rebuild(anywhere, counting(fold=lambda *_: 1 / 0, version=2))
    assert states(anywhere) == [("words", 1, "live"), ("words", 2, "parked")]
    rebuild(anywhere, newer)
    assert states(anywhere) == [("words", 2, "live")]


def test_a_fold_per_run_is_shared_among_other_processes(anywhere):
    say(anywhere, *["a"] * 24)
    rebuild(anywhere, pids, workers=2)
    with open_log(anywhere) as log:
        found = [row.value for row in View(log, pids).scan()]
    assert len(found) == 24
    assert len(set(found) - {os.getpid()}) == 2


def test_p4_several_processes_build_what_one_does_while_runs_go_on(anywhere):
    with Runtime(anywhere, projections=[words_by_thread]) as rt:
        for number in range(20):
            rt.run(agent, f"a {number}", thread=f"t{number % 7}", account=f"a{number % 2}")
        caught_up(anywhere, ("words", 1, "live"))

        def meanwhile(done, total):
            rt.run(agent, "late", thread="t1", account="a1")

        assert check(anywhere, words_by_thread, workers=3, progress=meanwhile).differences == 0
        rebuild(anywhere, words_by_thread, workers=3, progress=meanwhile)
        caught_up(anywhere, ("words", 1, "live"))
        comparison = check(anywhere, words_by_thread)
    assert (comparison.differences, comparison.rows) == (0, 14 + 20 + 1)
    assert len(view_rows(anywhere)) == comparison.rows


def test_a_shared_rebuild_that_was_cut_off_is_finished_by_a_runtime(location):
    say(location, "a", "a", thread="ann")

    def interrupt(done, total):
        raise KeyboardInterrupt

    with suppress(KeyboardInterrupt):
        rebuild(location, words_by_thread, workers=2, progress=interrupt)
    assert states(location) == [("words", 1, "building")]
    with Runtime(location, projections=[words_by_thread]):
        caught_up(location, ("words", 1, "live"))
    assert read(location, words_by_thread, thread="ann") == {"a": 2}


HOST = """
    from refold import Agent, Runtime, open_log
    from refold.testing import ScriptedModel
    from refold.views import RunStarted, View, projection, rebuild

    @projection("seen", events=[RunStarted], per="run")
    def seen(view, event, at):
        view["seen"] = True

    with Runtime("agent.log") as rt:
        rt.run(Agent("agent", ScriptedModel(["hi"])), "pay")
    open("effects", "a").write("x")
"""
REBUILD = """
    rebuild("agent.log", seen, workers=2)
    rebuild("agent.log", "runs", workers=2)
    print(len(View(open_log("agent.log"), seen).scan()))
"""


@pytest.mark.parametrize(
    ("host", "main"),
    [
        ("", HOST + REBUILD),
        (HOST + REBUILD, "import host"),
        (HOST, "\n    from host import *" + REBUILD),
    ],
    ids=["main", "imported", "imported earlier"],
)
def test_p9_a_host_without_a_main_guard_does_nothing_twice(tmp_path, host, main):
    (tmp_path / "host.py").write_text(textwrap.dedent(host))
    (tmp_path / "main.py").write_text(textwrap.dedent(main))
    done = subprocess.run([sys.executable, "main.py"], cwd=tmp_path, capture_output=True, text=True)
    assert (done.stdout, done.stderr) == ("1\n", "")
    assert (tmp_path / "effects").read_text() == "x"


def test_a_check_finds_changed_missing_and_stray_rows_and_leaves_them(anywhere):
    say(anywhere, "a b c", projections=[words])
    (a, value), (b, _), _ = view_rows(anywhere).items()
    overwrite(anywhere, {a: value[:-1] + b"7", b: None, a + b"x": value})
    before = stored(anywhere)
    comparison = check(anywhere, words)
    assert (comparison.rows, comparison.differences) == (3, 3)
    assert comparison.examples[0] == "'a' of [null,null,null]: the view has 7, a rebuild has 1"
    assert stored(anywhere) == before
    rebuild(anywhere, words)
    assert check(anywhere, words).differences == 0
    with pytest.raises(NotFound, match="version 2"):
        check(anywhere, newer)


def test_p6_a_worker_cannot_write_back_what_an_erasure_removed(anywhere):
    gate = Gate()

    def held(view, event, at):
        count_words(view, event, at)
        if "secret" in view:
            gate.pass_through()

    with Runtime(anywhere, projections=[counting(fold=held)]) as rt:
        rt.run(agent, "kept")
        caught_up(anywhere, ("words", 1, "live"))
        doomed = rt.run(agent, "secret").run_id
        gate.wait()
        audit.erase(anywhere, run_id=doomed)
        assert stored(anywhere) == {}
        gate.open()
        caught_up(anywhere, ("words", 1, "live"))
    assert read(anywhere, words) == {"kept": 1}
    assert not any(b"secret" in key for key in stored(anywhere))


def test_p6_what_a_view_held_of_an_erased_thread_is_in_no_file(location):
    say(location, "confidential", thread="ann", projections=[words])
    say(location, "kept", thread="bo", projections=[words])
    assert any(key.endswith(b"confidential") for key in view_rows(location))
    audit.erase(location, thread="ann")
    files = [path for path in Path(location).rglob("*") if path.is_file()]
    assert not any(b"confidential" in path.read_bytes() for path in files)
    assert states(location) == [("words", None, "unbuilt")]
    assert read(location, words) == {"kept": 1}


def test_a_retired_projection_can_be_dropped(location):
    with Runtime(location, projections=[words]) as rt:
        rt.run(agent, "a")
        caught_up(location, ("words", 1, "live"))
        with pytest.raises(InvalidInput, match="open runtime"):
            drop(location, "words")
    drop(location, "words")
    assert (view_status(location), stored(location)) == ([], {})
