"""`refold erase`."""

import re
from datetime import UTC, datetime, timedelta

import click
from msgspec import UNSET
from msgspec.structs import asdict

from refold import audit
from refold.cli.lookup import find_run
from refold.cli.options import json_option, log_option
from refold.cli.output import counted, print_json, progress
from refold.events.errors import InvalidInput
from refold.projections.log import open_log

_UNITS = {"s": "seconds", "h": "hours", "d": "days", "w": "weeks"}


@click.command()
@click.option("--thread", metavar="NAME", help="A thread, with its sub-agents' runs and its forks.")
@click.option("--run", metavar="RUN", help="A run that has no thread.")
@click.option(
    "--older-than", "age", metavar="AGE", help="All that ended so long ago: 90d, 12h, 4w."
)
@click.option("--account", metavar="NAME", help="Alone, all that it has; else whose is meant.")
@click.option("--yes", is_flag=True, help="Do it. Without this, only say what would go.")
@click.option("--force", is_flag=True, help="Even effects in flight or with an unknown outcome.")
@log_option
@json_option
def command(
    thread: str | None,
    run: str | None,
    age: str | None,
    account: str | None,
    yes: bool,
    force: bool,
    location: str,
    as_json: bool,
) -> None:
    """Remove content for good. The erasure is recorded, and earlier anchors still verify.

    Backups and bundles that were made before it still have the content.
    """
    with open_log(location, account=account or None) as log, progress("reading") as report:
        erasure = audit.erase(
            log,
            thread=UNSET if thread is None else thread,
            account=UNSET if account is None else account,
            run_id=UNSET if run is None else find_run(log, run),
            before=UNSET if age is None else _ago(age),
            dry_run=not yes,
            force=force,
            progress=report,
        )
    if as_json:
        print_json({"erased": yes} | asdict(erasure))
    else:
        click.echo(_told(erasure, "erased" if yes else "would erase"))
    if not yes:
        raise InvalidInput("nothing was erased: add --yes")


def _ago(age: str) -> datetime:
    if not (match := re.fullmatch(r"\s*([0-9]{1,5})\s*([shdw])\s*", age.lower())):
        raise InvalidInput(f"an age is a number with s, h, d or w, such as 90d, not {age!r}")
    return datetime.now(UTC) - timedelta(**{_UNITS[match[2]]: int(match[1])})


def _told(erasure: audit.Erasure, verb: str) -> str:
    lines = [
        f"{verb} {counted(erasure.threads, 'thread')} ({counted(erasure.forks, 'fork')}),"
        f" {counted(erasure.runs, 'run')} ({erasure.unfinished:,} unfinished),"
        f" {counted(erasure.deliveries, 'outbox message')} and {counted(erasure.cases, 'case')}"
    ]
    if erasure.unknown or erasure.in_flight:
        lines.append(
            f"with {counted(erasure.unknown, 'unknown outcome')} and"
            f" {counted(erasure.in_flight, 'effect')} in flight, which a later run could repeat"
            " (only with --force)"
        )
    if erasure.kept:
        lines.append(f"kept {erasure.kept:,}, old but unfinished or the source of a kept fork")
    return "\n".join(lines)
