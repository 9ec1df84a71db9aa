"""`refold pending`: what waits for a person."""

from collections.abc import Iterator
from itertools import islice

import click

from refold.cli.items import find_item, item_lines
from refold.cli.options import account_option, json_option, limit_option, log_option
from refold.cli.output import fields, print_json
from refold.events.errors import NotFound
from refold.projections.log import Log, open_log
from refold.projections.state import PendingItem

PAGE = 4096


@click.command()
@click.option("--after", metavar="ITEM", help="Go on from the last item of the page before.")
@limit_option
@log_option
@account_option
@json_option
def command(
    after: str | None, limit: int | None, location: str, account: str | None, as_json: bool
) -> None:
    """List what waits for a person, oldest first.

    Approvals, questions, unknown outcomes, and runs that cannot go on.
    """
    with open_log(location, account=account) as log:
        items = _all_items(log)
        if after is not None:
            _, last = find_item(log, after)
            if not any(item.id == last for item in items):
                raise NotFound(f"there is no pending item {last}")
        shown = 0
        for item in islice(items, limit):
            shown += 1
            if as_json:
                print_json(fields(item))
            else:
                click.echo("\n".join(item_lines(item)))
    if not (shown or as_json):
        click.echo("Nothing is pending.", err=True)


def _all_items(log: Log) -> Iterator[PendingItem]:
    page = log.pending(limit=PAGE)
    while page:
        yield from page
        page = log.pending(after=page[-1], limit=PAGE) if len(page) == PAGE else []
