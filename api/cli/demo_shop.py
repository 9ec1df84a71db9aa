"""The agent of `refold demo`. Run as a program, this is the worker that the demo kills."""

import sys
from collections.abc import Callable
from pathlib import Path

from refold import NOT_DONE, Agent, Runtime, ToolContext, tool
from refold.testing import Call, Reply, ScriptedModel

REQUEST = "My kettle arrived broken. Please refund order A7."
PROMPT = "You work for a shop. Look an order up, and then refund all of it, once. Be brief."
SCRIPT = [
    Reply(calls=[Call("lookup", {"order": "A7"})]),
    Reply(calls=[Call("refund", {"order": "A7", "cents": 4200})]),
    Reply("I have refunded $42.00 for order A7."),
]


class Bank:
    """It knows nothing of the log, and pays as often as it is asked to."""

    def __init__(self, ledger: Path) -> None:
        self._ledger = ledger

    def pay(self, run: str, reference: str, cents: int) -> None:
        with self._ledger.open("a") as ledger:
            print(run, reference, cents, file=ledger)

    def payments(self, run: str) -> list[tuple[str, int]]:
        lines = self._ledger.read_text().splitlines() if self._ledger.exists() else []
        entries = (line.split() for line in lines)
        return [(reference, int(cents)) for payer, reference, cents in entries if payer == run]


def support_agent(
    bank: Bank, model: str | None, after_paying: Callable[[ToolContext], None] | None = None
) -> Agent:
    @tool(effect="read")
    def lookup(order: str) -> dict[str, str | int]:
        """Find an order."""
        return {"order": order, "item": "kettle", "cents": 4200}

    @tool(approval=True)
    def refund(ctx: ToolContext, order: str, cents: int) -> str:
        """Refund an order."""
        bank.pay(str(ctx.run_id), ctx.idempotency_key, cents)
        if after_paying is not None:
            after_paying(ctx)
        return f"Paid {cents} cents."

    @refund.reconciler
    def ask_the_bank(ctx: ToolContext, order: str, cents: int) -> object:
        paid = ctx.idempotency_key in dict(bank.payments(str(ctx.run_id)))
        return f"Paid {cents} cents." if paid else NOT_DONE

    scripted = ScriptedModel(SCRIPT, "scripted")
    return Agent("refund-demo", model or scripted, PROMPT, [lookup, refund], max_iterations=8)


def work(location: str, ledger: str, run_id: str, model: str | None = None) -> None:
    """Say on stdout where the run stands. Stdin closes when the demo ends, however it does."""

    def linger(ctx: ToolContext) -> None:
        if str(ctx.run_id) == run_id:
            print("paid", flush=True)
            sys.stdin.read()

    agent = support_agent(Bank(Path(ledger)), model, linger)
    with Runtime(location, [agent]) as runtime:
        print(runtime.run(agent, REQUEST, run_id=run_id).status, flush=True)
        sys.stdin.read()


if __name__ == "__main__":
    work(*sys.argv[1:])
