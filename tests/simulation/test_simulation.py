import os
import subprocess
import sys
from collections import Counter
from itertools import chain
from pathlib import Path

from refold.events.codec import EVENT_TYPES
from tests.simulation.setting import RATES
from tests.simulation.world import simulate

RARE = {
    "traits": (True, "summarize", None, False),
    "rates": {"hook error": 0.1, "provider error": 0.3, "crash after a commit": 0.05},
    "menu": ["look"],
}
"""A setting for the events that a few hundred seeds might otherwise miss."""
PRINT_FINGERPRINTS = """
from tests.simulation.world import simulate
print(*(world.fingerprint.hex() for world in simulate(range({}))))
"""


def test_p1_to_p7_hold_and_nothing_is_stuck_whatever_goes_wrong():
    faults, tags = Counter(), Counter()
    for world in chain(simulate(range(400), thoroughly=True), simulate(range(400, 480), **RARE)):
        assert world.failure is None, f"seed {world.seed}, {world.setting}:\n{world.problem()}"
        faults += world.faults
        tags += world.auditor.tags
    assert faults.keys() == {*RATES, "crash", "close", "freeze", "cut off", "full disk"}
    assert EVENT_TYPES.keys() - tags.keys() == {"log_restored"}


def test_a_seed_plays_the_same_in_another_process_and_after_other_seeds():
    here = [world.fingerprint.hex() for world in simulate(range(60))]
    there = subprocess.run(
        [sys.executable, "-c", PRINT_FINGERPRINTS.format("59, -1, -1")],
        cwd=Path(__file__).parents[2],
        env=os.environ | {"PYTHONHASHSEED": "1"},
        capture_output=True,
        text=True,
        check=True,
    )
    assert there.stdout.split() == here[::-1]
    assert len(set(here)) == len(here)
