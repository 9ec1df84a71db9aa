import subprocess
import sys
from pathlib import Path

EXAMPLE = Path(__file__).parents[2] / "examples" / "mcp_agent.py"


def test_the_agent_looks_up_freely_and_refunds_once_approved(tmp_path):
    done = subprocess.run([sys.executable, EXAMPLE], cwd=tmp_path, capture_output=True, text=True)
    assert (done.returncode, done.stderr) == (0, "")
    assert done.stdout.splitlines()[0] == "Approving mcp__shop__refund {'order': 'A7'}"
    assert '"cents":1200' in done.stdout
    assert done.stdout.endswith("tool: Refunded 1200 cents.\nassistant: Order A7 is refunded.\n")
