"""Watching a runtime's runs as they commit, for tracing and the like."""

from collections.abc import Sequence
from typing import Protocol

from refold.events.ids import RunId
from refold.events.run import Event
from refold.projections.state import RunState


class Observer(Protocol):
    """Called on the runtime's loop, with the run's context variables. It must be quick, and
    must not keep or change the state. If it raises, that is logged and the run goes on."""

    def committed(self, state: RunState, events: Sequence[Event], time: int) -> None:
        """This process appended these events, and `state` is the run just after them.

        What one run leaves in another's stream, such as a sub-agent's start, does not come here.
        """

    def entering(self, run_id: RunId, step: int, call: int | None) -> None:
        """The current task is about to make a tool call or, with no `call`, the model call."""

    def left(self, run_id: RunId) -> None:
        """The run has no actor in this process any more, for whatever reason."""
