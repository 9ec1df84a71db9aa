"""refold against itself and against the clock."""

from collections.abc import Iterator
from functools import partial

from bench.figures import Baseline, Figure, Target, at_most, under
from bench.harness import Harness, command_ms, probe
from bench.suites.beside import INTERFACES

AGENTS = "bench.probes.agents"


def length(harness: Harness) -> Iterator[Figure]:
    """The cost of a step in a run of 5,000, against one in a run of 200."""
    long, short = harness.size((5000, 200), (50, 10))
    trials = {
        f"{interface} {steps}": harness.driver(driver, runs=runs, steps=steps, concurrency=1)
        for interface, driver in INTERFACES.items()
        for runs, steps in ((3, short), (1, long))
    }
    medians = harness.medians("length", trials, rounds=min(harness.rounds, 2))
    for interface in INTERFACES:
        for what, unit, cost in (
            ("Time", "ms", lambda found: 1000 / found["steps_per_s"]),
            ("Size", "bytes", lambda found: found["bytes_per_step"]),
        ):
            brief = Baseline(f"{short} steps", cost(medians[f"{interface} {short}"]))
            name = f"{what} of a step in a run of {long:,}, {interface}"
            yield Figure(name, cost(medians[f"{interface} {long}"]), unit, brief, at_most(1.25))


def hooks(harness: Harness) -> Iterator[Figure]:
    """Three middlewares and two state keys, against a plain agent, with 64 runs at once."""
    runs, steps = harness.size((192, 20), (8, 2))
    hooked = {interface: name.replace("default", "hooks") for interface, name in INTERFACES.items()}
    trials = {
        name: harness.driver(name, runs=runs, steps=steps, concurrency=64)
        for name in (*INTERFACES.values(), *hooked.values())
    }
    medians = harness.medians("hooks", trials)
    for interface, name in INTERFACES.items():
        plain = Baseline("plain", medians[name]["steps_per_s"])
        rate = medians[hooked[interface]]["steps_per_s"]
        yield Figure(f"With hooks, {interface}", rate, "steps/s", plain, Target(0.7))


def waiting(harness: Harness) -> Iterator[Figure]:
    """A log in which 100,000 runs wait for approval, against one in which none does."""
    runs, empty, full = harness.size(100_000, 200), harness.folder(), harness.folder()
    idle = probe("waiting.fill", log=empty, runs=0)
    filled = probe("waiting.fill", log=full, runs=runs)
    trials = {
        "none": partial(probe, "waiting.reopen", log=empty, runs=0),
        "many": partial(probe, "waiting.reopen", log=full, runs=runs),
    }
    none, many = harness.medians("waiting", trials).values()
    yield Figure(f"Bringing {runs:,} runs to wait", runs / filled["seconds"], "runs/s")
    yield Figure(
        "More memory in the host that did", filled["mb"] - idle["mb"], "MB", None, under(50)
    )
    yield Figure("More memory after opening", many["mb"] - none["mb"], "MB", None, under(50))
    yield Figure("More threads", many["threads"] - none["threads"], "threads", None, under(0))
    yield Figure("Opening", many["open_ms"], "ms", None, under(1000))
    yield Figure("A page of 100 pending items", many["page_ms"], "ms", None, under(50))
    yield Figure("A page of pending items, CLI", command_ms(full, "pending", "--limit=100"), "ms")


def decision(harness: Harness) -> Iterator[Figure]:
    """From `refold approve` in one process to the approved call in another."""
    trial = partial(probe, "waiting.decide", log=harness.folder(), runs=harness.size(9, 1))
    found = harness.medians("decision", {"refold": trial}, rounds=1)["refold"]
    yield Figure("From the decision to the call, median", found["median_ms"], "ms")
    yield Figure("From the decision to the call, worst", found["worst_ms"], "ms", None, under(250))
    yield Figure("From the command's launch to the call, median", found["launch_ms"], "ms")


def shapes(harness: Harness) -> Iterator[Figure]:
    """1,000 turns, 1 MB results, 50 tools and 10,000 runs at once, by sync, async and CLI."""
    yield from _turns(harness)
    for agent, name in (("bulky", "A step with a 1 MB result"), ("wide", "A step with 50 tools")):
        yield from _steps(harness, agent, name)
    yield from _crowd(harness)


def _once(harness: Harness, title: str, function: str, **arguments: object) -> dict[str, float]:
    return harness.medians(title, {"refold": partial(probe, function, **arguments)}, 1)["refold"]


def _turns(harness: Harness) -> Iterator[Figure]:
    turns = harness.size(1000, 20)
    for interface in INTERFACES:
        log = harness.folder()
        take = partial(_once, harness, function="shapes.turns", log=log, interface=interface)
        warm = take(f"turns, {interface}", thread="long", count=turns)
        early = Baseline("the first turns", warm["first_ms"])
        yield Figure(f"Turn {turns:,}, {interface}", warm["last_ms"], "ms", early)
        late = take(f"a late turn, {interface}", thread="long", count=1)["last_ms"]
        first = Baseline("turn 1", take(f"turn 1, {interface}", thread="new", count=1)["last_ms"])
        yield Figure(f"Turn {turns:,} in a fresh process, {interface}", late, "ms", first)
    turn = partial(command_ms, log, "run", f"{AGENTS}:chat", "Go on.", "--thread")
    yield Figure(f"Turn {turns:,}, CLI", turn("long"), "ms", Baseline("turn 1", turn("newer")))


def _steps(harness: Harness, agent: str, name: str) -> Iterator[Figure]:
    steps = harness.size(20, 1)
    for interface in INTERFACES:
        options = {"log": harness.folder(), "interface": interface, "agent": agent, "count": steps}
        found = _once(harness, f"{agent}, {interface}", "shapes.steps", **options)
        yield Figure(f"{name}, {interface}", found["step_ms"], "ms")
    log = harness.folder()
    taken = command_ms(log, "run", f"{AGENTS}:{agent}", steps, "--run-id", agent)
    yield Figure(f"  a run of {steps} such steps, CLI", taken, "ms")
    for command in harness.size(("show", "graph", "record", "replay"), ("show",)):
        yield Figure(f"  its `{command}`, CLI", command_ms(log, command, agent), "ms")


def _crowd(harness: Harness) -> Iterator[Figure]:
    runs, delay = harness.size((10_000, 1.0), (50, 0.01))
    for interface in INTERFACES:
        log = harness.folder()
        options = {"log": log, "interface": interface, "runs": runs, "delay": delay}
        found = _once(harness, f"crowd, {interface}", "shapes.crowd", **options)
        name = f"{runs:,} runs at once on a {delay:g} s model, {interface}"
        yield Figure(name, found["seconds"], "s", Baseline("the model's time", 2 * delay))
        yield Figure("  peak memory", found["peak_mb"], "MB")
    yield Figure("  their `runs`, CLI", command_ms(log, "runs"), "ms")
    yield Figure("  their `verify`, CLI", command_ms(log, "verify"), "ms")
