"""Mixed work, whose effects are written to files that outlive the process that made them.

A run handles one numbered ticket. It reads twice at once, books (idempotent), pays (once, and for
some tickets after an approval), ships (once) and answers. Paying sends two messages through the
outbox. Neighbouring tickets share a case, and some share a thread.
"""

import asyncio
import os
import random
import secrets
import time
from collections import defaultdict
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from refold import (
    NOT_DONE,
    Agent,
    AlreadyDecided,
    Case,
    Delivery,
    InvalidInput,
    PendingItem,
    Request,
    RunHandle,
    Runtime,
    ToolContext,
    sender,
    tool,
)
from refold.testing import Call, FunctionModel, Reply

PLAN = (("look", "peek"), ("book",), ("pay",), ("ship",), ())
DESTINATIONS = ("email", "webhook")
BOOKED, PAID = 1, 100
"""What each adds to its order."""
SETTLED = "settled"


class Order(Case[int, int]):
    KEY = "order"

    @staticmethod
    def apply(value: int, update: int) -> int:
        return value + update


def order_of(ticket: int) -> str:
    return f"order-{ticket // 3}"


def needs_approval(ticket: int) -> bool:
    return ticket % 4 == 0


@dataclass(frozen=True)
class Ledger:
    """A file for each kind of effect. A line is one `write`, so a kill cannot tear it."""

    folder: Path

    def add(self, kind: str, ticket: int, detail: str = "") -> str:
        descriptor = os.open(self.folder / kind, os.O_WRONLY | os.O_APPEND | os.O_CREAT, 0o600)
        try:
            os.write(descriptor, f"#{ticket} {detail}\n".encode())
        finally:
            os.close(descriptor)
        return detail

    def has(self, kind: str, ticket: int) -> bool:
        return f"#{ticket} " in self._text(kind)

    def read(self, kind: str) -> defaultdict[int, list[str]]:
        found = defaultdict(list)
        for line in self._text(kind).splitlines():
            ticket, _, detail = line.partition(" ")
            found[int(ticket[1:])].append(detail)
        return found

    def _text(self, kind: str) -> str:
        return path.read_text() if (path := self.folder / kind).exists() else ""


@dataclass(frozen=True)
class World:
    location: str
    ledger: Ledger
    pause: float = 0.004
    """The longest wait before and after an effect, which gives faults somewhere to land."""
    reconciles: bool = True
    """Whether an effect that is not in the ledger never will be. A frozen process may yet act."""

    def act(self, kind: str, ticket: int, detail: str | None = None) -> str:
        """Each attempt leaves a fresh token, so the log shows which attempt it kept."""
        time.sleep(random.uniform(0, self.pause))
        detail = self.ledger.add(kind, ticket, detail or secrets.token_hex(4))
        time.sleep(random.uniform(0, self.pause))
        return detail

    def agent(self) -> Agent:
        async def answer(request: Request) -> Reply:
            ticket = int(next(m for m in reversed(request.messages) if m.role == "user").text)
            token = self.ledger.add(f"model-{request.iteration}", ticket, secrets.token_hex(4))
            await asyncio.sleep(random.uniform(0, self.pause))
            arguments = {"ticket": ticket, "order": order_of(ticket)}
            return Reply(token, [Call(name, arguments) for name in PLAN[request.iteration]])

        return Agent("clerk", FunctionModel(answer), tools=list(self._tools()))

    def _tools(self) -> Iterator[object]:
        @tool(effect="read")
        def look(ticket: int, order: str) -> str:
            return self.act("look", ticket)

        @tool(effect="read")
        async def peek(ticket: int, order: str) -> str:
            return self.ledger.add("peek", ticket, secrets.token_hex(4))

        @tool(effect="idempotent", case=(Order, "order"))
        def book(ctx: ToolContext, ticket: int, order: str) -> str:
            ctx.case.update(BOOKED)
            return self.act("book", ticket, ctx.idempotency_key)

        @tool(approval=needs_approval, case=(Order, "order"))
        def pay(ctx: ToolContext, ticket: int, order: str) -> str:
            ctx.case.update(PAID)
            for destination in DESTINATIONS:
                ctx.enqueue(destination, {"ticket": ticket, "to": destination})
            return self.act("pay", ticket)

        @tool
        def ship(ticket: int, order: str) -> str:
            return self.act("ship", ticket)

        def ask_the_carrier(ctx: ToolContext, ticket: int, order: str) -> object:
            return SETTLED if self.ledger.has("ship", ticket) else NOT_DONE

        if self.reconciles:
            ship.reconciler(ask_the_carrier)
        yield from (look, peek, book, pay, ship)

    def runtime(self, agent: Agent, **options: int) -> Runtime:
        def send(message: Delivery) -> None:
            self.act(message.destination, message.payload["ticket"], message.idempotency_key)

        senders = [sender("email")(send), sender("webhook", deduplicated=True)(send)]
        return Runtime(self.location, [agent], senders=senders, **options)

    async def submit(self, rt: Runtime, agent: Agent, ticket: int) -> RunHandle:
        thread = f"thread-{ticket // 20}" if ticket % 5 == 0 else None
        handle = await rt.astart(agent, str(ticket), run_id=f"ticket-{ticket}", thread=thread)
        self.ledger.add("acknowledged", ticket)
        return handle

    async def decide(self, rt: Runtime, item: PendingItem) -> None:
        """Do what a careful person would, who can look at the ledger."""
        with suppress(AlreadyDecided):  # by another worker, or the approval has gone stale
            if item.kind == "approval":
                self.ledger.add("approved", item.arguments["ticket"])
                await rt.aapprove(item.id, by="proof")
            elif item.kind == "blocked" and "died" in item.reason:
                await rt.asettle(item.id, by="proof", retry=True)
            elif item.kind == "unknown_outcome" and self.reconciles:
                kind, ticket = item.arguments.get("to", item.tool), item.arguments["ticket"]
                happened = self.ledger.has(kind, ticket)
                verdict = {"result": SETTLED} if happened else {"retry": True}
                try:
                    await rt.asettle(item.id, by="proof", **verdict)
                except InvalidInput as error:  # then it is still listed, and is decided later
                    if "still running" not in str(error):
                        raise

    async def attend(self, rt: Runtime) -> None:
        await asyncio.gather(*(self.decide(rt, item) for item in await rt.log.apending()))

    async def finish(self, patience: float = 120) -> None:
        """With no more faults, bring all work to its end. The checks name whatever is left."""
        deadline = time.monotonic() + patience
        async with self.runtime(self.agent()) as rt:
            while unfinished(rt) and time.monotonic() < deadline:
                await self.attend(rt)
                await asyncio.sleep(0.02)


def unfinished(rt: Runtime) -> bool:
    """The log must not move meanwhile, or work could slip from one list to another."""
    log, size = rt.log, rt.log.size()
    runs = (log.runs(status=status, limit=1) for status in ("running", "waiting"))
    sends = (log.outbox(status=s, limit=1) for s in ("pending", "dispatching", "outcome_unknown"))
    return any(runs) or any(sends) or log.size() != size
