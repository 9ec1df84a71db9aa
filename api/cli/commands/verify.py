"""`refold verify`."""

import click

from refold.cli.errors import CheckFailed
from refold.cli.options import json_option, log_option
from refold.cli.output import one_line, print_json, progress
from refold.projections.log import open_log

UNANCHORED = (
    "Without an anchor this cannot prove that the log's tail was not cut,"
    " or that it was not rewritten whole: see `refold anchor`."
)


@click.command()
@log_option
@json_option
def command(location: str, as_json: bool) -> None:
    """Check every record against its hashes, and name the first bad one."""
    with open_log(location) as log, progress("verifying") as report:
        verdict = log.verify(progress=report)
    if as_json:
        print_json(verdict)
    elif verdict.ok:
        click.echo(f"ok: {verdict.records:,} records, {verdict.erased:,} erased\n{UNANCHORED}")
    else:
        click.echo(f"FAILED: {one_line(verdict.problem or '')}")
    if not verdict.ok:
        raise CheckFailed
