"""Shared CLI, workload and timing. Import before any peer: it turns telemetry off."""

import argparse
import asyncio
import json
import os
import random
import resource
import threading
import time
from collections.abc import Awaitable, Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from importlib.metadata import version
from pathlib import Path

STARTED = time.perf_counter()
if __name__ == "common":  # a driver imported it, not the harness or a test
    os.environ.update(
        LANGSMITH_TRACING="false",
        LANGCHAIN_TRACING_V2="false",
        OTEL_SDK_DISABLED="true",
    )
VOCABULARY = """the of and to in is that for with was on as by at from this have not are but
account balance customer order payment invoice record market report system value number
service request product company people water history region policy quarter growth supply
result change review status process between during against through because however recent
annual public local current pending complete available important different increase
deliver approve measure compare include provide require receive continue remain suggest"""
WORDS = VOCABULARY.split()
WARMUP, WARMUP_STEPS, FINAL = "warmup", 2, "Done."
STEADY_SECONDS = 0.3


def words(rng: random.Random, characters: int) -> str:
    return " ".join(rng.choices(WORDS, k=characters // 3 + 7))[:characters]


def steady_rate(work: Callable[[], object], amount: int) -> float:
    """The rate of work that is warm already, repeated until the time is long enough to trust."""
    start, passes = time.perf_counter(), 0
    while (seconds := time.perf_counter() - start) < STEADY_SECONDS:
        work()
        passes += 1
    return passes * amount / seconds


def bytes_in(folder: Path) -> int:
    return sum(file.stat().st_size for file in folder.rglob("*") if file.is_file())


@dataclass(frozen=True)
class Reply:
    text: str
    key: str | None  # argument of the one `lookup` call; None on the final reply


class Bench:
    """A run's id is also its prompt, so a stateless model can find its script."""

    def __init__(self, peer: str, variants: Sequence[str] = ("default",)) -> None:
        self.import_s = time.perf_counter() - STARTED
        cli = argparse.ArgumentParser()
        cli.add_argument("--dir", type=Path, required=True)
        for name in ("--runs", "--steps", "--concurrency"):
            cli.add_argument(name, type=int, required=True)
        cli.add_argument("--model-ms", type=float, default=0)
        cli.add_argument("--variant", choices=variants, default=variants[0])
        cli.add_argument("--database", help="the URL of an empty PostgreSQL database to use")
        cli.add_argument("--busy", action="store_true", help="keep a Python thread computing")
        args = cli.parse_args()
        self.busy: bool = args.busy
        self.database: str | None = args.database
        self.peer = peer
        self.dir: Path = args.dir.resolve()
        self.steps: int = args.steps
        self.concurrency: int = args.concurrency
        self.variant: str = args.variant
        self.delay: float = args.model_ms / 1000
        self.ids = [f"run-{i}" for i in range(args.runs)]
        self.dir.mkdir(parents=True, exist_ok=True)
        if any(self.dir.iterdir()):
            cli.error("--dir must be empty")
        rng = random.Random(0)
        self.replies: dict[str, list[Reply]] = {}
        self.results: dict[str, str] = {}
        for run in (WARMUP, *self.ids):
            script = self.replies[run] = []
            for step in range(WARMUP_STEPS if run == WARMUP else self.steps):
                key = f"{run}:{step}"
                script.append(Reply(words(rng, 200), key))
                self.results[key] = words(rng, 1000)
            script.append(Reply(FINAL, None))
        self.audit_rate: float | None = None
        self._opening = time.perf_counter()

    def reply(self, run: str, step: int) -> Reply:
        if self.delay:
            time.sleep(self.delay)
        return self.replies[run][step]

    async def areply(self, run: str, step: int) -> Reply:
        if self.delay:
            await asyncio.sleep(self.delay)
        return self.replies[run][step]

    def time(self, run: Callable[[str], object]) -> None:
        self.open_s = time.perf_counter() - self._opening
        run(WARMUP)
        with ThreadPoolExecutor(self.concurrency) as pool:
            start = self._start()
            self._finish(start, list(pool.map(run, self.ids)))

    async def atime(self, run: Callable[[str], Awaitable[object]]) -> None:
        self.open_s = time.perf_counter() - self._opening
        await run(WARMUP)
        slots = asyncio.Semaphore(self.concurrency)

        async def limited(run_id: str) -> object:
            async with slots:
                return await run(run_id)

        start = self._start()
        self._finish(start, await asyncio.gather(*map(limited, self.ids)))

    def _start(self) -> float:
        if self.busy:
            threading.Thread(target=self._compute, daemon=True).start()
        return time.perf_counter()

    def _compute(self) -> None:
        while self.busy:
            sum(range(1000))

    def _finish(self, start: float, outputs: Sequence[object]) -> None:
        self.seconds = time.perf_counter() - start
        self.busy = False
        self.rss_mb = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024
        assert all(output == FINAL for output in outputs)

    def audit(self, tool_results: Callable[[str], list[str]]) -> None:
        """Check every run's history against the script, then time reading them all back."""
        found = [tool_results(run) for run in self.ids]
        assert found == [[self.results[f"{r}:{s}"] for s in range(self.steps)] for r in self.ids]
        self.audit_rate = steady_rate(
            lambda: [tool_results(run) for run in self.ids], len(self.ids) * self.steps
        )

    def report(self) -> None:
        """Call after closing the store, so that SQLite has folded its WAL in."""
        print(
            json.dumps(
                {
                    "peer": self.peer,
                    "version": version(self.peer),
                    "runs": len(self.ids),
                    "steps": self.steps,
                    "concurrency": self.concurrency,
                    "seconds": round(self.seconds, 4),
                    "steps_per_s": round(len(self.ids) * self.steps / self.seconds, 1),
                    "bytes_on_disk": bytes_in(self.dir),
                    "bytes_per_step": bytes_in(self.dir) / (len(self.ids) * self.steps),
                    "peak_rss_mb": round(self.rss_mb, 1),
                    "variant": self.variant,
                    "audit_steps_per_s": self.audit_rate,
                    "import_s": round(self.import_s, 3),
                    "open_s": round(self.open_s, 3),
                    "import_and_open_ms": (self.import_s + self.open_s) * 1000,
                }
            )
        )
