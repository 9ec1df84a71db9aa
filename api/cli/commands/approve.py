"""`refold approve`: let a call run."""

from typing import Any

import click
import msgspec

from refold.cli.items import deciding, decision_options
from refold.events.errors import InvalidInput


@click.command()
@click.argument("item")
@click.option("--arguments", metavar="JSON", help="Run the call with these arguments instead.")
@decision_options
def command(
    item: str, arguments: str | None, by: str, location: str, account: str | None, as_json: bool
) -> None:
    """Let a call that waits for approval run.

    ITEM is an id from `refold pending`, or a run that has only ever had one item.
    """
    try:
        edited = None if arguments is None else msgspec.json.decode(arguments, type=dict[str, Any])
    except msgspec.DecodeError as error:
        raise InvalidInput(f"--arguments takes a JSON object: {error}") from None
    with deciding(item, "approved", by, location, account, as_json, edited) as (runtime, found):
        runtime.approve(found.id, by=by, arguments=edited, account=account)
