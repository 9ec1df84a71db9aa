"""`refold spec` and `refold lineage`."""

import itertools
import os
import pty
import subprocess
import sys
from pathlib import Path

from refold.cli.commands.lineage import story
from tests.api.cli.driver import refold
from tests.ouroboros.cast import CHECKED, JUDGED, model, play, verdicts

# The command as it is, but that the model's name stands for the scripted one.
PROGRAM = """
from refold.actors import catalog
from refold.cli import main
from tests.ouroboros import cast
catalog.resolve_model = lambda name: cast.model()
cast.agent = cast.worker(".")
main()
"""


def spec(folder, *more, task="Write it", **streams):
    arguments = ["spec", task, "--model", "a:b", "--agent", "tests.ouroboros.cast:agent"]
    return subprocess.Popen(
        [sys.executable, "-c", PROGRAM, *arguments, "--check", "grep -q right out.txt", *more],
        cwd=folder,
        env={
            **os.environ,
            "PYTHONPATH": str(Path(__file__).parents[2]),
            "REFOLD_LOG": f"{folder}.log",
        },
        stdout=subprocess.PIPE,
        text=True,
        **{"stdin": subprocess.DEVNULL, "stderr": subprocess.PIPE} | streams,
    )


def test_a_loop_that_waits_is_resumed_and_interviewed_at_a_terminal(tmp_path):
    first = spec(tmp_path)
    assert ("the loop waits" in first.communicate()[1], first.returncode) == (True, 1)
    ours, theirs = pty.openpty()
    with spec(tmp_path, stdin=theirs, stderr=theirs) as process:
        os.close(theirs)
        screen = b""
        while b"\n> " not in screen:
            screen += os.read(ours, 4096)
        os.write(ours, b"2\n")
        while b"verified" not in screen:
            screen += os.read(ours, 4096)
        assert (process.stdout.read(), process.wait()) == ("Done.\n", 0)
    os.close(ours)
    assert b"resuming run" in screen and b"2. Blue" in screen and b"FAIL" in screen
    run = screen.split()[2].decode()
    shown = refold("lineage", run, "--log", f"{tmp_path}.log").out
    assert "Which colour? → Blue" in shown and shown.endswith("verified in generation 1\n")
    (lineage,) = refold("lineage", run, "--log", f"{tmp_path}.log", "--json").objects
    assert (lineage["passed"], lineage["best"]) == (True, 1)


def test_anything_but_a_pass_exits_with_1(tmp_path):
    process = spec(tmp_path, "--max-rounds", "0", "--force", "--max-evolutions", "0")
    assert ("not verified (max evol" in process.communicate()[1], process.returncode) == (True, 1)


def test_a_seed_or_a_log_with_checks_is_taken_only_from_outside_the_workers_folder(tmp_path):
    (folder := tmp_path / "work").mkdir()
    text = 'goal = "G"\n[[acceptance_criteria]]\ndescription = "A"\nverify_command = "true"'
    (folder / "seed.toml").write_text(text)
    inside = spec(folder, task="--seed=seed.toml")
    assert ("could read the checks" in inside.communicate()[1], inside.returncode) == (True, 2)
    (folder / "seed.toml").rename(tmp_path / "seed.toml")
    logged = spec(folder, "--log", "a.log", task="--seed=../seed.toml")
    assert ("give a --log outside" in logged.communicate()[1], logged.returncode) == (True, 2)
    outside = spec(folder, task="--seed=../seed.toml")
    assert (outside.communicate()[0], outside.returncode) == ("Done.\n", 0)


def test_a_lineage_tells_a_check_from_an_opinion_and_gives_a_voters_objection(rt, tmp_path):
    votes = itertools.count()
    voter = lambda brief: verdicts(brief) if next(votes) else verdicts(brief, lambda _: False)  # noqa: E731
    told = "\n".join(story(play(rt, tmp_path, JUDGED, model(voter=voter), criteria=[CHECKED])))
    for part in ("AC1 (undecided)", "AC1 (semantic)", "AC3 (by its check)", "objects\n      AC1: "):
        assert part in told
