"""Work over a whole log. A step counts once it has a call, and an event if the fold wants it."""

import time

from bench.probes.agents import stepping
from bench.probes.common import run_many, timed
from refold import Runtime, audit, open_log
from refold.views import ModelReplied, Origin, Rows, ToolFinished, View, projection, rebuild


@projection("totals", events=[ModelReplied, ToolFinished], value=int)
def totals(view: Rows[int], event: ModelReplied | ToolFinished, at: Origin) -> None:
    view["events"] = view.get("events", 0) + 1
    if isinstance(event, ToolFinished):
        view["characters"] = view.get("characters", 0) + len(event.content)


async def fill(log: str, runs: int, steps: int) -> dict[str, float]:
    agent = stepping("async")
    async with Runtime(log, [agent]) as rt:
        await run_many(rt, agent, str(steps), runs, at_once=64)
        return {"records": rt.log.size()}


def examine(log: str, runs: int, steps: int) -> dict[str, float]:
    began = time.perf_counter()
    verdict = audit.verify(log)
    verified = time.perf_counter()
    replays = audit.replay_all(log)
    replayed = time.perf_counter()
    rebuilding = timed(lambda: rebuild(log, totals))
    with open_log(log) as opened:
        view = View(opened, totals)
        folded = view.get("events"), view.get("characters")
    events = runs * (2 * steps + 1)
    if not (verdict.ok and replays.ok and replays.runs == runs):
        raise RuntimeError(f"the log is not sound: {verdict}, {replays}")
    if folded != (events, runs * steps * 1000):
        raise RuntimeError(f"the view is wrong: {folded}")
    return {
        "verify": runs * steps / (verified - began),
        "replay": runs * steps / (replayed - verified),
        "events_per_s": events / rebuilding,
    }
