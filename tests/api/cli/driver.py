"""Runs the `refold` command for tests."""

import json
import os
import subprocess
import sys
from dataclasses import dataclass

from click.testing import CliRunner

from refold.cli import main


@dataclass
class Outcome:
    status: int
    out: str
    err: str

    @property
    def objects(self):
        """The output of `--json`."""
        return [json.loads(line) for line in self.out.split("\n") if line]


def refold(*arguments, status=0, env=None, input=None):
    """Run a command in this process, and check its exit status."""
    env = {"REFOLD_LOG": None, **(env or {})}
    result = CliRunner().invoke(
        main, [*map(str, arguments)], input, env, catch_exceptions=False, prog_name="refold"
    )
    assert result.exit_code == status, result.output
    return Outcome(result.exit_code, result.stdout, result.stderr)


def spawn(*arguments, env=None, **options):
    """Start a command in a process of its own: for signals, pipes and `MODULE:AGENT`."""
    return subprocess.Popen(
        [sys.executable, "-m", "refold", *map(str, arguments)],
        env={**os.environ, "REFOLD_LOG": "", **(env or {})},
        **{"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True, **options},
    )


def refold_process(*arguments, status=0, **options):
    """Run a command in a process of its own, and check its exit status."""
    with spawn(*arguments, **options) as process:
        out, err = process.communicate()
    assert process.returncode == status, out + err
    return Outcome(process.returncode, out, err)
