"""`refold spec`: hold the interview, then work until the seed is verifiably met."""

import getpass
import sys
from pathlib import Path
from typing import Any

import click
from msgspec.structs import replace

from refold.actors.handle import RunHandle
from refold.actors.runtime import Runtime
from refold.cli.commands.lineage import print_lineage, standing, story
from refold.cli.commands.run import CLOSE_SECONDS
from refold.cli.errors import CheckFailed
from refold.cli.items import item_lines
from refold.cli.lookup import load_agent, short
from refold.cli.options import account_option, json_option, log_option
from refold.cli.output import safe, spending
from refold.events.definitions import Stop
from refold.events.errors import InvalidInput
from refold.ouroboros import Criterion, Lineage, Ouroboros, Seed, lineage_of, load_seed
from refold.ouroboros.seed import digest, split_command
from refold.projections.results import RunResult
from refold.projections.state import PendingItem
from refold.store.opening import printable

REFRESH_SECONDS = 0.5


@click.command()
@click.argument("goal", required=False)
@click.option("--model", required=True, metavar="PROVIDER:MODEL", help="It interviews and judges.")
@click.option("--agent", "target", metavar="MODULE:AGENT", help="The worker, with your tools.")
@click.option("--seed", "seed_path", metavar="FILE", help="Skip the interview: TOML or JSON.")
@click.option("--check", "commands", metavar="COMMAND", multiple=True, help="It must exit with 0.")
@click.option("--context", default="", metavar="TEXT", help="What the work is to build on.")
@click.option("--judge", metavar="PROVIDER:MODEL", help="Another model to judge.")
@click.option("--voter", "voters", metavar="PROVIDER:MODEL", multiple=True, help="Two or more.")
@click.option("--consensus", is_flag=True, help="Put every pass to the vote.")
@click.option("--max-rounds", type=int, default=5, show_default=True, help="Of questions.")
@click.option("--force", is_flag=True, help="Go on even if the goal stays ambiguous.")
@click.option("--max-evolutions", type=int, default=3, show_default=True)
@click.option("--tokens", type=click.IntRange(1), metavar="N", help="The whole loop's budget.")
@click.option("--run-id", metavar="NAME", help="Name the loop. The same name again joins it.")
@log_option
@account_option
@json_option
def command(
    goal: str | None,
    target: str | None,
    seed_path: str | None,
    commands: tuple[str, ...],
    tokens: int | None,
    run_id: str | None,
    location: str,
    account: str | None,
    as_json: bool,
    **options: Any,
) -> None:
    """Turn a goal into a specification, and work until it is verifiably met.

    Checks run in the current directory. The same command again resumes a loop that was cut off or
    that waits. The answer goes to stdout, and all else to stderr. Only a verified pass exits 0.
    """
    if (goal is None) == (seed_path is None):
        raise click.UsageError("Give either a GOAL or a --seed.")
    request: str | Seed = load_seed(seed_path) if seed_path is not None else goal or ""
    criteria = [*map(_criterion, commands)]
    worker = load_agent(target) if target else None
    # Opening a runtime resumes every run of its agents, so each task has an agent of its own.
    task = digest([request, target, commands, tokens, run_id, account, options, str(Path.cwd())])
    loop = Ouroboros(
        worker=worker,
        criteria=criteria,
        stop=Stop(tokens=tokens),
        name=f"spec-{task[:12]}",
        **options,
    )
    loop.beginning(request)  # so that a bad request leaves no log behind
    seeded = request.acceptance_criteria if isinstance(request, Seed) else ()
    if loop.terms.worker_has_tools and any(each.is_checked for each in (*criteria, *seeded)):
        _keep_hidden(seed_path, "move it out of this folder")
        _keep_hidden(location, "give a --log outside this folder, such as ../agent.log")
    with Runtime(location, close_timeout=CLOSE_SECONDS) as runtime:
        earlier = runtime.log.runs(agent=loop.name, newest_first=True, limit=1)
        unfinished = [run.run_id for run in earlier if run.status in ("running", "waiting")]
        name = unfinished[0] if unfinished else run_id
        handle = loop.start(runtime, request, run_id=name, account=account)
        click.echo(f"{'resuming ' * bool(unfinished)}run {short(handle.run_id)}", err=True)
        result, lineage = _attend(runtime, handle)
    _report(result, lineage, as_json)


def _criterion(line: str) -> Criterion:
    if not (arguments := split_command(line)):
        raise click.UsageError("A --check cannot be empty.")
    description = "The work passes a check that the user runs on it."
    return replace(Criterion(description, timeout_seconds=600), verify_command=arguments)


def _keep_hidden(place: str | None, advice: str) -> None:
    """A worker that looks round its folder would read the checks, and could rewrite them."""
    if place and "://" not in place and Path(place).resolve().is_relative_to(Path.cwd()):
        raise InvalidInput(f"the worker could read the checks in {printable(place)}: {advice}")


def _attend(runtime: Runtime, handle: RunHandle) -> tuple[RunResult, Lineage]:
    """Show what happens and put its questions, until the loop ends or nobody can answer."""
    shown, size, lineage = 0, -1, Lineage()
    while True:
        try:
            result = handle.wait(REFRESH_SECONDS)
        except TimeoutError:
            result = None
        if size != (size := runtime.log.size()):
            lineage = lineage_of(runtime.log, handle.run_id) or lineage
            for line in list(story(lineage))[shown:]:
                click.echo(line, err=True)
                shown += 1
        if result and not (result.pending and _decide(runtime, result.pending[0])):
            return result, lineage


def _decide(runtime: Runtime, item: PendingItem) -> bool:
    """Whether the person at the terminal has decided on it. Piped text is no one's approval."""
    if not sys.stdin.isatty() or item.kind not in ("question", "approval"):
        return False
    by = getpass.getuser()
    if item.kind == "question":
        click.secho(safe(item.reason), bold=True, err=True)
        while True:
            answer = _read(f"{safe(' | '.join(item.options))}> ")
            if not item.options or answer in item.options:
                break
        if answer:
            runtime.answer(item.id, answer, by=by)
        else:
            runtime.reject(item.id, by=by, reason="no answer")
    else:
        click.echo("\n".join(item_lines(item)), err=True)
        approved = _read("Run it? [y/N] ").lower() in ("y", "yes")
        (runtime.approve if approved else runtime.reject)(item.id, by=by)
    return True


def _read(prompt: str) -> str:
    click.echo(prompt, nl=False, err=True)
    if not (line := sys.stdin.readline()):
        raise click.Abort
    return line.strip()


def _report(result: RunResult, lineage: Lineage, as_json: bool) -> None:
    if as_json:
        print_lineage(result.run_id, lineage)
    elif lineage.stop == "chat":
        click.echo(safe(lineage.detail))
    elif lineage.best and lineage.best.execution and not result.pending:
        click.echo(safe(lineage.best.execution.output))
    if result.pending:
        for item in result.pending:
            click.echo("\n".join(item_lines(item)), err=True)
        raise CheckFailed("the loop waits: decide on this, and give the same command again")
    if lineage.stop != "chat":
        click.echo(standing(lineage), err=True)
        click.echo(spending(result.steps, result.usage, result.cost), err=True)
    if not lineage.passed:
        raise CheckFailed
