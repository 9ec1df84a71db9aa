"""How long the viewer's pages take in a browser, with many runs in the log and one long run.

    python bench/viewer.py [--runs N] [--steps N] [--rounds N] [--log PATH]

`refold view` is another process. A time runs from the start of a navigation in headless Chromium
to the end of its load event. The first pages load while the viewer is still verifying the log.
"""

import argparse
import asyncio
import statistics
import sys
import tempfile
import time
from pathlib import Path

from refold import Agent, Runtime, open_log, tool
from refold.testing import Call, FunctionModel, Reply
from refold.viewer.page import TABS, standalone_page

sys.path.insert(0, str(Path(__file__).parents[1]))
from tests.api.cli.driver import spawn
from tests.api.viewer.browsing import chromium
from tests.api.viewer.shop import refund_run

SENTENCE = "A message of the length that people and models usually write. " * 5
LOADED = "performance.getEntriesByType('navigation')[0].loadEventEnd"


@tool(effect="read")
async def read(page: int) -> str:
    """Read a page."""
    return SENTENCE


def reader(name, steps):
    async def answer(request):
        more = request.iteration < steps - 1
        return Reply(SENTENCE, [Call("read", {"page": request.iteration})] if more else [])

    return Agent(name, FunctionModel(answer), SENTENCE, [read], max_iterations=steps)


async def fill(location, runs, steps):
    short = reader("short", 1)
    async with Runtime(location) as rt:
        for first in range(0, runs, 500):
            batch = range(first, min(first + 500, runs))
            await asyncio.gather(*(rt.arun(short, "Hi", account=f"a{n % 100}") for n in batch))
        await rt.arun(reader("long", steps), "Read on.", run_id="long")
    with Runtime(location) as rt:
        await asyncio.to_thread(refund_run, rt, run_id="refund")


def load(page, address):
    if not page.goto(address).ok:
        raise SystemExit(f"{address} did not load")
    return page.wait_for_function(LOADED).json_value()


def measure(location, folder, rounds):
    addresses = ["", "?status=completed&account=a7", "?agent=short&status=failed", "pending"]
    for run in ("refund", "long"):
        addresses += [f"run?id={run}&tab={tab}" for tab in TABS]
    addresses += ["run?id=long&tab=requests&step=99999", "compare?run=long&run=refund"]
    with spawn("view", "--log", location) as viewer, chromium() as browser:
        try:
            origin, page = viewer.stdout.readline().strip(), browser.new_page()
            for address in addresses:
                times = [load(page, origin + address) for _ in range(rounds)]
                middle, verdict = statistics.median(times), page.inner_text("#verdict")
                print(f"/{address:38} median {middle:5.0f} ms, worst {max(times):5.0f}  {verdict}")
        finally:
            viewer.terminate()
        with open_log(location) as log:
            began = time.perf_counter()
            size = (file := folder / "run.html").write_bytes(standalone_page(log, "long").encode())
            took = time.perf_counter() - began
        opened = load(page, file.as_uri()) / 1000
        print(f"the long run as a file: {size / 1e6:.1f} MB, {took:.1f} s, opens in {opened:.1f} s")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--runs", type=int, default=100_000)
    parser.add_argument("--steps", type=int, default=5_000)
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--log", type=Path, help="keep the log here, and use it again if it exists")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        location = options.log or Path(folder, "agent.log")
        if not location.exists():
            asyncio.run(fill(location, options.runs, options.steps))
        measure(location, Path(folder), options.rounds)
