"""Holds a finished log against the ledger of what really happened."""

import argparse
import shutil
import sys
import tempfile
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping
from pathlib import Path

from proofs.world import (
    BOOKED,
    DESTINATIONS,
    PAID,
    PLAN,
    SETTLED,
    Order,
    World,
    needs_approval,
    order_of,
)
from refold import Log, Message, audit, open_log

TOOLS = [name for step in PLAN for name in step]
MODELS = [f"model-{step}" for step in range(len(PLAN))]
Effects = Mapping[str, Mapping[int, list[str]]]


def violations(world: World, *, frozen: bool = False) -> Iterator[str]:
    """A process that was `frozen` may make a harmless call late, after its successor's."""
    kinds = (*TOOLS, *MODELS, *DESTINATIONS, "acknowledged", "approved")
    effects = {kind: world.ledger.read(kind) for kind in kinds}
    known = {ticket for found in effects.values() for ticket in found}
    orders: Counter[str] = Counter()
    paid: set[int] = set()
    with open_log(world.location) as log:
        for run in log.runs():
            messages = log.messages(run.run_id)
            if run.status != "completed":
                yield f"P3: run {run.run_id} is {run.status}: {run.reason}"
                continue
            ticket = int(messages[0].text)
            known.discard(ticket)
            kept = _kept(messages)
            yield from _of_ticket(ticket, kept, effects, frozen)
            if kept["pay"] != SETTLED:  # a person's word stands for the result alone
                paid.add(ticket)
            orders[order_of(ticket)] += BOOKED + PAID * (ticket in paid)
        for ticket in known:
            yield f"P1: ticket {ticket} is in the ledger, but has no completed run"
        for order, total in orders.items():
            if (value := log.case(Order, order).value) != total:
                yield f"P4: {order} stands at {value}, and its calls add up to {total}"
        yield from _of_outbox(log, paid, effects)
        if not (verdict := audit.verify(log)).ok:
            yield f"P6: {verdict.problem}"
        yield from (f"P5: {failure}" for failure in audit.replay_all(log).failures)
    again = sum(len(each) - 1 for kind in (*MODELS, *TOOLS) for each in effects[kind].values())
    print(f"{len(effects['ship']):,} runs; {again:,} cut-off calls were made again")
    print(f"{len(effects['pay']) - len(paid):,} payments were in doubt and had happened")


def _kept(messages: list[Message]) -> dict[str, str]:
    replies = [message.text for message in messages if message.role == "assistant"]
    results = [message.text for message in messages if message.role == "tool"]
    return dict(zip([*MODELS, *TOOLS], [*replies, *results], strict=True))


def _of_ticket(ticket: int, kept: dict[str, str], effects: Effects, frozen: bool) -> Iterator[str]:
    for kind, token in kept.items():
        made = effects[kind].get(ticket, [])
        if kind in ("pay", "ship") and len(made) != 1:
            yield f"P2: {kind} happened {len(made)} times for ticket {ticket}"
        elif kind == "book" and len(set(made)) != 1:
            yield f"P2: ticket {ticket} was booked under {len(set(made))} idempotency keys"
        elif token != SETTLED and token not in (made if frozen else made[-1:]):
            yield f"P2: {kind} of ticket {ticket} is recorded as {token!r}, after attempts {made}"
    if needs_approval(ticket) and ticket not in effects["approved"]:
        yield f"ticket {ticket} was paid without an approval"


def _of_outbox(log: Log, paid: set[int], effects: Effects) -> Iterator[str]:
    for row in log.outbox():
        if row.status != "completed":
            yield f"the {row.destination} of {row.payload} is {row.status}: {row.detail}"
    for destination in DESTINATIONS:
        for ticket in paid | effects[destination].keys():
            keys = effects[destination].get(ticket, [])
            received = len(set(keys) if destination == "webhook" else keys)
            if received != (ticket in paid):
                yield f"P2: the {destination} of ticket {ticket} arrived {received} times"


def main(prove: Callable[[Path, int], Iterable[str]], doc: str, unit: str, size: int) -> None:
    """The command line of a proof. After a violation its folder is kept."""
    cli = argparse.ArgumentParser(description=doc)
    cli.add_argument("size", type=int, nargs="?", default=size, help=f"{unit} ({size:,})")
    cli.add_argument("--dir", help="where to work (the temporary folder)")
    options = cli.parse_args()
    if options.size < 1:
        cli.error("the size must be at least 1")
    folder = Path(tempfile.mkdtemp(prefix="refold-proof-", dir=options.dir)).resolve()
    if found := list(prove(folder, options.size)):
        print(*found[:30], sep="\n")
        sys.exit(f"{len(found):,} violations. The evidence is in {folder}.")
    shutil.rmtree(folder)
    print("No violation.")
