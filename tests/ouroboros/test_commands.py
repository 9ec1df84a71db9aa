import os
import sys

import pytest

from refold.ouroboros.commands import KEPT_BYTES, run_command
from tests.support import in_child

# A child of the command holds a pipe open, so the pipe ends only when that child has.
HOLDER = "exec 3>pipe; sleep 600 & "


@pytest.mark.parametrize(
    ("then", "status"), [("wait", None), ("exit 3", 3), ("kill -9 $PPID; wait", "killed")]
)
def test_nothing_outlives_a_command_its_time_limit_or_its_host(tmp_path, then, status):
    os.mkfifo(tmp_path / "pipe")
    pipe = os.open(tmp_path / "pipe", os.O_RDONLY | os.O_NONBLOCK)
    command = ["sh", "-c", HOLDER + then]
    if status == "killed":
        assert in_child(run_command, command, str(tmp_path), 60)
    else:
        assert run_command(command, str(tmp_path), 60 if status else 0.3).status == status
    os.set_blocking(pipe, True)
    assert os.read(pipe, 1) == b""
    os.close(pipe)


def test_output_is_searched_whole_but_kept_short_and_without_credentials(monkeypatch):
    monkeypatch.setenv("SOME_API_KEY", "hunter2-hunter2")
    script = "import os; print('needle', 'x' * 5_000_000, os.environ['SOME_API_KEY'])"
    outcome = run_command([sys.executable, "-c", script], ".", 60, "needle")
    assert (outcome.status, outcome.printed_expected, len(outcome.tail)) == (0, True, KEPT_BYTES)
    assert "hunter2" not in outcome.tail
