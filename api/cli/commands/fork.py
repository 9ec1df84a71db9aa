"""`refold fork`."""

import click

from refold.actors.catalog import family
from refold.actors.forking import ForkOptions
from refold.actors.runtime import Runtime
from refold.cli.errors import CheckFailed
from refold.cli.items import item_lines
from refold.cli.lookup import find_run, load_agent, short
from refold.cli.options import account_option, json_option, log_option
from refold.cli.output import fields, one_line, print_json, safe
from refold.events.errors import InvalidInput
from refold.projections.log import open_log

CLOSE_SECONDS = 10


@click.command()
@click.argument("run")
@click.option(
    "--at", type=int, required=True, metavar="STEP", help="Ask again from this step (from 0)."
)
@click.option("--prompt", metavar="TEXT", help="Another system prompt.")
@click.option("--model", metavar="NAME", help="Another model, such as openai:MODEL.")
@click.option(
    "--result",
    "results",
    metavar="TOOL=TEXT",
    multiple=True,
    help="Another result for a call of the step before, by its tool or its number.",
)
@click.option("--repeat", is_flag=True, help="Let effects happen again without asking.")
@click.option("--thread", metavar="NAME", help="A name for the fork's new thread.")
@click.option("--agent", "target", metavar="MODULE:AGENT", help="Run it here, and wait for it.")
@log_option
@account_option
@json_option
def command(
    run: str,
    at: int,
    prompt: str | None,
    model: str | None,
    results: tuple[str, ...],
    repeat: bool,
    thread: str | None,
    target: str | None,
    location: str,
    account: str | None,
    as_json: bool,
) -> None:
    """Start a run that shares RUN's steps before STEP, and goes its own way from there.

    Without --agent, the fork is left for any runtime that has the agent.
    """
    options = ForkOptions(prompt=prompt, model=model, repeat=repeat, thread=thread)
    options["results"] = _by_call(results)
    agents = [load_agent(target)] if target else []
    with open_log(location, account=account) as log:
        source = log.run(find_run(log, run))
    if agents and source.agent not in (each.name for each in family(agents[0])):
        raise InvalidInput(f"the run is of the agent {source.agent!r}, not {agents[0].name!r}")
    with Runtime(location, agents, close_timeout=CLOSE_SECONDS) as runtime:
        handle = runtime.get(source.run_id).fork(at, **options)
        result = handle.wait() if agents else None
        fork = runtime.log.run(handle.run_id)
    if as_json:
        shown = {"run_id": fork.run_id, "thread": fork.thread, "status": fork.status}
        print_json(shown | (fields(result) if result else {}))
    else:
        click.echo(one_line(f"fork {fork.run_id}: {fork.status} {fork.reason}"))
        click.echo(f"thread {one_line(fork.thread or '')}")
        if result and result.output is not None:
            click.echo(safe(str(result.output)))
        for item in result.pending if result else ():
            click.echo("\n".join(item_lines(item)))
        click.echo(f"compare: refold diff {short(source.run_id)} {short(fork.run_id)}", err=True)
    if result and result.status in ("aborted", "failed"):
        raise CheckFailed


def _by_call(results: tuple[str, ...]) -> dict[str | int, object]:
    found: dict[str | int, object] = {}
    for each in results:
        name, equals, text = each.partition("=")
        call = int(name) if name.isdecimal() else name.strip()
        if not equals or call in found:
            raise InvalidInput(f"--result takes TOOL=TEXT, once for each call, not {each!r}")
        found[call] = text
    return found
