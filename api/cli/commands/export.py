"""`refold export`: a run's evidence, or conversations."""

import sys
from collections.abc import Iterable
from pathlib import Path

import click

from refold.actors.audit.places import check_outside_logs
from refold.audit import export_bundle
from refold.cli.conversations import conversation_of, conversations
from refold.cli.lookup import find_run
from refold.cli.options import account_option, json_option, log_option
from refold.cli.output import json_text, progress, write_file
from refold.events.errors import NotFound
from refold.projections.log import Log, open_log


@click.command()
@click.argument("run", required=False)
@click.option(
    "--format",
    "form",
    type=click.Choice(["openai"], case_sensitive=False),
    help="Write conversations in this format, one a line, and not a bundle.",
)
@click.option("--thread", metavar="NAME", help="With --format: only this thread.")
@click.option("--history", is_flag=True, help="In a bundle: also the runs that a replay needs.")
@click.option("--anchor", type=Path, metavar="FILE", help="Prove the bundle against this anchor.")
@click.option("-o", "--output", type=Path, metavar="FILE", help="Write here, and not to stdout.")
@log_option
@account_option
@json_option
def command(
    run: str | None,
    form: str | None,
    thread: str | None,
    history: bool,
    anchor: Path | None,
    output: Path | None,
    location: str,
    account: str | None,
    as_json: bool,
) -> None:
    """Export a run's evidence, or conversations.

    `export RUN` writes a bundle that can be verified without the log. `export --format openai`
    writes every thread, or one thread or run, as `import` reads it.
    Both are JSON, with or without --json.
    """
    if run is not None and thread is not None:
        raise click.UsageError("Give RUN or --thread, not both.")
    if run is None and form is None:
        raise click.UsageError("Give RUN for a bundle, or --format openai for conversations.")
    if (history or anchor) and form is not None:
        raise click.UsageError("--history and --anchor are for bundles, not for --format.")
    if output is not None:
        check_outside_logs(output)
    with open_log(location, account=account) as log:
        if run is not None and form is None:
            pieces: Iterable[bytes] = [_bundle(log, run, history, anchor)]
        else:
            pieces = _lines(log, run, thread)
        if output is None:
            sys.stdout.buffer.writelines(pieces)
        else:
            write_file(output, pieces)


def _bundle(log: Log, run: str, history: bool, anchor: Path | None) -> bytes:
    run_id, published = find_run(log, run), anchor.read_bytes() if anchor else None
    with progress("Exporting") as show:
        return export_bundle(log, run_id, history=history, anchor=published, progress=show)


def _lines(log: Log, run: str | None, thread: str | None) -> Iterable[bytes]:
    if run is not None:
        run_id = find_run(log, run)
        found = iter([conversation_of(log, str(run_id), [log.run(run_id)])])
    elif thread is not None and not log.runs(thread=thread, limit=1):
        raise NotFound(f"there is no thread {thread!r}")
    else:
        found = conversations(log, thread)
    return (json_text(conversation).encode() + b"\n" for conversation in found)
