"""`python -m tests.simulation FIRST COUNT` plays a range of seeds. One seed tells its story."""

import sys
import time
from collections import Counter

from tests.simulation.world import simulate


def main(first, count=1):
    failed, faults, tags, steps = 0, Counter(), Counter(), 0
    for world in simulate(range(first, first + count), thoroughly=count == 1):
        faults += world.faults
        tags += world.auditor.tags
        steps += world.scheduler.steps
        if count == 1:
            print(*world.lines(), sep="\n")
        if problem := world.problem():
            failed += 1
            print(f"seed {world.seed}: {problem if count == 1 else problem.splitlines()[-1]}")
            sys.stdout.flush()
    print(f"{failed:,} of {count:,} seeds failed, in {time.process_time():.0f} s of CPU time")
    print(
        f"{steps:,} steps, {tags.total():,} events of {len(tags)} types, {faults.total():,} faults"
    )
    return bool(failed)


if __name__ == "__main__":
    sys.exit(main(*map(int, sys.argv[1:])))
