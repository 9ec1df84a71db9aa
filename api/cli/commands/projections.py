"""`refold projections`."""

import click

from refold.cli.errors import CheckFailed
from refold.cli.options import json_option, log_option
from refold.cli.output import one_line, print_json
from refold.projections.views.upkeep import ViewStatus, drop, view_status


@click.command()
@click.option("--drop", "unwanted", metavar="NAME", help="Remove the view of a retired projection.")
@log_option
@json_option
def command(unwanted: str | None, location: str, as_json: bool) -> None:
    """Show the lag of projections and subscriptions. Exits with 1 if one is parked."""
    if unwanted is not None:
        drop(location, unwanted)
    found = view_status(location)
    if as_json:
        for status in found:
            print_json(status)
    elif found:
        _print_table(found)
    else:
        click.echo("The log has no projections and no subscriptions.")
    if unwanted is None and any(status.state == "parked" for status in found):
        raise CheckFailed


def _print_table(found: list[ViewStatus]) -> None:
    table = [("NAME", "VERSION", "STATE", "POSITION", "LAG", "")]
    table += [
        (one_line(s.name), str(s.version or ""), s.state, f"{s.position:,}", f"{s.lag:,}", _note(s))
        for s in found
    ]
    widths = [max(map(len, column)) for column in zip(*table, strict=True)]
    for row in table:
        click.echo("  ".join(map(str.ljust, row, widths)).rstrip())


def _note(status: ViewStatus) -> str:
    if status.error is not None:
        return f"record {status.position + 1} raised {one_line(status.error, 300)}"
    if status.account is not None:
        return f"account {one_line(status.account, 100)}"
    return "no open runtime follows it" if status.followed is False else ""
