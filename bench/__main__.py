"""Measure refold beside its peers, and mark each figure against its floor and its goal.

The exit status is 1 if a trial fails or, at full size, a floor is missed.
"""

import argparse
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from bench import report
from bench.chart import chart
from bench.figures import Figure
from bench.harness import ROOT, Harness, TrialFailed
from bench.suites import SUITES, Skipped

SCRIPTS = [n for n in ("streaming", "rebuild", "viewer") if (ROOT / "bench" / f"{n}.py").exists()]
"""These print tables of their own, and run only when they are named."""


def parse(arguments: list[str] | None) -> argparse.Namespace:
    listing = [f"  {name:<15}{suite.__doc__.splitlines()[0]}" for name, suite in SUITES.items()]
    cli = argparse.ArgumentParser(
        "python -m bench",
        description=__doc__,
        epilog="\n".join(["suites:", *listing, f"and only when named: {', '.join(SCRIPTS)}"]),
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    cli.add_argument("suites", nargs="*", metavar="SUITE", default=list(SUITES))
    cli.add_argument("--quick", action="store_true", help="tiny sizes, to see that it all runs")
    cli.add_argument("--rounds", type=int, help="how often each trial runs (3, or 1 if quick)")
    cli.add_argument("--peer-python", default=sys.executable, help="has bench/requirements.txt")
    cli.add_argument("--no-peers", action="store_true", help="measure refold alone")
    cli.add_argument("--dir", type=Path, default=ROOT / "bench", help="on the disk to measure")
    cli.add_argument("--json", type=Path, metavar="FILE", help="write figures and samples")
    cli.add_argument("--chart", type=Path, metavar="FILE", help="write an SVG")
    options = cli.parse_args(arguments)
    if unknown := set(options.suites) - {*SUITES, *SCRIPTS}:
        cli.error(f"there is no suite {min(unknown)!r}")
    if options.rounds is not None and options.rounds < 1:
        cli.error("--rounds must be at least 1")
    return options


def measure(name: str, harness: Harness, figures: list[Figure]) -> bool:
    """Run a suite, print and keep its figures, and say whether its trials all ran."""
    if name in SCRIPTS:
        return subprocess.run([sys.executable, ROOT / "bench" / f"{name}.py"]).returncode == 0
    try:
        for figure in SUITES[name](harness):
            figures.append(figure)
            print(report.line(figure), flush=True)
    except Skipped as reason:
        print(f"  skipped: {reason}")
    except (TrialFailed, subprocess.TimeoutExpired) as error:
        print(f"  FAILED: {error}")
        return False
    return True


def main(arguments: list[str] | None = None) -> int:
    options = parse(arguments)
    peer_python = None if options.no_peers else options.peer_python
    try:
        setting = report.setting(peer_python) | {"quick": options.quick}
    except (TrialFailed, OSError):
        sys.exit("Install refold and bench/requirements.txt, or give --peer-python or --no-peers.")
    print(report.heading(setting))
    rounds = options.rounds or (1 if options.quick else 3)
    suites: dict[str, list[Figure]] = {name: [] for name in options.suites}
    sound = True
    # The system's temporary folder may be in memory, where a sync costs nothing.
    with tempfile.TemporaryDirectory(prefix=".bench-", dir=options.dir.resolve()) as scratch:
        harness = Harness(Path(scratch), peer_python, options.quick, rounds)
        for name, figures in suites.items():
            print(f"\n{name}", flush=True)
            began = time.monotonic()
            sound &= measure(name, harness, figures)
            print(f"  ({time.monotonic() - began:.0f} s)")
    every = [figure for figures in suites.values() for figure in figures]
    missed = [figure.name for figure in every if figure.reaches(figure.target.floor) is False]
    if options.quick:
        print("\nThese sizes are too small for the figures to mean anything.")
    elif missed:
        print("\nFloors missed:", *missed, sep="\n  ")
    if options.json:
        options.json.write_text(report.as_json(setting, suites, harness.samples))
    if options.chart:
        options.chart.write_text(chart(every, f"{setting['machine']}. Every commit is synced."))
    return 0 if sound and (options.quick or not missed) else 1


if __name__ == "__main__":
    sys.exit(main())
