import os
import subprocess
import sys
from collections import Counter
from pathlib import Path

from refold.events.codec import EVENT_TYPES
from tests.simulation.setting import RATES
from tests.simulation.world import simulate

SEEDS = range(500)
PRINT_FINGERPRINTS = """
from tests.simulation.world import simulate
print(*(world.fingerprint.hex() for world in simulate(range({}))))
"""


def test_p1_to_p7_hold_and_nothing_is_stuck_whatever_goes_wrong():
    faults, tags = Counter(), Counter()
    for world in simulate(SEEDS, thoroughly=True):
        assert world.failure is None, f"python -m tests.simulation {world.seed}\n{world.problem()}"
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
