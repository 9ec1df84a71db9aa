"""Pending items: finding one from what a person types, showing it, and deciding on it."""

import getpass
import re
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from typing import Any, TypeVar

import click

from refold.actors.inputs import item_address
from refold.actors.runtime import Runtime
from refold.cli.lookup import find_run, own_state, short
from refold.cli.options import account_option, json_option, log_option
from refold.cli.output import json_text, local_time, one_line, print_json
from refold.events.errors import InvalidInput, NotFound
from refold.events.ids import RunId
from refold.projections.log import Log, open_log
from refold.projections.state import PendingItem, RunState

F = TypeVar("F", bound=Callable[..., Any])


def items_of(log: Log, state: RunState) -> list[PendingItem]:
    """What a run, its deliveries and its sub-agents wait for."""
    items = [item.shown for item in state.items.values()]
    doubted = log.outbox(status="outcome_unknown")
    items += [row.item for row in doubted if row.item and row.run_id == state.id]
    for child in state.live_children:
        items += items_of(log, own_state(log, child))
    return items


def _ever_asked(log: Log, run_id: RunId) -> Iterator[PendingItem]:
    """Every item, open or not, that a run, its deliveries and its sub-agents have had."""
    yield from (each.item for each in log.record(run_id).interactions)
    for child in own_state(log, run_id).children:
        yield from _ever_asked(log, child)


def find_item(log: Log, name: str) -> tuple[RunId, str]:
    """The run and the full id of `RUN:N`, or of the only item that `RUN` has ever had.

    So a command that is repeated cannot decide the run's next item, which nobody has seen.
    """
    try:
        run_id = find_run(log, name)  # first, since the name of a run may hold a colon
    except NotFound:
        run, _, number = name.rpartition(":")
        if not run:
            raise
        run_id = find_run(log, run)
        if re.fullmatch(r"[0-9]{1,18}(\.[0-9]{1,18})*", number):
            return run_id, f"{run_id}:{'.'.join(str(int(n)) for n in number.split('.'))}"
        raise NotFound(f"there is no pending item {run_id}:{number}") from None
    items = items_of(log, own_state(log, run_id))
    if not items:
        raise NotFound(f"run {short(run_id)} has nothing to decide")
    if all(item.id == items[0].id for item in _ever_asked(log, run_id)):
        return items[0].run_id, items[0].id
    click.echo("\n".join(line for item in items for line in item_lines(item)), err=True)
    had = f"has {len(items)} items, so name one" if items[1:] else "had other items, so name this"
    raise InvalidInput(f"run {short(run_id)} {had}: {', '.join(short_id(i.id) for i in items)}")


def short_id(item_id: str) -> str:
    run, _, number = item_id.partition(":")
    return f"{short(RunId(run))}:{number}"


def item_lines(item: PendingItem) -> Iterator[str]:
    """Nothing is cut short: a decision binds to the arguments that its maker saw."""
    kind = click.style(item.kind.replace("_", " "), "yellow")
    account = f"  account {one_line(item.account)}" if item.account else ""
    yield f"{short_id(item.id)}  {kind}  since {local_time(item.since)}{account}"
    case = item.case
    details = (
        item.tool and f"{item.tool} {json_text(item.arguments)}",
        item.reason,
        item.options and f"one of: {', '.join(item.options)}",
        case and f"case {case.workflow} {case.case_id}, at revision {case.expected_revision}",
        item.expires and f"expires {local_time(item.expires)}",
    )
    yield from (f"  {one_line(detail)}" for detail in details if detail)


def _os_user() -> str | None:
    with suppress(KeyError, OSError):  # a container's user may have no name
        return getpass.getuser()
    return None


def decision_options(command: F) -> F:
    """`--by` and the shared options."""
    by_option = click.option(
        "--by", metavar="NAME", default=_os_user, help="Who decides. By default, the OS user."
    )
    return by_option(log_option(account_option(json_option(command))))


@contextmanager
def deciding(
    name: str,
    done: str,
    by: str,
    location: str,
    account: str | None,
    as_json: bool,
    edited: dict[str, Any] | None = None,
) -> Iterator[tuple[Runtime, PendingItem]]:
    """A runtime without agents, and the item. It records the decision and runs nothing."""
    with open_log(location, account=account) as log:
        run_id, item_id = find_item(log, name)
        item = _item(log, run_id, item_id)
        with Runtime(location) as runtime:
            yield runtime, item
        run = log.run(run_id)
    arguments = item.arguments if edited is None else edited
    if as_json:
        decision = {"id": item_id, "run_id": run_id, "decision": done, "by": by}
        print_json(decision | {"tool": item.tool, "arguments": arguments})
        return
    subject = item.reason if item.tool is None else f"{item.tool} {json_text(arguments)}"
    click.echo(f"{short_id(item_id)} {done} by {one_line(by)}: {one_line(subject)}")
    if run.status == "running" and run.reason:
        click.echo(f"The run goes on when a runtime opens with the agent {one_line(run.agent)}.")


def _item(log: Log, run_id: RunId, item_id: str) -> PendingItem:
    """It may be closed: the runtime then says whether the decision repeats the one it has."""
    item_address(item_id)  # which explains an item that takes no decision
    for interaction in log.record(run_id).interactions:
        if interaction.item.id == item_id:
            return interaction.item
    raise NotFound(f"there is no pending item {item_id}")
