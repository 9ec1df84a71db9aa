"""Folding model calls, their replies, and the compaction of history."""

from hashlib import sha256
from typing import Any

import msgspec

from refold.events import run as ev
from refold.events.messages import Message, Text
from refold.projections.compaction import SUMMARY_HEADING
from refold.projections.entries import reply_message
from refold.projections.fold.common import (
    Sources,
    change_step,
    enter_phase,
    on,
    say,
    spend,
    write_keys,
)
from refold.projections.keys import StateKey, Trail, update_of, value_of
from refold.projections.request import FRAMING_KEYS, next_frame, opening
from refold.projections.state import Boundary, Call, RunState, Step, arguments_of
from refold.projections.steering import (
    Clear,
    ContextMessageStore,
    Emitted,
    InferenceOverrideState,
    ToolFilterState,
)

LONGEST_CYCLE = 4
_USED_UP: tuple[tuple[type[StateKey[Any, Any]], object], ...] = (
    (ContextMessageStore, Emitted()),
    (InferenceOverrideState, Clear()),
    (ToolFilterState, Clear()),
)


def _use_up_framing(state: RunState) -> None:
    """Clear what was meant for one request, and forget the keys that this leaves empty."""
    for key, update in _USED_UP:
        if key.KEY in state.trails:
            write_keys(state, (update_of(key, update),))
            if value_of(key, state.trails[key.KEY]) == key.default():
                del state.trails[key.KEY]


@on(ev.StepStarted)
def _step_started(state: RunState, event: ev.StepStarted, sources: Sources) -> None:
    frame = next_frame(state)
    if event.rebased:
        state.history = state.history.rebased()
    state.history.frame = None if frame.after else opening(frame)
    if not FRAMING_KEYS.isdisjoint(state.trails):
        _use_up_framing(state)
    state.step = Step(event.step, frame, event)
    state.steps += 1
    state.calls, state.answered = (), 0
    state.prepared, state.driven = False, True


@on(ev.StepRetried)
def _step_retried(state: RunState, event: ev.StepRetried, sources: Sources) -> None:
    if state.step is not None and state.step.fallback != event.fallback:
        change_step(state, fallback=event.fallback, tries=0)
    change_step(state, intent=event, attempt=event.attempt)


@on(ev.ModelFailed)
def _model_failed(state: RunState, event: ev.ModelFailed, sources: Sources) -> None:
    if (step := state.step) is None:
        return
    change_step(
        state,
        intent=None,
        failure=event,
        failed_at=state.updated_at,
        failures=step.failures + 1,
        tries=step.tries + 1,
    )
    state.errors += 1
    if event.partial:
        say(state, Message("assistant", (Text(event.partial),), incomplete=True))


def _remember_calls(state: RunState, repeats: int) -> None:
    asked = [(call.proposal.name, arguments_of(call.arguments)) for call in state.calls]
    signature = sha256(msgspec.json.encode(asked, order="deterministic")).digest()
    state.recent = (*state.recent, signature)[-repeats * LONGEST_CYCLE :]


@on(ev.ModelReplied)
def _model_replied(state: RunState, event: ev.ModelReplied, sources: Sources) -> None:
    if (step := state.step) is None:
        return
    reply = reply_message(event)
    say(state, reply)
    spend(state, step.model, event.usage)
    state.errors -= step.failures
    state.crashes = 0
    change_step(state, intent=None, reply=reply, finish=event.finish, stage="replied")

    offered = state.agent.offered
    if step.frame is not state.agent.frame:
        offered = {schema.name: state.agent.tools[schema.name] for schema in step.frame.tools}
    calls = [
        Call(index, proposal, offered.get(proposal.name), proposal.arguments)
        for index, proposal in enumerate(reply.calls)
    ]
    state.calls = tuple(calls)

    stop = state.origin.definition.stop
    if stop is not None and stop.repeats and calls:
        _remember_calls(state, stop.repeats)
    enter_phase(state, "after_model")
    if not calls:
        enter_phase(state, "step_end")


@on(ev.OutputChecked)
def _output_checked(state: RunState, event: ev.OutputChecked, sources: Sources) -> None:
    if event.problem is None:
        change_step(state, stage="checked")
    elif state.repairs < state.budget.repairs:
        state.repairs += 1
        advice = f"That answer does not fit the schema: {event.problem}\nReply with the JSON alone."
        say(state, Message("user", (Text(advice),)))
        change_step(state, stage="over")
    else:
        state.stop = state.stop or ev.RunEnding(
            "failed", ev.Reason("invalid_output", event.problem)
        )


@on(ev.CompactionStarted)
def _compaction_started(state: RunState, event: ev.CompactionStarted, sources: Sources) -> None:
    state.compacting, state.compacted_at, state.driven = event.keep, state.steps, True


@on(ev.CompactionFailed)
def _compaction_failed(state: RunState, event: ev.CompactionFailed, sources: Sources) -> None:
    state.compacting = None
    spend(state, state.agent.frame.models[0], event.usage)


@on(ev.Compacted)
def _compacted(state: RunState, event: ev.Compacted, sources: Sources) -> None:
    keep, state.compacting = state.compacting or 0, None
    head = event.carried
    if event.summary is not None:
        head += (Message("user", (Text(SUMMARY_HEADING + event.summary),)),)
    before = state.history.tokens()
    state.history.compact(head, keep)
    state.reach = max(0, keep - len(state.messages))
    state.boundaries += (
        Boundary(event.summary, before, state.history.tokens(), state.updated_at // 1000),
    )
    spend(state, state.agent.frame.models[0], event.usage)
    restored = {name: Trail.restore(saved) for name, saved in (event.keys or {}).items()}
    state.trails = state.trails | {name: trail for name, trail in restored.items() if trail}
