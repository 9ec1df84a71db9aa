"""`refold runs`: find runs."""

from collections.abc import Iterable
from datetime import datetime
from typing import Any, get_args

import click

from refold.cli.lookup import all_runs, find_run, short
from refold.cli.options import account_option, json_option, limit_option, log_option
from refold.cli.output import fields, local_time, one_line, print_json, styled_status
from refold.projections.log import open_log
from refold.projections.state import RunSummary, Status


@click.command()
@click.option("--thread", metavar="NAME", help="Of this thread.")
@click.option("--agent", metavar="NAME", help="Of this agent.")
@click.option("--status", type=click.Choice(get_args(Status), case_sensitive=False))
@click.option("--tool", metavar="NAME", help="That used this tool.")
@click.option("--prompt", metavar="NAME", help="Under this named prompt.")
@click.option("--prompt-version", metavar="VERSION", help="And this version of it.")
@click.option(
    "--since",
    type=datetime.fromisoformat,
    metavar="TIME",
    help="Started at this ISO 8601 time or later. It is local unless it has an offset.",
)
@click.option("--until", type=datetime.fromisoformat, metavar="TIME", help="Started before this.")
@click.option("--newest-first", is_flag=True, help="And not oldest first.")
@click.option("--after", metavar="RUN", help="Go on from the last run of the page before.")
@limit_option
@log_option
@account_option
@json_option
def command(
    prompt_version: str | None, location: str, account: str | None, as_json: bool, **filters: Any
) -> None:
    """List runs by the time they started."""
    if prompt_version is not None:
        if filters["prompt"] is None:
            raise click.UsageError("--prompt-version needs --prompt.")
        filters["prompt"] = filters["prompt"], prompt_version
    with open_log(location, account=account) as log:
        if filters["after"] is not None:
            filters["after"] = find_run(log, filters["after"])
        runs = all_runs(log, **filters)
        if not as_json:
            _print_table(runs)
            return
        for run in runs:
            print_json(fields(run) | {"usage": fields(run.usage)})


def _print_table(runs: Iterable[RunSummary]) -> None:
    rows = [
        (
            short(run.run_id),
            local_time(run.started_at),
            run.status,
            one_line(run.agent, 48),
            one_line(run.account or "", 48),
            one_line(run.thread or "", 48),
            str(run.steps),
            "" if run.reason == "end_turn" else one_line(run.reason, 80),
        )
        for run in runs
    ]
    if not rows:
        click.echo("No runs.", err=True)
        return
    heads = ("RUN", "STARTED", "STATUS", "AGENT", "ACCOUNT", "THREAD", "STEPS", "REASON")
    columns = []
    for head, cells in zip(heads, zip(*rows, strict=True), strict=True):
        if width := max(map(len, cells)):
            padded = [cell.ljust(max(width, len(head))) for cell in (head, *cells)]
            columns.append(list(map(styled_status, padded)) if head == "STATUS" else padded)
    click.echo("\n".join("  ".join(row).rstrip() for row in zip(*columns, strict=True)))
