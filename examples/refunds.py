"""A refund on a bad day, and the replay record that explains it.

    python examples/refunds.py [LOG]

It needs no key: the models are scripted, and the bank and the mail server are lists. The first
model is overloaded, so the run retries and then falls back. A person approves the refund. The
bank pays but its answer is lost, so a reconciler asks it. The final answer needs one repair.
"""

import sys
import tempfile
from dataclasses import dataclass, field, replace
from pathlib import Path

from refold import (
    NOT_DONE,
    Agent,
    Case,
    Delivery,
    ModelError,
    Price,
    Prompt,
    Request,
    Retry,
    Runtime,
    Settings,
    ToolContext,
    UnknownOutcome,
    Usage,
    sender,
    tool,
)
from refold.cli import main as refold
from refold.testing import Call, FunctionModel, Reply, ScriptedModel


@dataclass
class Bank:
    payments: dict[str, int] = field(default_factory=dict)

    def pay(self, key: str, cents: int) -> None:
        self.payments[key] = cents
        raise TimeoutError("the bank did not answer")


@dataclass
class Balance:
    refunded: int = 0


class Order(Case[Balance, int]):
    """How much of an order has been refunded, in cents."""

    KEY = "order"
    VERSION = "2"

    @classmethod
    def apply(cls, value: Balance, update: int) -> Balance:
        return replace(value, refunded=value.refunded + update)


@tool(effect="read", case=(Order, "order"))
def lookup(ctx: ToolContext[Bank], order: str) -> dict[str, int]:
    """Find what was paid for an order, and how much of it was refunded."""
    return {"paid": 4200, "refunded": ctx.case.value.refunded}


@tool(risk="external_regulated", approval=lambda cents: cents > 1000, case=(Order, "order"))
def refund(ctx: ToolContext[Bank], order: str, cents: int) -> str:
    """Pay money back."""
    try:
        ctx.deps.pay(ctx.idempotency_key, cents)
    except TimeoutError as error:
        raise UnknownOutcome(str(error)) from error
    return book(ctx, order, cents)


@refund.reconciler
def ask_the_bank(ctx: ToolContext[Bank], order: str, cents: int) -> object:
    return book(ctx, order, cents) if ctx.idempotency_key in ctx.deps.payments else NOT_DONE


def book(ctx: ToolContext[Bank], order: str, cents: int) -> str:
    """The change to the order and the email both commit with the call's result."""
    ctx.case.update(cents)
    ctx.enqueue("email", {"subject": f"Your refund for order {order}", "cents": cents})
    return f"Refunded {cents} cents."


@tool(risk="destructive")
def delete_order(order: str) -> str:
    """Delete an order and its history."""
    return f"Deleted {order}."


mailbox: list[object] = []


@sender("email")
def email(message: Delivery) -> None:
    mailbox.append(message.payload)


@dataclass
class Resolution:
    refunded_cents: int
    message: str


SCRIPT = [
    Reply(calls=[Call("lookup", {"order": "A7"})], usage=Usage(310, 18)),
    Reply(
        "It arrived broken, so I will refund it in full.",
        [Call("refund", {"order": "A7", "cents": 4200}), Call("delete_order", {"order": "A7"})],
        Usage(350, 52),
    ),
    Reply('{"refunded_cents": "all of it", "message": "Refunded."}', usage=Usage(440, 16)),
    Reply('{"refunded_cents": 4200, "message": "Refunded in full."}', usage=Usage(490, 17)),
]


def large_model(request: Request) -> Reply:
    if request.iteration == 0:
        raise ModelError("too many requests", code="overloaded", passing=True)
    return SCRIPT[request.iteration]


support = Agent(
    "support",
    model=FunctionModel(large_model, name="scripted:large"),
    fallbacks=[ScriptedModel(SCRIPT, name="scripted:small")],
    retry=Retry(attempts=2, base_delay=0.05),
    prompt=Prompt("Look an order up before you refund it.", name="refunds", version="3"),
    tools=[lookup, refund, delete_order],
    forbid=["destructive"],
    output=Resolution,
    settings=Settings(temperature=0),
    prices={
        "scripted:large": Price(input=3, output=15),
        "scripted:small": Price(input=1, output=5),
    },
    version="7",
)


def handle_ticket(log: Path | str, bank: Bank) -> Resolution:
    with Runtime(log, agents=[support], senders=[email], deps=bank) as rt:
        ticket = "Order A7 arrived broken."
        result = rt.run(
            support, ticket, run_id="ticket-42", thread="customer-9", account="acme", effort="high"
        )
        for item in result.pending:  # days may pass, and any process may decide
            rt.approve(item.id, by="duty-manager")
        resolution: Resolution = rt.get(result.run_id).wait().output
    return resolution  # closing the runtime has sent what was due in the outbox


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        log = sys.argv[1] if sys.argv[1:] else f"{folder}/agent.log"
        print(handle_ticket(log, Bank()), end="\n\n")
        refold(["record", "ticket-42", "--account", "acme", "--log", log])
