"""`refold spec` and `refold lineage`."""

import os
import pty
import subprocess
import sys
from pathlib import Path

from tests.api.cli.driver import refold

# The command as it is, but that the model's name stands for the scripted one.
PROGRAM = """
from refold.actors import catalog
from refold.cli import main
from tests.ouroboros import cast
catalog.resolve_model = lambda name: cast.model()
cast.agent = cast.worker(".")
main()
"""


def spec(folder, *more, **streams):
    arguments = ["spec", "Write it", "--model", "a:b", "--agent", "tests.ouroboros.cast:agent"]
    return subprocess.Popen(
        [sys.executable, "-c", PROGRAM, *arguments, "--check", "grep -q right out.txt", *more],
        cwd=folder,
        env={**os.environ, "PYTHONPATH": str(Path(__file__).parents[2]), "REFOLD_LOG": "a.log"},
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
    shown = refold("lineage", run, "--log", tmp_path / "a.log").out
    assert "Which colour? → Blue" in shown and shown.endswith("verified in generation 1\n")
    (lineage,) = refold("lineage", run, "--log", tmp_path / "a.log", "--json").objects
    assert (lineage["passed"], lineage["best"]) == (True, 1)


def test_anything_but_a_pass_exits_with_1(tmp_path):
    process = spec(tmp_path, "--max-rounds", "0", "--force", "--max-evolutions", "0")
    assert ("not verified (max evol" in process.communicate()[1], process.returncode) == (True, 1)
