"""From what a person types to a run, or to an object of their own code."""

import importlib
import re
import sys
from collections.abc import Iterator
from contextlib import suppress
from itertools import islice
from pathlib import Path
from types import ModuleType
from typing import Any
from uuid import UUID

from refold.agents.agent import Agent
from refold.events.errors import InvalidInput, NotFound
from refold.events.ids import RunId
from refold.events.values import describe
from refold.projections.index import PAGE, decode_summary, summary_key, walk
from refold.projections.log import Log, reader_of
from refold.projections.state import RunState, RunSummary


def short(run_id: UUID) -> str:
    """Enough of an id to tell it from the others in a log of millions."""
    return str(run_id)[:13]


def find_run(log: Log, name: str) -> RunId:
    """The run with this UUID, or that its caller gave this name, or whose id alone starts so."""
    with suppress(NotFound):
        return log.run(name).run_id
    found = list(islice(_starting_with(log, name), 4))
    if not found:
        hint = "" if reader_of(log).account else " (a name given under an account needs --account)"
        raise NotFound(f"there is no run {name!r}{'' if _digits(name) else hint}")
    if len(found) > 1:
        some = ", ".join(map(str, found[:3])) + (", …" if found[3:] else "")
        raise InvalidInput(f"more than one run starts with {name!r}: {some}")
    return found[0]


def _digits(prefix: str) -> str:
    digits = prefix.replace("-", "")
    return digits if re.fullmatch("[0-9a-fA-F]{1,32}", digits) else ""


def _starting_with(log: Log, prefix: str) -> Iterator[RunId]:
    if digits := _digits(prefix):
        first, last = (summary_key(RunId(digits.ljust(32, fill))) for fill in "0f")
        for _, row in walk(reader_of(log).store, first, last + b"\0"):
            summary = decode_summary(row)
            if reader_of(log).account in (None, summary.account):
                yield summary.run_id


def all_runs(log: Log, *, limit: int | None = None, **filters: Any) -> Iterator[RunSummary]:
    """What `log.runs` finds, read a page at a time."""
    left = sys.maxsize if limit is None else limit
    while left and (page := log.runs(**filters, limit=min(left, PAGE))):
        yield from page
        left = left - PAGE if len(page) == PAGE else 0
        filters["after"] = page[-1].run_id


def own_state(log: Log, run_id: RunId) -> RunState:
    return reader_of(log).own_state(run_id)


def load_module(name: str) -> ModuleType:
    """Import `package.module` or `folder/module.py`, looking first in the current directory."""
    folder = Path.cwd()
    if name.endswith(".py"):
        folder, name = (folder / name).parent, Path(name).stem
    if sys.path[:1] != [str(folder)]:
        sys.path.insert(0, str(folder))
    try:
        return importlib.import_module(name)
    except Exception as error:
        cause = f"{type(error).__name__}: {describe(error)}"
        raise InvalidInput(f"cannot import {name!r}: {cause}") from error


def load_agent(target: str) -> Agent:
    """The agent that `MODULE:AGENT` names."""
    module_name, _, name = target.rpartition(":")
    if not module_name or not name:
        raise InvalidInput(f"name an agent as MODULE:AGENT, such as shop:support, not {target!r}")
    module = load_module(module_name)
    agent = getattr(module, name, None)
    if not isinstance(agent, Agent):
        agents = ", ".join(key for key, value in vars(module).items() if isinstance(value, Agent))
        raise InvalidInput(f"{module_name} has no agent {name!r}; it has: {agents or 'none'}")
    return agent
