"""The events of a delivery's stream: one message of the outbox, from queued to settled.

A delivery whose outcome is unknown is settled by `Decided` and `ReconcileFailed`, like a call.
Their `item` is the number of the attempt.
"""

from typing import Any, Literal
from uuid import UUID

from refold.events.ids import RunId, derive
from refold.events.run import Decision, Input

SendOutcome = Literal["delivered", "undelivered", "refused", "unknown"]


def delivery_id(run_id: RunId, step: int, call: int, number: int) -> UUID:
    """The stream's id and the idempotency key. `number` counts a call's messages from 0."""
    return derive("delivery", run_id, step, call, number)


class DeliveryQueued(Input, tag="delivery_queued", frozen=True):
    run_id: RunId
    step: int
    call: int
    number: int
    destination: str
    payload: Any
    account: str | None = None


class SendStarted(Decision, tag="send_started", frozen=True):
    attempt: int


class SendEnded(Input, tag="send_ended", frozen=True):
    attempt: int
    outcome: SendOutcome
    detail: str = ""
    deduplicated: bool = False
    """The sender declared that its destination ignores a repeated key."""
    reconciled: bool = False
    """The sender has a reconciler."""
