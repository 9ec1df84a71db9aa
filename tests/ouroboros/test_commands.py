import os
import sys

import pytest

from refold import InvalidInput
from refold.ouroboros import commands
from refold.ouroboros.commands import KEPT_BYTES, run_command
from refold.ouroboros.seed import split_command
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


@pytest.mark.parametrize(
    ("expected", "printed", "found"),
    [
        *(("42", text, True) for text in ("42", "It is 42.", "x-42", "420 42\n", "和是42个")),
        *(("42", text, False) for text in ("142", "420", "-42", "42.5", "0.42", "4 2")),
        ("0 failed", "10 failed", False),
        ("valid", "invalid", False),
        ("(a)", "f(a)b", True),
    ],
)
def test_expected_text_counts_only_whole_however_it_arrives(monkeypatch, expected, printed, found):
    assert run_command(["printf", "%s", printed], ".", 60, expected).printed_expected is found
    padded = f"{' ' * KEPT_BYTES}{printed}{' ' * 2 * KEPT_BYTES}".encode()
    monkeypatch.setattr(commands, "_output", lambda *_: (bytes([byte]) for byte in padded))
    assert run_command(["true"], ".", 60, expected).printed_expected is found


@pytest.mark.parametrize(
    "word", ["*.tmp", "a?", "a[12]", "{a,b}", "~/a", "a # note", '"$(cat a)"', '"$A"', '"`a`"']
)
def test_what_a_shell_would_expand_is_refused_unless_in_single_quotes(word):
    with pytest.raises(InvalidInput, match="needs a shell"):
        split_command(f"test ! -e {word}")
    assert split_command(f"test ! -e '{word}'")[-1] == word


@pytest.mark.parametrize("line", ["[ -f a ]", 'grep "^a.*$" b', "git diff HEAD~1", "a {} b#c"])
def test_what_a_shell_would_leave_alone_is_taken(line):
    assert split_command(line) == tuple(line.replace('"', "").split())
