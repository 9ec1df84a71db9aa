"""`refold diff`."""

import click

from refold import audit
from refold.cli.errors import CheckFailed
from refold.cli.lookup import find_run
from refold.cli.options import account_option, json_option, log_option
from refold.cli.output import one_line, print_json
from refold.projections.log import open_log


@click.command()
@click.argument("a")
@click.argument("b")
@click.option("--check", is_flag=True, help="Exit with 1 if they differ.")
@log_option
@account_option
@json_option
def command(a: str, b: str, check: bool, location: str, account: str | None, as_json: bool) -> None:
    """Show where two runs differ: in prompts, models, replies, calls, results and outcome."""
    with open_log(location, account=account) as log:
        found = audit.diff(log, find_run(log, a), find_run(log, b))
    if as_json:
        print_json(found)
    else:
        click.echo(f"- {found.a}\n+ {found.b}")
        for each in found.differences:
            place = "run" if each.step is None else f"step {each.step}"
            field, old, new = map(one_line, (each.field, each.a, each.b))
            click.echo(f"{place}: {field}\n  - {old}\n  + {new}")
        click.echo("no difference" if found.same else one_line(f"tools: {found.tools}"))
    if check and not found.same:
        raise CheckFailed
