"""`refold copy`."""

import click

from refold import audit
from refold.cli.options import json_option
from refold.cli.output import one_line, print_json, progress
from refold.store.opening import printable


@click.command()
@click.argument("source")
@click.argument("target")
@json_option
def command(source: str, target: str, as_json: bool) -> None:
    """Move a log between a folder and PostgreSQL, either way.

    If it is cut off, or the source is still in use, run it again: it goes on from where it was.
    """
    with progress("copying") as report:
        records = audit.copy(source, target, progress=report)
    if as_json:
        print_json({"records": records, "target": printable(target)})
    else:
        click.echo(f"copied {records:,} records to {one_line(printable(target))}")
