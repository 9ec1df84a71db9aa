"""refold beside its peers. The best peer is the best of their variants on each measure.

A step is a reply of 200 characters with one call, and that call's result of 1,000.
"""

import json
from collections.abc import Iterator, Sequence
from functools import partial

from bench.drivers.common import bytes_in
from bench.figures import Baseline, Figure, Target, at_most
from bench.harness import DRIVERS, ROOT, Harness, command_ms, probe, sample_of

INTERFACES = {"sync": "refold default", "async": "refold default-async"}
PEERS = ("dbos wal", "dbos wal-async", "langgraph delta", "langgraph delta-async")
TRANSCRIPTS = ROOT.parent / "shared" / "data" / "transcripts" / "airline.jsonl"
Medians = dict[str, dict[str, float]]


class Skipped(Exception):
    """Something that the suite needs is not here."""


def race(
    harness: Harness, title: str, peers: Sequence[str] = PEERS, rounds: int | None = None, **options
) -> Medians:
    names = [*INTERFACES.values(), *(peers if harness.peer_python else ())]
    return harness.medians(title, {name: harness.driver(name, **options) for name in names}, rounds)


def best_peer(medians: Medians, key: str, lower_is_better: bool = False) -> Baseline | None:
    peers = [Baseline(name, m[key]) for name, m in medians.items() if not name.startswith("refold")]
    return (min if lower_is_better else max)(peers, key=lambda peer: peer.value, default=None)


def both(
    medians: Medians, name: str, key: str, unit: str, target: Target, charted: bool = True
) -> Iterator[Figure]:
    """A figure for each interface. The chart gets the worse of the two."""
    values = {interface: medians[driver][key] for interface, driver in INTERFACES.items()}
    worse = (max if target.lower_is_better else min)(values, key=values.__getitem__)
    peer = best_peer(medians, key, target.lower_is_better)
    for interface, value in values.items():
        yield Figure(
            f"{name}, {interface}", value, unit, peer, target, charted and interface == worse
        )


def _many_at_once(harness: Harness) -> Medians:
    return race(harness, "64 at once", runs=64, steps=harness.size(20, 1), concurrency=64)


def throughput(harness: Harness) -> Iterator[Figure]:
    """Steps a second with 64 runs at once and with one; size, start-up and reading back."""
    many = _many_at_once(harness)
    yield from both(many, "64 runs at once", "steps_per_s", "steps/s", Target(10, 20))
    one = race(harness, "1 at once", runs=harness.size(15, 1), steps=20, concurrency=1)
    yield from both(one, "One run at a time", "steps_per_s", "steps/s", Target(2, 3))
    yield from both(many, "Size of a step", "bytes_per_step", "bytes", at_most(1, 0.5))
    yield from both(one, "Import and open", "import_and_open_ms", "ms", at_most(0.5))
    rate, peer = many["refold default"]["audit_steps_per_s"], best_peer(many, "audit_steps_per_s")
    yield Figure("Reading histories back", rate, "steps/s", peer, Target(4, 10), charted=True)


def audit(harness: Harness) -> Iterator[Figure]:
    """Verifying, replaying every run, and rebuilding a simple projection."""
    many, log = _many_at_once(harness), harness.folder()
    runs, steps = harness.size((1500, 20), (10, 3))
    probe("history.fill", log=log, runs=runs, steps=steps)
    trials = {"refold": partial(probe, "history.examine", log=log, runs=runs, steps=steps)}
    if harness.peer_python:
        peer = (harness.peer_python, DRIVERS / "eventsourcing_rebuild.py", harness.folder())
        trials["eventsourcing"] = partial(sample_of, *peer, runs, steps)
    medians = harness.medians("audit", trials)
    ours = medians["refold"]
    reading, running = best_peer(many, "audit_steps_per_s"), best_peer(many, "steps_per_s")
    yield Figure("Verify, against a peer's reading", ours["verify"], "steps/s", reading, Target(2))
    yield Figure("Replay, against a peer's running", ours["replay"], "steps/s", running, Target(30))
    rate, folding = ours["events_per_s"], best_peer(medians, "events_per_s")
    yield Figure("Rebuilding a projection", rate, "events/s", folding, Target(10, 25), charted=True)


def conversations(harness: Harness) -> Iterator[Figure]:
    """Bytes on disk for each reply of real conversations."""
    if not TRANSCRIPTS.exists():
        raise Skipped(f"there is no {TRANSCRIPTS}")
    lines = TRANSCRIPTS.read_text().splitlines()[: harness.size(None, 3)]
    source = harness.folder() / TRANSCRIPTS.name
    source.write_text("\n".join(lines))
    steps = sum(m["role"] == "assistant" for line in lines for m in json.loads(line)["messages"])

    def imported() -> dict[str, float]:
        log = harness.folder()
        return {"ms": command_ms(log, "import", source), "bytes": bytes_in(log)}

    trials = {"refold": imported}
    for peer in ("dbos", "langgraph") if harness.peer_python else ():
        script = DRIVERS / f"{peer}_conversations.py"
        trials[peer] = partial(sample_of, harness.peer_python, script, source, harness.folder())
    found = harness.medians("conversations", trials, rounds=1)
    sizes = {name: {"bytes": sample["bytes"] / steps} for name, sample in found.items()}
    size, peer = sizes["refold"]["bytes"], best_peer(sizes, "bytes", lower_is_better=True)
    yield Figure("Size of a step, real conversations", size, "bytes", peer, at_most(), charted=True)
    yield Figure(f"Importing {len(lines)} conversations, CLI", found["refold"]["ms"], "ms")


def busy(harness: Harness) -> Iterator[Figure]:
    """Steps a second in a host that has a Python thread computing all the time."""
    for name, runs, steps in (("one run", 1, 10), ("16 runs", 16, 2)):
        options = {"runs": runs, "steps": harness.size(steps, 1), "concurrency": runs, "busy": True}
        medians = race(harness, f"busy, {name}", rounds=1, **options)
        yield from both(
            medians, f"Busy host, {name}", "steps_per_s", "steps/s", Target(), runs == 1
        )
