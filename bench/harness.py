"""Runs trials, each in a fresh process, interleaved so that drift falls on all of them alike."""

import json
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, TypeVar

ROOT = Path(__file__).resolve().parents[1]
DRIVERS = ROOT / "bench" / "drivers"
PATIENCE = 600
T = TypeVar("T")
Sample = dict[str, Any]
Trial = Callable[[], Sample]


class TrialFailed(Exception):
    pass


def output_of(*command: object) -> str:
    arguments = [str(each) for each in command]
    done = subprocess.run(arguments, cwd=ROOT, capture_output=True, text=True, timeout=PATIENCE)
    if done.returncode:
        raise TrialFailed(f"{' '.join(arguments)} ended with {done.returncode}:\n{done.stderr}")
    return done.stdout


def sample_of(*command: object) -> Sample:
    return json.loads(output_of(*command).splitlines()[-1])


def probe(function: str, **arguments: object) -> Sample:
    """Call a function of `bench.probes` in a fresh process."""
    encoded = json.dumps(arguments, default=str)
    return sample_of(sys.executable, "-m", "bench.probes", function, encoded)


def command_ms(log: Path, *arguments: object) -> float:
    """How long a `refold` command takes, from the start of its process to the end."""
    began = time.perf_counter()
    output_of(sys.executable, "-m", "refold", *arguments, "--log", log)
    return (time.perf_counter() - began) * 1000


@dataclass
class Harness:
    scratch: Path
    peer_python: str | None
    """Without one, only refold is measured."""
    quick: bool
    rounds: int
    samples: dict[str, dict[str, list[Sample]]] = field(default_factory=dict)

    def size(self, full: T, quick: T) -> T:
        return quick if self.quick else full

    def folder(self) -> Path:
        return Path(tempfile.mkdtemp(dir=self.scratch))

    def driver(
        self, name: str, database: Callable[[], str] | None = None, **options: object
    ) -> Trial:
        """`name` is a driver and its variant, such as "dbos wal"."""
        peer, variant = name.split()
        python = sys.executable if peer == "refold" else self.peer_python
        flags = [
            f"--{option}" if value is True else f"--{option}={value}"
            for option, value in options.items()
        ]

        def trial() -> Sample:
            place = [f"--dir={self.folder()}", *([f"--database={database()}"] if database else [])]
            script = DRIVERS / f"{peer}_driver.py"
            return sample_of(python, script, f"--variant={variant}", *place, *flags)

        return trial

    def medians(
        self, title: str, trials: Mapping[str, Trial], rounds: int | None = None
    ) -> dict[str, dict[str, float]]:
        """Each trial's median of each number that it reports. A title is measured only once."""
        if title not in self.samples:
            taken: dict[str, list[Sample]] = {name: [] for name in trials}
            for number in range(rounds or self.rounds):
                for name in reversed(taken) if number % 2 else taken:
                    taken[name].append(trials[name]())
            self.samples[title] = taken
        return {name: _medians(samples) for name, samples in self.samples[title].items()}


def _medians(samples: list[Sample]) -> dict[str, float]:
    numbers = [key for key, value in samples[0].items() if isinstance(value, int | float)]
    return {key: statistics.median(sample[key] for sample in samples) for key in numbers}
