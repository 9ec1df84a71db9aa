"""`refold answer`: answer a tool's question."""

import click

from refold.cli.items import deciding, decision_options


@click.command()
@click.argument("item")
@click.argument("answer")
@decision_options
def command(
    item: str, answer: str, by: str, location: str, account: str | None, as_json: bool
) -> None:
    """Answer a tool's question.

    ITEM is an id from `refold pending`, or a run that has only ever had one item.
    """
    with deciding(item, "answered", by, location, account, as_json) as (runtime, found):
        runtime.answer(found.id, answer, by=by, account=account)
