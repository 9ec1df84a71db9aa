"""`refold cancel`: abort a run."""

import click

from refold.actors.runtime import Runtime
from refold.cli.items import decision_options
from refold.cli.lookup import find_run, short
from refold.cli.output import print_json
from refold.projections.log import open_log


@click.command()
@click.argument("run")
@click.option("--reason", default="", help="Why. It is recorded.")
@decision_options
def command(
    run: str, reason: str, by: str, location: str, account: str | None, as_json: bool
) -> None:
    """Abort a run and its sub-agents, keeping what is done."""
    with open_log(location, account=account) as log:
        run_id = find_run(log, run)
        ended = log.run(run_id).status not in ("running", "waiting")
        if not ended:
            with Runtime(location) as runtime:
                runtime.get(run_id).cancel(reason, by=by)
        status = log.run(run_id).status
    if as_json:
        print_json({"run_id": run_id, "status": status})
    elif ended:
        click.echo(f"Run {short(run_id)} had already ended: {status}.")
    else:
        click.echo(f"Run {short(run_id)} is cancelled, and now {status}.")
