"""`refold import`: conversations from elsewhere, as threads."""

import asyncio
import os
import shutil
from contextlib import ExitStack, closing, suppress
from itertools import count
from tempfile import TemporaryFile
from typing import IO

import click

from refold.actors.inputs import check_name
from refold.cli.options import account_option, json_option, log_option
from refold.cli.output import counted, print_json, progress
from refold.projections.log import open_log
from refold.store.interface import StoreError
from refold.store.opening import open_store


@click.command()
@click.argument("file", type=click.File("rb"))
@log_option
@account_option
@json_option
def command(file: IO[bytes], location: str, account: str | None, as_json: bool) -> None:
    """Import conversations in OpenAI's chat format.

    FILE, or - for stdin, holds JSON Lines or a JSON array of {"id", "messages", "tools"}. Each
    conversation becomes a thread. Nothing is written unless every line is good, and importing
    again adds only what is new.
    """
    from refold.cli.importing import Import

    if account is not None:
        check_name("an account", account)
    with ExitStack() as stack:
        if not file.seekable():
            shutil.copyfileobj(file, file := stack.enter_context(TemporaryFile()))
        size = file.seek(0, os.SEEK_END)
        file.seek(0)
        job, log = Import(file, account), None
        with suppress(StoreError):  # if it is there but unusable, creating it says why
            log = stack.enter_context(open_log(location))
        with progress("Checking") as show:
            job.check(log, lambda: show(file.tell(), size))
        if log is None:
            stack.enter_context(closing(open_store(location, create=True)))
            log = stack.enter_context(open_log(location))
        report, done = job.report, count(1)
        new = report.conversations - report.unchanged - report.erased
        with progress("Importing") as show:
            asyncio.run(job.run(location, log, lambda: show(next(done), new)))
    if as_json:
        print_json(report)
    else:
        held = f" The log already held {report.unchanged:,}." if report.unchanged else ""
        if report.erased:
            held += f" Left out {report.erased:,} that it has erased."
        runs = counted(report.runs, "run")
        click.echo(f"Imported {counted(new, 'conversation')} as {runs}.{held}")
