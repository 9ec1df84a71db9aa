"""The events of the streams that runs share: definitions, queues of turns, and cases."""

from typing import Any

from refold.events.definitions import Definition
from refold.events.ids import RunId
from refold.events.run import Event


class AgentDefined(Event, tag="agent_defined", frozen=True):
    """The only event of its stream, which is named by the definition's digest."""

    definition: Definition


class TurnQueued(Event, tag="turn_queued", frozen=True):
    """A run asks for a thread or a case. The record's sequence number is its ticket."""

    run_id: RunId
    agent: str


class TurnEnded(Event, tag="turn_ended", frozen=True):
    ticket: int
    run_id: RunId
    taken: bool = True
    """False if the run left the queue before its turn came."""
    erased: bool = False
    """The thread's runs were erased, so whichever comes next inherits nothing."""


class CaseChanged(Event, tag="case_changed", frozen=True):
    """One revision of a case: the record's sequence number."""

    workflow: str
    case_id: str
    updates: tuple[Any, ...]
    run_id: RunId
    step: int
    call: int
    account: str | None = None
