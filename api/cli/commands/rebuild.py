"""`refold rebuild`."""

from typing import Any

import click

from refold.cli.errors import CheckFailed
from refold.cli.lookup import load_module
from refold.cli.options import json_option, log_option
from refold.cli.output import one_line, print_json, progress
from refold.events.errors import InvalidInput
from refold.projections.views import upkeep
from refold.projections.views.building import Comparison
from refold.projections.views.crew import MAX_WORKERS
from refold.projections.views.definition import BUILT_IN, Projection, ProjectionFailed


@click.command()
@click.argument("names", metavar="[NAME]...", nargs=-1)
@click.option("--check", is_flag=True, help="Only compare with a rebuild. Exits with 1 if unequal.")
@click.option(
    "--workers",
    type=click.IntRange(1, MAX_WORKERS),
    help="Processes to fold in. Without this, up to four on a large log.",
)
@log_option
@json_option
def command(
    names: tuple[str, ...], check: bool, workers: int | None, location: str, as_json: bool
) -> None:
    """Build views anew from the log, while runs go on.

    NAME is a built-in view (runs, queues, outbox), a projection as MODULE:PROJECTION, or the name
    of one that an open runtime has. Without it: the built-in views, and those of open runtimes.
    """
    views = [_view(name, check) for name in names] or _everything(location, check)
    fine = True
    if built_in := [view for view in BUILT_IN if view in views]:
        with progress("built-in views") as report:
            found = upkeep.built_in(location, built_in, workers, report, repair=not check)
        for comparison in found:
            _show(comparison, check, as_json)
            fine &= not (comparison.differences if check else comparison.unreadable)
    for view in views:
        if view not in built_in:
            fine &= _do_projection(location, view, check, workers, as_json)
    if not fine:
        raise CheckFailed


def _view(name: str, check: bool) -> Projection[Any] | str:
    module_name, _, attribute = name.rpartition(":")
    if not module_name:
        if check and name not in BUILT_IN:
            raise InvalidInput(f"checking {name!r} takes its code: name it as MODULE:PROJECTION")
        return name
    members = vars(load_module(module_name))
    found = {key: value for key, value in members.items() if isinstance(value, Projection)}
    if attribute not in found:
        known = ", ".join(found) or "none"
        raise InvalidInput(f"{module_name} has no projection {attribute!r}; it has: {known}")
    return found[attribute]


def _everything(location: str, check: bool) -> list[Projection[Any] | str]:
    listed = [each for each in upkeep.view_status(location) if each.state != "subscription"]
    at_hand = {each.name for each in listed if each.followed and not check}
    for name in sorted({each.name for each in listed} - at_hand):
        click.echo(f"{one_line(name)}: left out; name it as MODULE:PROJECTION", err=True)
    return [*BUILT_IN, *sorted(at_hand)]


def _do_projection(
    location: str, view: Projection[Any] | str, check: bool, workers: int | None, as_json: bool
) -> bool:
    name = view if isinstance(view, str) else view.name
    act = upkeep.check if check else upkeep.rebuild
    try:
        with progress(one_line(name).replace("[", "\\[")) as report:
            comparison = act(location, view, workers=workers, progress=report)
    except ProjectionFailed as failure:
        if as_json:
            print_json({"name": name, "parked_at": failure.position, "error": failure.cause})
        else:
            click.echo(f"FAILED: {one_line(str(failure), 500)}")
        return False
    if comparison is not None:
        _show(comparison, check, as_json)
    elif as_json:
        print_json({"name": name})
    else:
        click.echo(f"{one_line(name)}: rebuilt")
    return comparison is None or not comparison.differences


def _show(comparison: Comparison, check: bool, as_json: bool) -> None:
    if as_json:
        print_json(comparison)
        return
    count = comparison.differences
    if check:
        verdict = f"DIFFERS in {count:,}" if count else "no difference"
    else:
        verdict = f"rebuilt, {count - comparison.unreadable:,} put right"
    click.echo(f"{one_line(comparison.name)}: {comparison.rows:,} rows, {verdict}")
    for example in comparison.examples:
        click.echo(f"  {one_line(example)}")
