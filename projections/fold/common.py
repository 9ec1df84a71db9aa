"""The dispatch of events to their handlers, and the changes that several of them make."""

from collections.abc import Callable
from typing import Any, Protocol, TypeVar

from msgspec.structs import replace

from refold.events.definitions import Phase
from refold.events.ids import RunId
from refold.events.messages import Content, Message, Usage
from refold.events.run import Event, Update
from refold.projections.entries import result_message
from refold.projections.history import History
from refold.projections.keys import Trail, value_of, with_updates
from refold.projections.state import Recorded, RunState, RunSummary, moment
from refold.projections.steering import PendingScheduledActions

MAX_CRASHES = 4
"""A run is blocked once this many processes have died driving it, with no progress between."""

_ON_CHILDREN = ("sub_agent", "awaiting_tasks")


class Sources(Protocol):
    """What a run's events refer to in other streams."""

    def definition(self, digest: str) -> Recorded: ...

    def heritage(self, previous: RunId) -> tuple[History, dict[str, Trail]]:
        """The history and keys that a run left to its thread. The caller may change them."""

    def prefix(self, run_id: RunId, step: int) -> RunState | None:
        """A run just before one of its steps, if it is at hand. The caller may change it."""


E = TypeVar("E", bound=Event)
Handler = Callable[[RunState, E, Sources], None]
_handlers: dict[type[Event], Handler[Any]] = {}


def on(kind: type[E]) -> Callable[[Handler[E]], Handler[E]]:
    def register(handler: Handler[E]) -> Handler[E]:
        _handlers[kind] = handler
        return handler

    return register


def fold(state: RunState, event: Event, time: int, sources: Sources) -> None:
    state.updated_at = time
    _handlers[type(event)](state, event, sources)


def relist(state: RunState) -> None:
    """Refresh what the index shows.

    The events that one run leaves for another never call this, so that they can be appended
    without reading the stream.
    """
    start = state.start
    reason = str(state.reason or "") if state.finished else state.waiting_on or ""
    state.summary = RunSummary(
        state.id,
        start.agent,
        state.status,
        moment(state.started_at),
        moment(state.updated_at),
        start.thread,
        start.account,
        reason,
        state.steps,
        state.usage,
        state.cost,
        state.tools_used,
        state.prompts,
        start.parent.run_id if start.parent else None,
        state.origin.definition.imported,
        tuple(state.live_children) if state.waiting_on in _ON_CHILDREN and not state.items else (),
    )


def stir(state: RunState) -> None:
    """Something came from outside, so a waiting run has to be looked at again."""
    if state.status == "waiting":
        state.status, state.waiting_on = "running", None


def say(state: RunState, message: Message) -> None:
    state.messages.append(message)
    state.history.append(message)


def spend(state: RunState, model: str, usage: Usage | None) -> None:
    if usage is not None:
        state.usage += usage
        prices = state.agent.definition.prices
        if prices and model in prices:
            state.cost += prices[model].of(usage)


def wants_hooks(state: RunState, phase: Phase) -> bool:
    if phase in state.agent.definition.hooks:
        return True
    trail = state.trails.get(PendingScheduledActions.KEY)
    return trail is not None and any(
        action.phase == phase for action in value_of(PendingScheduledActions, trail)
    )


def enter_phase(state: RunState, phase: Phase, call: int | None = None) -> None:
    if wants_hooks(state, phase) and state.ending is None:
        state.hooks_due += ((phase, call),)


def change_step(state: RunState, **changes: Any) -> None:
    if state.step is not None:
        state.step = replace(state.step, **changes)


def change_call(state: RunState, index: int, **changes: Any) -> None:
    calls = state.calls
    state.calls = (*calls[:index], replace(calls[index], **changes), *calls[index + 1 :])


def write_keys(state: RunState, updates: tuple[Update, ...], call: int | None = None) -> None:
    state.trails = with_updates(state.trails, updates)
    if call is not None and len(state.calls) > 1:
        wrote = state.calls[call].wrote + tuple(update.key for update in updates)
        change_call(state, call, wrote=wrote)


def leave_case(state: RunState) -> None:
    state.case_turn, state.case_granted = None, False


def answer(state: RunState, content: Content, is_error: bool) -> None:
    """Give the next call its one result."""
    call = state.calls[state.answered]
    message = result_message(call.proposal, call.tool, content, is_error)
    say(state, message)
    change_call(state, call.index, status="answered", result=message.parts[0])
    state.answered += 1
    state.errors = state.errors + 1 if is_error else 0
    if state.case_turn and not state.in_doubt:  # an effect that may have happened keeps its case
        leave_case(state)
    enter_phase(state, "after_tool", call.index)
    if state.answered == len(state.calls):
        change_step(state, stage="over")
        enter_phase(state, "step_end")


def rest_later_calls(state: RunState) -> None:
    """The next call has to wait, so the reads that overlapped it will run again after it."""
    for call in state.calls[state.answered + 1 :]:
        if call.status == "running":
            change_call(state, call.index, status="ready")
