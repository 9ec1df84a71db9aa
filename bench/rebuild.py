"""Rebuilding and verifying large logs: time, private memory, and what runs keep of their speed.

    python bench/rebuild.py [--events 1000000 10000000] [--folder DIR] [--built-in]

A step is a 200-byte reply with one call, and a 1,000-byte result; only those two count as events.
The logs are copies of one real run's records under new ids, 64 runs at a time. Each measurement is
a whole `refold` command, start-up included. Private memory is the peak of the anonymous memory of
the command and its workers together, so it leaves out the log's mapped pages. Needs Linux, and
about 1.2 GB of disk for each million events.
"""

import argparse
import asyncio
import subprocess
import sys
import tempfile
import time
from contextlib import closing, suppress
from pathlib import Path

from msgspec.structs import replace

from refold import Agent, RunId, Runtime, Usage, tool
from refold.projections.index import run_rows
from refold.projections.loading import Loader, fold_run, timeline_of
from refold.projections.state import moment
from refold.store.interface import Append
from refold.store.opening import open_store
from refold.testing import Call, Reply, ScriptedModel
from refold.views import ModelReplied, ToolFinished, projection

BUILT_IN = "runs", "queues", "outbox"
STEPS, AT_ONCE = 20, 64
EVENTS_PER_RUN = 2 * STEPS + 1
REFOLD = [sys.executable, "-m", "refold"]


@tool(effect="read")
async def fetch() -> str:
    """Fetch a page."""
    return "r" * 1000


step = Reply("t" * 200, [Call("fetch")], Usage(100, 50))
agent = Agent("bench", ScriptedModel([*[step] * STEPS, Reply("t" * 200)]), tools=[fetch])


def count(view, event, at):
    view["events"] = view.get("events", 0) + 1


per_account = projection("per-account", events=[ModelReplied, ToolFinished], value=int)(count)
per_run = projection("per-run", events=[ModelReplied, ToolFinished], value=int, per="run")(count)


def fill(log, events):
    """Returns how many events the log has."""
    with Runtime(log) as rt:
        model = rt.run(agent, "go", account="acme").run_id
    with closing(open_store(log, create=False)) as store:
        records = store.read(model.bytes)
        state = fold_run(model, timeline_of(records), Loader(store))
        waves = max(1, round(events / EVENTS_PER_RUN / AT_ONCE))
        for wave in range(waves):
            first = state.updated_at + 1 + wave * AT_ONCE
            runs = [(RunId.new(), first + offset) for offset in range(AT_ONCE)]
            batch = [
                Append(run.bytes, record.seq - 1, when, record.body)
                for record in records
                for run, when in runs
            ]
            for run, when in runs:
                then = moment(when)
                summary = replace(state.summary, run_id=run, started_at=then, updated_at=then)
                rows = run_rows(replace(state, id=run, started_at=when, summary=summary))
                batch.append(Append(run.bytes, len(records), when, b"", rows))
            if isinstance(refusal := store.commit([batch])[0], Exception):
                raise refusal
    return (waves * AT_ONCE + 1) * EVENTS_PER_RUN


def private_kilobytes(pid):
    with suppress(OSError, IndexError):
        own = int(Path(f"/proc/{pid}/status").read_text().split("RssAnon:")[1].split()[0])
        children = Path(f"/proc/{pid}/task/{pid}/children").read_text().split()
        return own + sum(map(private_kilobytes, children))
    return 0


def measure(label, events, *arguments):
    started, peak = time.perf_counter(), 0
    with subprocess.Popen([*REFOLD, *map(str, arguments)], stdout=subprocess.DEVNULL) as process:
        while process.poll() is None:
            peak = max(peak, private_kilobytes(process.pid))
            time.sleep(0.02)
    seconds = time.perf_counter() - started
    if process.returncode:
        sys.exit(f"{label} exited with {process.returncode}")
    print(f"  {label:34}{seconds:7.1f} s{events / seconds:11,.0f} events/s{peak / 1024:6.0f} MB")


async def steps_per_second(rt, at_once, going):
    steps = 0

    async def keep_running():
        nonlocal steps
        while going():
            await rt.arun(agent, "go")
            steps += STEPS + 1

    started = time.perf_counter()
    await asyncio.gather(*(keep_running() for _ in range(at_once)))
    return steps / (time.perf_counter() - started)


def for_seconds(seconds):
    deadline = time.monotonic() + seconds
    return lambda: time.monotonic() < deadline


async def throughput(log, at_once, seconds):
    """Each rebuild is watched until it ends, or for `seconds`."""
    async with Runtime(log) as rt:
        alone = await steps_per_second(rt, at_once, for_seconds(seconds))
        command = [*REFOLD, "rebuild", f"{__file__}:per_run", "--log", log]
        with subprocess.Popen(command, stdout=subprocess.DEVNULL) as process:
            early = for_seconds(seconds)
            beside = await steps_per_second(rt, at_once, lambda: early() and process.poll() is None)
            process.terminate()
    name, folded = f"new-{at_once}", 0

    def counting(view, event, at):
        nonlocal folded
        folded = at.position
        count(view, event, at)

    new = projection(name, events=[ModelReplied, ToolFinished], value=int, per="run")(counting)
    async with Runtime(log, projections=[new]) as rt:
        size, early = rt.log.size(), for_seconds(seconds)
        within = await steps_per_second(rt, at_once, lambda: early() and folded < size)
    print(
        f"  {at_once:2} runs at once: {alone:,.0f} steps/s alone,"
        f" {beside / alone:.0%} of that beside `refold rebuild`,"
        f" {within / alone:.0%} while the runtime builds a new version"
    )


def main():
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--events", type=int, nargs="+", default=[1_000_000, 10_000_000])
    parser.add_argument("--folder", help="where to put the logs")
    parser.add_argument("--seconds", type=float, default=5, help="for each rate of runs")
    parser.add_argument("--built-in", action="store_true", help="also time the built-in views")
    options = parser.parse_args()
    for wanted in options.events:
        with tempfile.TemporaryDirectory(dir=options.folder) as folder:
            log = f"{folder}/bench.log"
            events, on = fill(log, wanted), ("--log", log)
            print(f"{events:,} events")
            measure("verify", events, "verify", *on)
            measure("rebuild per account", events, "rebuild", f"{__file__}:per_account", *on)
            by_run = "rebuild", f"{__file__}:per_run", *on
            measure("rebuild per run, one core", events, *by_run, "--workers", 1)
            measure("rebuild per run", events, *by_run)
            if options.built_in:
                measure(
                    "rebuild --check, built-in views", events, "rebuild", "--check", *BUILT_IN, *on
                )
            for at_once in (1, AT_ONCE):
                asyncio.run(throughput(log, at_once, options.seconds))


if __name__ == "__main__":
    main()
