"""The courier takes due deliveries from the outbox to their senders, each under its own claim."""

import asyncio
from collections import Counter
from collections.abc import Awaitable, Callable
from contextlib import suppress
from contextvars import copy_context
from typing import Any
from uuid import UUID

from refold.actors.base import is_interruption
from refold.actors.decisions.delivering import accept_for_delivery, is_due, plan_delivery
from refold.actors.logs import log_failure
from refold.actors.recovery import set_aside
from refold.actors.services import Services
from refold.actors.settling import STILL_RUNNING
from refold.agents.pool import current_pool
from refold.agents.sender import Refused, Sender, Undelivered
from refold.agents.tool import NOT_DONE
from refold.events import codec
from refold.events.errors import AlreadyDecided, InvalidInput, NotFound
from refold.events.outbox import SendEnded, SendOutcome
from refold.events.run import Decided, Event, ReconcileFailed
from refold.events.values import describe
from refold.projections.index import changed_rows
from refold.projections.loading import timeline_of
from refold.projections.outbox import (
    RESTORED,
    Delivery,
    delivery_rows,
    fold_deliveries,
    fold_delivery,
    outbox_queue,
)
from refold.store.interface import Append, Claim, Conflict, DamagedLog, Erased, Held, StoreError

MAX_SENDING = 16
"""To each destination, so that one which hangs does not hold up the others."""


class Courier:
    def __init__(
        self, services: Services, senders: dict[str, Sender], nudge: Callable[[], None]
    ) -> None:
        self.tasks: dict[bytes, asyncio.Task[None]] = {}
        self._services, self._nudge = services, nudge
        self._senders = {outbox_queue(name): each for name, each in senders.items()}
        self._busy = Counter[str]()
        self._sending: set[bytes] = set()
        self._context = copy_context()
        self._context.run(current_pool.set, services.pool)
        services.destinations = senders.keys()

    async def poll(self) -> None:
        services, busy = self._services, self._busy
        if not (free := [queue for queue in self._senders if busy[queue] < MAX_SENDING]):
            return
        limit = len(free) * MAX_SENDING
        for queue, stream in await services.io.run(services.store.due, free, services.now(), limit):
            if stream not in self.tasks and busy[queue] < MAX_SENDING:
                busy[queue] += 1
                work = self._attend(stream, queue)
                self.tasks[stream] = services.loop.create_task(work, context=self._context.copy())

    async def settle(self, delivery: UUID, decision: Decided, account: str | None) -> None:
        _, row = await self._load(delivery.bytes)
        if account not in (None, row.account):
            raise NotFound("there is no such delivery")
        if decision.changes is not None:
            raise InvalidInput("a delivery has no case")
        # Only a claim can tell whether the attempt is still running in another process.
        undone = row.item and decision.item == row.attempt_count and decision.choice != "result"
        try:
            if undone and delivery.bytes in self._sending:
                raise Held(delivery.bytes, "")
            await self._record(delivery.bytes, decision, Claim.RELEASE if undone else Claim.GUEST)
        except Held:
            raise InvalidInput(
                f"the delivery cannot be settled as not done: {STILL_RUNNING}"
            ) from None
        self._nudge()

    async def _load(self, stream: bytes) -> tuple[int, Delivery]:
        records = await self._services.io.run(self._services.loader.checked, stream)
        return len(records), fold_deliveries(timeline_of(records))

    async def _record(self, stream: bytes, event: Event | None, claim: Claim) -> Delivery | None:
        """Commit an event and a claim. Returns the new row, unless the event was stale."""
        while True:
            seq, before = await self._load(stream)
            now, accepted = self._services.now(), event and accept_for_delivery(before, event)
            row = fold_delivery(before, accepted, now) if accepted else before
            body = codec.encode([accepted]) if accepted else b""
            rows = changed_rows(delivery_rows(before), delivery_rows(row))
            wake = (outbox_queue(row.destination), now) if claim is Claim.HOLD else row.wake
            with suppress(Conflict):
                await self._services.writer.append(
                    [Append(stream, seq, now, body, rows, claim, wake)]
                )
                return row if accepted or event is None else None

    async def _conclude(
        self, stream: bytes, event: Event | None, claim: Claim = Claim.RELEASE
    ) -> None:
        """Record what was learnt of the world, however long the log takes to accept it."""
        try:
            await _insist(lambda: self._record(stream, event, claim))
        except (AlreadyDecided, NotFound):  # a person has settled it meanwhile
            await _insist(lambda: self._record(stream, None, claim))

    async def _attend(self, stream: bytes, queue: str) -> None:
        try:
            await _insist(lambda: self._advance(stream, self._senders[queue]))
            self._nudge()
        except (Held, Erased):
            pass
        except Exception as error:
            log_failure("a delivery cannot go on", error)
            set_aside(self._services, stream, error)
        finally:
            del self.tasks[stream]
            self._busy[queue] -= 1

    async def _advance(self, stream: bytes, sender: Sender) -> None:
        _, row = await self._load(stream)
        now = self._services.now()
        if start := plan_delivery(row, now):
            started = await self._record(stream, start, Claim.HOLD)
            await self._conclude(stream, await self._send(sender, started) if started else None)
        elif row.status == "dispatching":  # refused as Held if its sender is still alive
            cut_off = "its process stopped before the outcome was recorded"
            ended = _ended(sender, row, "unknown", RESTORED if row.detail == RESTORED else cut_off)
            await self._conclude(stream, ended)
        elif row.status == "outcome_unknown" and is_due(row, now):
            await self._record(stream, None, Claim.HOLD)
            await self._conclude(stream, await _reconcile(sender, row))
        else:
            await self._conclude(stream, None)

    async def _send(self, sender: Sender, row: Delivery) -> SendEnded | None:
        sending = asyncio.ensure_future(_attempt(sender, row))
        self._sending.add(row.outbox_id.bytes)
        try:
            if not (await asyncio.wait([sending], timeout=sender.timeout))[0]:
                # The claim is kept until the call is really over, so that no reconciler can find
                # "not done" while the message may yet leave.
                late = f"timed out after {sender.timeout:g} s"
                ended = _ended(sender, row, "unknown", late)
                if sender.send.is_async:
                    sending.cancel()
                await self._conclude(row.outbox_id.bytes, ended, Claim.HOLD)
                await asyncio.wait([sending])
            return None if sending.cancelled() else sending.result()
        finally:
            self._sending.remove(row.outbox_id.bytes)
            sending.cancel()


async def _insist(work: Callable[[], Awaitable[object]]) -> None:
    """Try until the log takes it. A commit that raised may have landed, and left us the holder."""
    while True:
        try:
            await work()
            return
        except DamagedLog:
            raise
        except StoreError as error:
            log_failure("a commit failed and will be tried again", error)
            await asyncio.sleep(0.5)


def _ended(sender: Sender, row: Delivery, outcome: SendOutcome, detail: str) -> SendEnded:
    reconciled = sender.reconcile is not None
    return SendEnded(row.attempt_count, outcome, detail, sender.deduplicated, reconciled)


async def _outcome(call: Callable[[], Awaitable[Any]]) -> Any:
    """What user code returned, or what it raised."""
    try:
        return await call()
    except BaseException as error:
        if is_interruption(error):
            raise
        return error


async def _attempt(sender: Sender, row: Delivery) -> SendEnded:
    error = await _outcome(lambda: sender.send(row))
    if not isinstance(error, BaseException):
        return SendEnded(row.attempt_count, "delivered")
    if not isinstance(error, Undelivered | Refused):
        log_failure("a sender raised", error, row.run_id)
        return _ended(sender, row, "unknown", describe(error))
    outcome: SendOutcome = "refused" if isinstance(error, Refused) else "undelivered"
    return _ended(sender, row, outcome, describe(error))


async def _reconcile(sender: Sender, row: Delivery) -> Decided | ReconcileFailed:
    attempt, ask = row.attempt_count, sender.reconcile
    if ask is None:
        return ReconcileFailed(attempt, "the sender no longer has a reconciler")
    found = await _outcome(lambda: asyncio.wait_for(ask(row), sender.timeout))
    if found is True or found is NOT_DONE:
        return Decided(attempt, "result" if found is True else "retry", "reconciler")
    if isinstance(found, Refused):
        return Decided(attempt, "error", "reconciler", describe(found))
    failed = isinstance(found, BaseException)
    return ReconcileFailed(attempt, describe(found) if failed else "it cannot tell yet")
