"""The decisions about a delivery."""

from refold.actors.decisions.accepting import check_choice, is_repeat
from refold.events.errors import NotFound
from refold.events.outbox import SendEnded, SendStarted
from refold.events.run import Decided, Event, ReconcileFailed
from refold.projections.outbox import RESTORED, Delivery
from refold.projections.state import micros


def is_due(row: Delivery, now: int) -> bool:
    return row.next_attempt_at is not None and micros(row.next_attempt_at) <= now


def plan_delivery(row: Delivery, now: int) -> SendStarted | None:
    due = row.status == "pending" and is_due(row, now)
    return SendStarted(row.attempt_count + 1) if due else None


def accept_for_delivery(row: Delivery, event: Event) -> Event | None:
    """The event to record, if any. Raises if a decision contradicts the log."""
    item = row.item
    match event:
        case SendStarted(attempt):
            return event if row.status == "pending" and attempt == row.attempt_count + 1 else None
        case SendEnded(attempt) if attempt == row.attempt_count and row.status == "dispatching":
            return event
        case SendEnded(attempt, "delivered") if attempt == row.attempt_count and item:
            return Decided(attempt, "result", "sender")  # late, but its own word settles the doubt
        case ReconcileFailed(attempt) if attempt == row.attempt_count and item:
            return event
        case Decided(attempt):
            name = f"attempt {attempt} of the delivery {row.outbox_id}"
            if is_repeat(next((d for d in row.decisions if d.item == attempt), None), event, name):
                return None
            if item is None or attempt != row.attempt_count:
                since = f": {RESTORED}" if row.detail == RESTORED else ""
                raise NotFound(f"{name} does not wait to be settled{since}")
            check_choice(item, event)
            return event
    return None
