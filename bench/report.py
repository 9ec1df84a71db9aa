"""Figures as text and as JSON, with the machine and the versions that gave them."""

import json
import os
import platform
import sys
from dataclasses import asdict
from pathlib import Path
from typing import Any

from bench.figures import Figure, number
from bench.harness import output_of

OURS = ("refold", "lmdb", "msgspec")
PEERS = ("dbos", "langgraph", "eventsourcing")


def setting(peer_python: str | None) -> dict[str, Any]:
    memory = os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES") / 2**30
    machine = f"{os.cpu_count()} cores of {_processor()}, {memory:.0f} GB, {platform.system()}"
    versions = {"Python": platform.python_version()} | _versions(sys.executable, OURS)
    if peer_python:
        versions |= _versions(peer_python, PEERS)
    return {"machine": machine, "versions": versions, "load": round(os.getloadavg()[0], 2)}


def _processor() -> str:
    listing = Path("/proc/cpuinfo")
    lines = listing.read_text().splitlines() if listing.exists() else []
    names = (line.partition(":")[2].strip() for line in lines if line.startswith("model name"))
    return next(names, platform.machine())


def _versions(python: str, packages: tuple[str, ...]) -> dict[str, str]:
    program = "import sys, importlib.metadata as m; print(*map(m.version, sys.argv[1:]))"
    return dict(zip(packages, output_of(python, "-c", program, *packages).split(), strict=True))


def heading(setting: dict[str, Any]) -> str:
    versions = ", ".join(f"{name} {version}" for name, version in setting["versions"].items())
    return f"{setting['machine']}; load {setting['load']} at the start\n{versions}"


def line(figure: Figure) -> str:
    text = f"  {figure.name:<50}{number(figure.value):>10} {figure.unit:<9}"
    if figure.baseline:
        against = f"{figure.baseline.name} ({number(figure.baseline.value)})"
        text += f"{number(figure.ratio):>6} x {against:<34}"
    target = figure.target
    for name, bound in (("floor", target.floor), ("goal", target.goal)):
        if (reached := figure.reaches(bound)) is not None:
            sign = "<=" if target.lower_is_better else ">="
            text += f"  {name} {sign} {bound:g} {'met' if reached else 'MISSED'}"
    return text.rstrip()


def as_json(setting: dict[str, Any], suites: dict[str, list[Figure]], samples: object) -> str:
    figures = [
        {"suite": suite, **asdict(figure), "ratio": figure.ratio}
        | {"floor_met": figure.reaches(figure.target.floor)}
        | {"goal_met": figure.reaches(figure.target.goal)}
        for suite, found in suites.items()
        for figure in found
    ]
    return json.dumps(setting | {"figures": figures, "samples": samples}, indent=1) + "\n"
