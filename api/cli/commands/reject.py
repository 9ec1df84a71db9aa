"""`refold reject`: refuse a call or a question."""

import click

from refold.cli.items import deciding, decision_options


@click.command()
@click.argument("item")
@click.option("--reason", default="", help="Why. The model is told.")
@decision_options
def command(
    item: str, reason: str, by: str, location: str, account: str | None, as_json: bool
) -> None:
    """Refuse a call or a question.

    ITEM is an id from `refold pending`, or a run that has only ever had one item.
    """
    with deciding(item, "rejected", by, location, account, as_json) as (runtime, found):
        runtime.reject(found.id, by=by, reason=reason, account=account)
