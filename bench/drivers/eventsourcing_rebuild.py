"""A simple projection in eventsourcing: `eventsourcing_rebuild.py FOLDER RUNS STEPS`.

It fills an empty folder first. The fold is that of `bench.probes.history`. It is given only the
topics that it wants, in large pages, and its view stays in memory.
"""

from common import FINAL, words  # isort: skip

import json
import random
import sys
import time
from collections import Counter
from pathlib import Path
from uuid import UUID

from eventsourcing.application import Application
from eventsourcing.domain import Aggregate, event
from eventsourcing.utils import get_topic

database, runs, steps = Path(sys.argv[1], "db.sqlite"), int(sys.argv[2]), int(sys.argv[3])


class Run(Aggregate):
    @event("ModelReplied")
    def replied(self, text: str, key: str | None) -> None:
        pass

    @event("ToolReturned")
    def returned(self, key: str, result: str) -> None:
        pass


def fill() -> None:
    rng = random.Random(0)
    script = [(words(rng, 200), words(rng, 1000)) for _ in range(steps)]
    for _ in range(runs):
        run = Run()
        for step, (text, result) in enumerate(script):
            run.replied(text, str(step))
            run.returned(str(step), result)
        run.replied(FINAL, None)
        app.save(run)


def rebuild() -> Counter[str]:
    view: Counter[str] = Counter()
    topics, start = [get_topic(Run.ModelReplied), get_topic(Run.ToolReturned)], 1
    while page := app.recorder.select_notifications(start, 1000, topics=topics):
        for happened in map(app.mapper.to_domain_event, page):
            view["events"] += 1
            if isinstance(happened, Run.ToolReturned):
                view["characters"] += len(happened.result)
        start = page[-1].id + 1
    return view


empty = not database.exists()
app: Application[UUID] = Application(
    env={"PERSISTENCE_MODULE": "eventsourcing.sqlite", "SQLITE_DBNAME": str(database)}
)
if empty:
    fill()
began = time.perf_counter()
view = rebuild()
seconds = time.perf_counter() - began
assert view == {"events": runs * (2 * steps + 1), "characters": runs * steps * 1000}
print(json.dumps({"events_per_s": view["events"] / seconds}))
