"""`refold settle`: say what became of an unknown outcome."""

import click
from msgspec import UNSET

from refold.cli.items import deciding, decision_options


@click.command()
@click.argument("item")
@click.option("--result", metavar="TEXT", help="It happened, with this result.")
@click.option("--error", metavar="TEXT", help="It failed, with this error.")
@click.option("--retry", is_flag=True, help="It did not happen: try it again.")
@decision_options
def command(
    item: str,
    result: str | None,
    error: str | None,
    retry: bool,
    by: str,
    location: str,
    account: str | None,
    as_json: bool,
) -> None:
    """Say what became of an unknown outcome.

    ITEM is an id from `refold pending`, or a run that has only ever had one item.
    """
    if (result is not None) + (error is not None) + retry != 1:
        raise click.UsageError("Give exactly one of --result, --error and --retry.")
    outcome = UNSET if result is None else result
    with deciding(item, "settled", by, location, account, as_json) as (runtime, found):
        runtime.settle(found.id, by=by, result=outcome, error=error, retry=retry, account=account)
