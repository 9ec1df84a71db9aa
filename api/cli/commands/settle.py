"""`refold settle`: say what became of an unknown outcome."""

import click
import msgspec
from msgspec import UNSET

from refold.cli.items import deciding, decision_options
from refold.cli.lookup import load_agent
from refold.cli.output import one_line
from refold.events.errors import InvalidInput


@click.command()
@click.argument("item")
@click.option("--result", metavar="TEXT", help="It happened, with this result.")
@click.option("--error", metavar="TEXT", help="It failed, with this error.")
@click.option("--retry", is_flag=True, help="It did not happen: try it again.")
@click.option(
    "--case-update",
    "updates",
    metavar="JSON",
    multiple=True,
    help="With --result: an update that the tool would have made to its case.",
)
@click.option("--agent", metavar="MODULE:AGENT", help="The code that checks the case updates.")
@decision_options
def command(
    item: str,
    result: str | None,
    error: str | None,
    retry: bool,
    updates: tuple[str, ...],
    agent: str | None,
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
    if bool(updates) != (agent is not None):
        raise click.UsageError("--case-update and --agent go together.")
    try:
        case_updates = [msgspec.json.decode(update) for update in updates]
    except msgspec.DecodeError as problem:
        raise InvalidInput(f"--case-update takes JSON: {problem}") from None
    code = None if agent is None else load_agent(agent)
    with deciding(item, "settled", by, location, account, as_json) as (runtime, found):
        runtime.settle(
            found.id,
            by=by,
            result=UNSET if result is None else result,
            error=error,
            retry=retry,
            case_updates=case_updates,
            agent=code,
            account=account,
        )
    if found.case and result is not None and not updates:
        case = one_line(f"{found.case.workflow} {found.case.case_id}")
        click.echo(
            f"Warning: without --case-update, the case {case} does not show this effect,"
            " so a later call may repeat it.",
            err=True,
        )
