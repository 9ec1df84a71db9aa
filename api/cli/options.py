"""Options that commands share. They arrive as `location`, `account` and `as_json`:

@click.command()
@click.argument("run")
@log_option
@account_option
@json_option
def command(run: str, location: str, account: str | None, as_json: bool) -> None:
    with open_log(location, account=account) as log:
        print_json(log.run(find_run(log, run)))
"""

import click

log_option = click.option(
    "--log",
    "location",
    metavar="PATH_OR_URL",
    envvar="REFOLD_LOG",
    default="agent.log",
    help="The log. Without this, $REFOLD_LOG, or else agent.log.",
)
account_option = click.option(
    "--account", metavar="NAME", help="Act as this account, and see nothing of any other."
)
json_option = click.option("--json", "as_json", is_flag=True, help="Print JSON, one object a line.")
limit_option = click.option(
    "--limit", type=click.IntRange(1, 2**62), metavar="N", help="Print at most so many."
)
