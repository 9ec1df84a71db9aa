"""What becomes of an input: it is recorded, refused, or dropped as stale or already true."""

from typing import Any

from refold.events import run as ev
from refold.events.errors import AlreadyDecided, InvalidInput, NotFound
from refold.events.messages import text_of
from refold.projections.state import PendingItem, RunState, arguments_of

CallOutcome = ev.ToolFinished | ev.ToolDoubted | ev.QuestionAsked | ev.KeyConflict

_CHOICES: dict[str, tuple[ev.Choice, ...]] = {
    "approval": ("approve", "reject"),
    "question": ("answer", "reject"),
    "unknown_outcome": ("result", "error", "retry"),
    "blocked": ("retry", "error"),
}


def accept(state: RunState, event: ev.Input, now: int) -> ev.Input | None:
    """The event to record for an input, if any. Raises if it contradicts the log."""
    check = _CHECKS.get(type(event))
    return event if check is None else check(state, event, now)


def _restart(state: RunState, event: ev.RunStarted, now: int) -> None:
    first = state.start
    for name in ("account", "agent", "thread", "input", "fork"):
        if getattr(first, name) != getattr(event, name):
            detail = "" if name == "account" else f" with a different {name}"
            raise AlreadyDecided(f"the run id {state.id} is already in use{detail}")


def _cancel(state: RunState, event: ev.CancelRequested, now: int) -> ev.Input | None:
    return None if state.stop or state.ending else event


def _send(state: RunState, event: ev.MessageSent, now: int) -> ev.Input:
    if state.stop or state.ending:
        raise AlreadyDecided(f"run {state.id} has ended: start another run on its thread")
    return event


def _model_outcome(
    state: RunState, event: ev.ModelReplied | ev.ModelFailed, now: int
) -> ev.Input | None:
    step = state.step
    if step is None or step.intent is None:
        return None
    return event if (step.iteration, step.attempt) == (event.step, event.attempt) else None


def _call_outcome(state: RunState, event: CallOutcome, now: int) -> ev.Input | None:
    if event.step != state.steps - 1 or state.calls[event.call].attempt != event.attempt:
        return None
    call = state.calls[event.call]
    if type(event) is not ev.ToolFinished:
        return event if call.status == "running" and call.index == state.answered else None
    if call.status == "running" and call.index == state.answered:
        return event if call.overlaps_from == call.index else _conflict(state, event) or event
    for number, item in state.items.items():
        if item.call == call.index and item.shown.kind == "unknown_outcome":
            # The call outlived our patience, and its own word settles the doubt.
            choice: ev.Choice = "error" if event.is_error else "result"
            return ev.Decided(number, choice, "tool", event.content, event.changes)
    return None


def conflict_over(state: RunState, event: ev.ToolFinished, key: str) -> ev.KeyConflict | None:
    """The conflict with the first call that wrote a key unseen by this one, if any did."""
    for first in state.calls[state.calls[event.call].overlaps_from : event.call]:
        if key in first.wrote:
            return ev.KeyConflict(event.step, event.call, first.index, key, event.attempt)
    return None


def _conflict(state: RunState, event: ev.ToolFinished) -> ev.KeyConflict | None:
    updates = event.changes.updates if event.changes else ()
    conflicts = (conflict_over(state, event, each.key) for each in updates if each.exclusive)
    return next(filter(None, conflicts), None)


def is_repeat(earlier: ev.Decided | None, event: ev.Decided, name: str) -> bool:
    """Whether a decision was made before. Raises if a different one was."""
    if earlier is None:
        return False
    # Two rejections agree whatever their reasons; anything else must match to the letter.
    if event.choice == earlier.choice and (
        event.choice == "reject" or event.content == earlier.content
    ):
        return True
    raise AlreadyDecided(f"{name} was already decided: {earlier.choice}, by {earlier.by}")


def _decide(state: RunState, event: ev.Decided, now: int) -> ev.Input | None:
    name = f"{state.id}:{event.item}"
    if is_repeat(state.decisions.get(event.item), event, name):
        return None
    if not 0 < event.item <= state.items_opened:
        raise NotFound(f"there is no pending item {name}")
    item = state.items.get(event.item)
    expired = item and item.shown.kind == "approval" and item.due is not None and item.due <= now
    if item is None and state.caution == "restore" and not state.ending:
        raise AlreadyDecided(f"{name} was withdrawn, since the log was restored, or has expired")
    if item is None or expired:
        raise AlreadyDecided(f"{name} has expired, or its run has ended")
    check_choice(item.shown, event)
    if event.choice in ("retry", "approve", "answer") and (state.stop or state.ending):
        raise AlreadyDecided(f"the run of {name} has ended, so nothing more can run in it")
    return event


def check_choice(item: PendingItem, event: ev.Decided) -> None:
    choices, text = _CHOICES[item.kind], text_of(event.content)
    if event.choice not in choices:
        raise InvalidInput(f"{item.id} is of kind {item.kind}, and takes {' or '.join(choices)}")
    if event.choice == "answer" and item.options and text not in item.options:
        raise InvalidInput(f"the answer to {item.id} must be one of: {', '.join(item.options)}")
    if event.choice == "approve" and not isinstance(arguments_of(text), dict):
        raise InvalidInput("edited arguments must be a JSON object")


_CHECKS: dict[type, Any] = {
    ev.RunStarted: _restart,
    ev.CancelRequested: _cancel,
    ev.MessageSent: _send,
    ev.ModelReplied: _model_outcome,
    ev.ModelFailed: _model_outcome,
    ev.ToolFinished: _call_outcome,
    ev.ToolDoubted: _call_outcome,
    ev.QuestionAsked: _call_outcome,
    ev.KeyConflict: _call_outcome,
    ev.Decided: _decide,
}
