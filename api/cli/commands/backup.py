"""`refold backup`."""

import click

from refold import audit
from refold.cli.options import json_option, log_option
from refold.cli.output import one_line, print_json, progress
from refold.store.opening import printable


@click.command()
@click.argument("target", metavar="PATH_OR_URL")
@log_option
@json_option
def command(target: str, location: str, as_json: bool) -> None:
    """Copy the log to a new place, even while it is in use.

    To restore it, open the copy. Its unfinished runs then ask before they repeat any effect.
    """
    with progress("copying") as report:
        records = audit.backup(location, target, progress=report)
    if as_json:
        print_json({"records": records, "target": printable(target)})
    else:
        click.echo(f"backed up {records:,} records to {one_line(printable(target))}")
