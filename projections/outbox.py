"""The fold of a delivery, and its index rows.

pending ──▶ dispatching ──▶ completed, failed, outcome_unknown, or pending again after a delay
outcome_unknown ──▶ completed, failed or pending, once a reconciler or a person knows which
"""

from collections.abc import Iterator
from datetime import datetime
from typing import Any, Literal, get_args
from uuid import UUID

from msgspec import Struct
from msgspec.structs import replace

from refold.events.errors import InvalidInput, NotFound
from refold.events.ids import RunId
from refold.events.messages import text_of
from refold.events.outbox import DeliveryQueued, SendEnded, SendStarted, delivery_id
from refold.events.run import Decided, Event, LogRestored, ReconcileFailed
from refold.projections.fold.items import next_reconcile
from refold.projections.index import Rows, facet, item_rows, stamp
from refold.projections.loading import Timeline, timeline_of
from refold.projections.queries import listed_in
from refold.projections.state import PendingItem, micros, moment
from refold.store.interface import Store

DeliveryStatus = Literal["pending", "dispatching", "completed", "failed", "outcome_unknown"]
MAX_ATTEMPTS = 5
RESTORED = "the log was restored from a backup, so this message may already have been sent"
_SETTLED_AS: dict[str, DeliveryStatus] = {
    "result": "completed",
    "error": "failed",
    "retry": "pending",
}


class Delivery(Struct, frozen=True):
    """A row of the outbox."""

    outbox_id: UUID
    run_id: RunId
    step: int
    call: int
    number: int
    account: str | None
    destination: str
    payload: Any
    created_at: datetime
    updated_at: datetime
    status: DeliveryStatus = "pending"
    attempt_count: int = 0
    next_attempt_at: datetime | None = None
    """When it is next sent or, if its outcome is unknown, next reconciled."""
    completed_at: datetime | None = None
    detail: str = ""
    """What the last attempt or settlement had to say."""
    reconciles: int = 0
    decisions: tuple[Decided, ...] = ()

    @property
    def idempotency_key(self) -> str:
        return str(self.outbox_id)

    @property
    def item(self) -> PendingItem | None:
        if self.status != "outcome_unknown":
            return None
        return PendingItem(
            f"{self.run_id}:{self.step}.{self.call}.{self.number}.{self.attempt_count}",
            "unknown_outcome",
            self.run_id,
            self.updated_at,
            self.account,
            self.detail,
            f"outbox:{self.destination}",
            self.payload,
        )

    @property
    def wake(self) -> tuple[str, int] | None:
        due = self.updated_at if self.status == "dispatching" else self.next_attempt_at
        return None if due is None else (outbox_queue(self.destination), micros(due))


def outbox_queue(destination: str) -> str:
    return f"!outbox:{destination}"


def begin_delivery(event: DeliveryQueued, time: int) -> Delivery:
    place, now = (event.run_id, event.step, event.call, event.number), moment(time)
    return Delivery(
        delivery_id(*place),
        *place,
        event.account,
        event.destination,
        event.payload,
        created_at=now,
        updated_at=now,
        next_attempt_at=now,
    )


def _after_send(row: Delivery, event: SendEnded, time: int) -> tuple[DeliveryStatus, int | None]:
    if event.outcome in ("delivered", "refused"):
        return "completed" if event.outcome == "delivered" else "failed", None
    if row.attempt_count < MAX_ATTEMPTS and (event.outcome == "undelivered" or event.deduplicated):
        return "pending", time + min(4 ** (row.attempt_count - 1), 60) * 1_000_000
    # After a repeat under the same key, "undelivered" says nothing of the attempts before it.
    certain = event.outcome == "undelivered" and not event.deduplicated
    return ("failed", None) if certain else ("outcome_unknown", time if event.reconciled else None)


def fold_delivery(row: Delivery, event: Event, time: int) -> Delivery:
    status: DeliveryStatus
    match event:
        case SendStarted(attempt):
            status, due = "dispatching", None
            row = replace(row, attempt_count=attempt, reconciles=0)
        case LogRestored() if row.status == "pending":  # as if an attempt had been cut off
            row = fold_delivery(row, SendStarted(row.attempt_count + 1), time)
            return replace(row, detail=RESTORED)
        case LogRestored() if row.completed_at is None:  # under a new id, so it is decided anew
            return replace(row, attempt_count=row.attempt_count + 1, detail=RESTORED)
        case SendEnded():
            status, due = _after_send(row, event, time)
            row = replace(row, detail=event.detail)
        case Decided():
            status = _SETTLED_AS[event.choice]
            due = time if status == "pending" else None
            row = replace(row, detail=text_of(event.content), decisions=(*row.decisions, event))
        case ReconcileFailed():
            due = next_reconcile(row.reconciles, time)
            following = None if due is None else moment(due)
            return replace(row, reconciles=row.reconciles + 1, next_attempt_at=following)
        case _:
            return row
    return replace(
        row,
        status=status,
        updated_at=moment(time),
        next_attempt_at=None if due is None else moment(due),
        completed_at=moment(time) if status in ("completed", "failed") else None,
    )


def fold_deliveries(timeline: Timeline) -> Delivery:
    """One delivery, from its whole stream or the start of it."""
    row = None
    for record, events in timeline:
        for event in events:
            if row is not None:
                row = fold_delivery(row, event, record.time)
            elif isinstance(event, DeliveryQueued):
                row = begin_delivery(event, record.time)
    if row is None:
        raise NotFound("there is no such delivery")
    return row


def _facets(account: str | None, destination: str | None, status: str | None) -> list[bytes]:
    shared = (("account", account), ("destination", destination), ("status", status))
    return [facet("outbox", *each) for each in shared if each[1] is not None]


def _place(row: Delivery) -> bytes:
    return stamp(micros(row.created_at)) + row.outbox_id.bytes


def delivery_rows(row: Delivery) -> Rows:
    facets = (facet("outbox"), *_facets(row.account, row.destination, row.status))
    rows = {b"l" + each + _place(row): b"" for each in facets}
    return rows | item_rows(row.item) if row.item else rows


def find_deliveries(
    store: Store,
    account: str | None,
    destination: str | None,
    status: DeliveryStatus | None,
    after: Delivery | None,
) -> Iterator[Delivery]:
    if status not in (None, *get_args(DeliveryStatus)):
        raise InvalidInput(f"a status is one of: {', '.join(get_args(DeliveryStatus))}")
    facets = _facets(account, destination, status) or [facet("outbox")]
    low = b"" if after is None else _place(after) + b"\0"
    for place in listed_in(store, facets, low, b"\xff", reverse=False):
        row = fold_deliveries(timeline_of(store.read(place[-16:])))
        if account in (None, row.account) and status in (None, row.status):
            yield row
