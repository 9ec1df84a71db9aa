"""`refold tail`: events as they commit."""

import sys
from collections.abc import Iterator
from functools import lru_cache
from uuid import UUID

import click

from refold.cli.entries import entry_line
from refold.cli.lookup import find_run
from refold.cli.options import account_option, json_option, log_option
from refold.cli.output import print_json
from refold.events.errors import NotFound
from refold.events.run import RunFinished
from refold.projections.log import Entry, Log, open_log

LAST_RECORDS = 10
LONGEST_FIELDS = 160


@click.command()
@click.argument("run", required=False)
@click.option(
    "--after",
    type=click.IntRange(0, 2**62),
    metavar="POSITION",
    help=f"Start after this position, and not with the last {LAST_RECORDS} records.",
)
@click.option(
    "--timeout",
    type=click.FloatRange(0, 1e9),
    metavar="SECONDS",
    help="Stop once the log has been quiet for so long. 0 does not wait at all.",
)
@log_option
@account_option
@json_option
def command(
    run: str | None,
    after: int | None,
    timeout: float | None,
    location: str,
    account: str | None,
    as_json: bool,
) -> None:
    """Print events as they commit, until Ctrl-C.

    Given a RUN, print its events from its start until it finishes.
    """
    with open_log(location) as log:
        scoped = log if account is None else log.for_account(account)
        if run is not None:
            entries = _of_run(log, find_run(scoped, run), after or 0, timeout)
        else:
            start = max(0, log.size() - LAST_RECORDS) if after is None else after
            entries = log.follow(start, timeout=timeout)
            entries = entries if account is None else _of_account(scoped, entries)
        for entry in entries:
            if as_json:
                print_json(entry)
                sys.stdout.flush()
            else:
                click.echo(entry_line(entry, LONGEST_FIELDS))


def _of_run(log: Log, run_id: UUID, after: int, timeout: float | None) -> Iterator[Entry]:
    size, past = log.size(), log.events(run_id)
    yield from (entry for entry in past if entry.position > after)
    if any(type(entry.event) is RunFinished for entry in past):
        return
    for entry in log.follow(max(size, past[-1].position, after), timeout=timeout):
        if entry.stream == run_id:
            yield entry
            if type(entry.event) is RunFinished:
                return


def _of_account(scoped: Log, entries: Iterator[Entry]) -> Iterator[Entry]:
    """The events of the account's runs, without those of the streams that runs share."""

    @lru_cache(4096)
    def is_own(stream: UUID) -> bool:
        try:
            return bool(scoped.run(stream))
        except NotFound:
            return False

    return (entry for entry in entries if is_own(entry.stream))
