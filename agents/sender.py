"""Senders: the functions that deliver what tools put in the outbox."""

from collections.abc import Callable, Iterable
from typing import Any, TypeVar

from refold.agents.pool import Callback
from refold.events.errors import InvalidInput, RefoldError
from refold.projections.outbox import Delivery

F = TypeVar("F", bound=Callable[[Delivery], Any])


class Undelivered(RefoldError):
    """Raise this from a sender if the message certainly did not arrive. It is sent again later."""


class Refused(RefoldError):
    """Raise this from a sender or its reconciler if the destination will never take the message."""


class Sender:
    def __init__(
        self,
        destination: str,
        function: Callable[[Delivery], Any],
        timeout: float,
        deduplicated: bool,
    ) -> None:
        self.destination, self.timeout, self.deduplicated = destination, timeout, deduplicated
        self.send = Callback(function)
        self.reconcile: Callback | None = None

    def reconciler(self, function: F) -> F:
        """Register what asks the destination about a message whose outcome is unknown.

        It returns True if the message arrived, or `NOT_DONE` if it never will. Otherwise it is
        asked again later.
        """
        self.reconcile = Callback(function)
        return function


def sender(
    destination: str, *, timeout: float = 30, deduplicated: bool = False
) -> Callable[[Callable[[Delivery], Any]], Sender]:
    """Make a sync or async function the sender of a destination.

    Returning means delivered. A timeout, a crash, or any exception but `Undelivered` and `Refused`
    means that nobody knows, and then the message is sent again only if the destination is
    `deduplicated`: it ignores an `idempotency_key` that it has seen.
    """
    if not isinstance(destination, str) or not destination or len(ascii(destination)) > 150:
        raise InvalidInput('a sender needs the short name of its destination: @sender("email")')
    return lambda function: Sender(destination, function, timeout, deduplicated)


def by_destination(senders: Iterable[Sender]) -> dict[str, Sender]:
    found: dict[str, Sender] = {}
    for each in senders:
        if not isinstance(each, Sender):
            raise InvalidInput(f"{each!r} is not a sender: declare it with @sender(...)")
        if found.setdefault(each.destination, each) is not each:
            raise InvalidInput(f"two senders have the destination {each.destination!r}")
    return found
