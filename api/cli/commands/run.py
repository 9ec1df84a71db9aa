"""`refold run`: run an agent, and stream what it says."""

import sys
from collections.abc import Iterable
from typing import get_args

import click

from refold.actors.following import Chunk
from refold.actors.runtime import Runtime
from refold.cli.errors import CheckFailed
from refold.cli.items import item_lines
from refold.cli.lookup import find_run, load_agent, short
from refold.cli.options import account_option, json_option, log_option
from refold.cli.output import fields, one_line, print_json, safe, spending, styled_status
from refold.events import run as ev
from refold.events.definitions import Effort
from refold.events.messages import ToolCall, text_of
from refold.events.requests import TextDelta
from refold.projections.log import open_log

CLOSE_SECONDS = 10
"""After Ctrl-C, a call in flight has half of this to bring its result."""


@click.command()
@click.argument("target", metavar="MODULE:AGENT")
@click.argument("prompt", required=False)
@click.option("--thread", metavar="NAME", help="Take a turn in this thread, with its history.")
@click.option("--run-id", metavar="NAME", help="Name the run. The same name again joins it.")
@click.option("--effort", type=click.Choice(get_args(Effort)), default="medium")
@log_option
@account_option
@json_option
def command(
    target: str,
    prompt: str | None,
    thread: str | None,
    run_id: str | None,
    effort: Effort,
    location: str,
    account: str | None,
    as_json: bool,
) -> None:
    """Run an agent until it finishes or waits for a person.

    Its text goes to stdout, and all else to stderr. MODULE is found in the current directory.
    A PROMPT of - is read from stdin. Without a PROMPT, go on with the run that --run-id names.
    """
    if prompt is None and run_id is None:
        raise click.UsageError("Give a PROMPT, or the --run-id of a run to go on with.")
    agent = load_agent(target)
    if prompt == "-":
        prompt = sys.stdin.read()
    elif prompt is None:
        with open_log(location, account=account) as log:
            run_id = str(find_run(log, str(run_id)))
    with Runtime(location, [agent], close_timeout=CLOSE_SECONDS) as runtime:
        if prompt is None:
            handle = runtime.get(str(run_id), account=account)
        else:
            handle = runtime.start(
                agent, prompt, run_id=run_id, thread=thread, account=account, effort=effort
            )
        if not as_json:
            _narrate(handle.stream())
        result = handle.wait()
    if as_json:
        pending = [fields(item) for item in result.pending]
        print_json(fields(result) | {"usage": fields(result.usage), "pending": pending})
    else:
        used = spending(result.steps, result.usage, result.cost)
        click.echo(f"run {short(result.run_id)} {styled_status(result.status)}: {used}", err=True)
        for item in result.pending:
            click.echo("\n".join(item_lines(item)), err=True)
    if result.status in ("aborted", "failed"):
        raise CheckFailed(str(result.reason))


def _narrate(chunks: Iterable[Chunk]) -> None:
    mid_line = False
    for chunk in chunks:
        event = chunk.event
        if isinstance(event, TextDelta):
            click.echo(safe(event.delta), nl=False)
            mid_line = not event.delta.endswith("\n")
        elif isinstance(event, ev.Event):
            if mid_line and isinstance(event, ev.ModelReplied | ev.ModelFailed | ev.StepRetried):
                click.echo()
                mid_line = False
            for note in _notes(event):
                click.secho(one_line(note, 160), dim=True, err=True)


def _notes(event: ev.Event) -> list[str]:
    match event:
        case ev.ModelReplied(parts=parts):
            return [f"→ {p.name} {p.arguments}" for p in parts if isinstance(p, ToolCall)]
        case ev.ToolFinished(content=content) | ev.ToolAnswered(content=content):
            return [f"← {text_of(content)}"]
        case ev.ModelFailed(attempt=attempt, message=message):
            return [f"attempt {attempt} failed: {message}"]
        case ev.Decided(choice=choice, by=by):
            return [f"{choice}, by {by}"]
        case ev.HandedOff(agent=agent):
            return [f"handed to {agent}"]
    return []
