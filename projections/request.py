"""A step's request, derived from the run's state. Requests are never stored whole."""

from hashlib import sha256

import msgspec

from refold.events.messages import Message, Text
from refold.events.requests import Request, Settings
from refold.events.run import StepStarted
from refold.projections.history import Messages
from refold.projections.keys import value_of
from refold.projections.state import Frame, RunState, Step
from refold.projections.steering import (
    ContextMessageStore,
    InferenceOverrideState,
    Override,
    ToolFilterState,
)

FRAMING_KEYS = frozenset(
    key.KEY for key in (ContextMessageStore, InferenceOverrideState, ToolFilterState)
)
_TARGETS = ("system", "session", "conversation", "suffix_system")


def next_frame(state: RunState) -> Frame:
    """What the next request has round its history. A fork's own choices come last."""
    frame, fork = _steered(state), state.variant
    if fork is None:
        return frame
    return msgspec.structs.replace(
        frame,
        prompt=frame.prompt if fork.prompt is None else fork.prompt,
        models=frame.models if fork.model is None else (fork.model,),
    )


def _steered(state: RunState) -> Frame:
    """The agent's prompt, tools and settings, as effort and the steering keys change them."""
    usual, trails = state.agent.frame, state.trails
    if state.effort == "medium" and FRAMING_KEYS.isdisjoint(trails):
        return usual
    override = value_of(InferenceOverrideState, trails.get(InferenceOverrideState.KEY)).overrides
    override = override or Override()
    settings = usual.settings
    if state.effort != "medium":
        settings = settings.merged(Settings(reasoning_effort=state.effort))

    only = value_of(ToolFilterState, trails.get(ToolFilterState.KEY))
    tools = tuple(
        tool.schema
        for name, tool in state.agent.tools.items()
        if (tool.active or name in only.activated)
        and (not only.include_only or any(name in names for names in only.include_only))
        and name not in only.excluded
    )

    notes = value_of(ContextMessageStore, trails.get(ContextMessageStore.KEY)).messages.values()
    before: list[Message] = []
    after: list[Message] = []
    for note in sorted(notes, key=lambda n: (_TARGETS.index(n.target), n.priority, n.key)):
        side = after if note.target == "suffix_system" else before
        side.append(Message(note.role, (Text(note.content),)))

    fallbacks = usual.models[1:] if override.fallbacks is None else override.fallbacks
    frame = Frame(
        usual.prompt if override.prompt is None else override.prompt,
        tools,
        settings.merged(override.settings),
        (override.model or usual.models[0], *fallbacks),
        tuple(before),
        tuple(after),
        usual.output_schema,
    )
    return usual if frame == usual else frame


def opening(frame: Frame) -> object:
    """What a request puts before its history. Bound reasoning needs it to stay the same."""
    return frame.prompt, frame.tools, frame.output_schema, frame.before


def start_of_step(state: RunState) -> StepStarted:
    frame, history = next_frame(state), state.history
    rebased = history.bound and history.frame != opening(frame)
    # The definition's digest stands for the usual frame, so a long prompt is not hashed again.
    framing = b"" if frame is state.agent.frame else msgspec.json.encode(frame)
    messages = (history.rebased() if rebased else history).digest()
    digest = sha256(state.agent.digest.encode() + messages + framing).hexdigest()
    return StepStarted(state.steps, digest, rebased)


def request_of(state: RunState, step: Step) -> Request:
    """The request of a step that has started and has no reply yet."""
    frame, history = step.frame, state.history
    return Request(
        state.id,
        step.iteration,
        frame.prompt,
        Messages(frame.before + history.head, history.tail, len(history.tail), frame.after),
        frame.tools,
        frame.settings,
        frame.output_schema,
    )
