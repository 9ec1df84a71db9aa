"""`refold demo`: a refund that survives the death of its process, and is paid once."""

import subprocess
import sys
from collections.abc import Callable
from pathlib import Path
from tempfile import TemporaryDirectory

import click

from refold.actors.runtime import Runtime
from refold.cli import demo_shop as shop
from refold.cli.commands.graph import command as graph
from refold.cli.errors import CheckFailed
from refold.cli.lookup import own_state
from refold.cli.options import json_option
from refold.cli.output import counted, json_text, one_line, print_json
from refold.events.ids import RunId
from refold.events.run import Decided, OutcomeUnknown
from refold.projections.log import Log, open_log

Tell = Callable[[str, str, str], None]


@click.command()
@click.option("--model", metavar="NAME", help="A real model, such as openai:MODEL.")
@click.option("--log", "location", metavar="PATH_OR_URL", help="Keep the log here.")
@json_option
def command(model: str | None, location: str | None, as_json: bool) -> None:
    """Kill an agent in mid-payment, and see it pay just once.

    It needs no key, and leaves nothing behind unless it is given --log.
    """

    def tell(who: str, what: str, colour: str) -> None:
        if not as_json:
            click.echo(f"  {click.style(who.ljust(11), colour, bold=True)}{one_line(what)}")

    def heading(text: str) -> None:
        if not as_json:
            click.secho(f"\n{text}", bold=True)

    with TemporaryDirectory(prefix="refold-demo-") as folder:
        path, ledger = location or f"{folder}/agent.log", Path(folder, "ledger")
        run_id, bank = RunId.new(), shop.Bank(ledger)
        agent = shop.support_agent(bank, model)
        # Opening first refuses a bad log or model here, and not in the worker.
        with Runtime(path, [agent]):
            pass
        heading("A refund, killed in mid-payment")
        tell("model", model or "scripted, so no key is needed (--model takes a real one)", "blue")
        with Runtime(path) as runtime:
            _pay_and_die(runtime, [path, str(ledger), str(run_id), *filter(None, [model])], tell)

        heading("Another process opens the log")
        with Runtime(path, [agent]) as runtime:
            result = runtime.get(run_id).wait()
            _tell_recovery(runtime.log, run_id, tell)
        tell("agent", str(result.output or result.reason or "asks for more"), "green")

        heading("What the log shows")
        if not as_json:
            click.get_current_context().invoke(graph, run=str(run_id), location=path)
        with open_log(path) as log:
            verdict = log.verify()
        paid = [cents for _, cents in bank.payments(str(run_id))]

    heading("Checks")
    payments = f"{counted(len(paid), 'payment')} of ${sum(paid) / 100:.2f} in the bank's own ledger"
    sound = verdict.problem or f"all {counted(verdict.records, 'record')} match their hashes"
    tell("paid", payments, "green" if len(paid) == 1 else "red")
    tell("verified" if verdict.ok else "damaged", sound, "green" if verdict.ok else "red")
    if as_json:
        facts = {"payments": len(paid), "verified": verdict.ok, "scripted": model is None}
        print_json({"run_id": run_id, "status": result.status} | facts)
    elif location is None:
        click.echo("\nTo look round afterwards: refold demo --log agent.log, then refold runs")
    if len(paid) != 1 or not verdict.ok:
        raise CheckFailed


def _pay_and_die(runtime: Runtime, arguments: list[str], tell: Tell) -> None:
    """Have a worker start the run. Approve its refund from here, and kill it once it has paid."""
    program = [sys.executable, "-P", "-m", shop.__name__, *arguments]
    pipe, run_id = subprocess.PIPE, RunId(arguments[2])
    # In a session of its own, Ctrl-C does not reach it: it is killed below in any case.
    with subprocess.Popen(program, stdin=pipe, stdout=pipe, start_new_session=True) as worker:
        try:
            news = worker.stdout or iter(())
            tell("customer", shop.REQUEST, "cyan")
            if not next(iter(news), None):
                raise CheckFailed("the worker died before it was killed")
            state = own_state(runtime.log, run_id)
            if not state.items:
                why = state.text if state.status == "completed" else state.reason
                raise CheckFailed(f"the model asked for no refund: {why}")
            first, *others = (item.shown for item in state.items.values())
            tell("agent", f"asks to {first.tool} {json_text(first.arguments)}", "green")
            for item in others:
                runtime.reject(item.id, by="demo", reason="one refund is enough")
            runtime.approve(first.id, by="demo")
            tell("approval", "given from another process", "yellow")
            if not next(iter(news), None):
                raise CheckFailed("the worker died before it was killed")
            tell("bank", "pays, and the worker has not recorded it yet", "magenta")
        finally:
            worker.kill()
    tell("SIGKILL", f"the worker, process {worker.pid}, is dead", "red")


def _tell_recovery(log: Log, run_id: RunId, tell: Tell) -> None:
    for entry in log.events(run_id):
        match entry.event:
            case OutcomeUnknown():
                tell("refold", "the refund's outcome is unknown, so it is not repeated", "blue")
            case Decided(by="reconciler", content=content):
                answer = content or "nothing was paid"
                tell("reconciler", f"asks the bank, which says: {answer}", "magenta")
