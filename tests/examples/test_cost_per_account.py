import subprocess
import sys
from pathlib import Path

from tests.api.cli.driver import refold_process

EXAMPLE = Path(__file__).parents[2] / "examples" / "cost_per_account.py"


def test_each_account_is_billed_for_its_own_replies_and_a_rebuild_agrees(tmp_path):
    log = tmp_path / "agent.log"
    done = subprocess.run([sys.executable, EXAMPLE, log], capture_output=True, text=True)
    assert (done.returncode, done.stderr) == (0, "")
    *rows, total = done.stdout.splitlines()
    tokens = {"acme": 0, "globex": 0}
    for account, _, count, _ in map(str.split, rows):
        tokens[account] += int(count)
    assert tokens == {"acme": 6000, "globex": 3000}
    assert total == "acme owes $0.026"
    checked = refold_process("rebuild", f"{EXAMPLE}:cost", "--check", "--log", log)
    assert "no difference" in checked.out
