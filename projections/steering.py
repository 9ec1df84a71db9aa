"""The built-in keys that tools and hooks write, to steer the next request or phase."""

from typing import Any, Literal

from msgspec import field, structs

from refold.events.definitions import Phase, Risk
from refold.events.messages import Value
from refold.events.requests import Settings
from refold.projections.keys import Merge, Scope, StateKey


class Clear(Value, tag="clear", frozen=True):
    pass


class Remove(Value, tag="remove", frozen=True):
    key: str


class RemoveByPrefix(Value, tag="remove_by_prefix", frozen=True):
    prefix: str


class Emitted(Value, tag="emitted", frozen=True):
    """A request went out, and used up what was meant for one request."""


class ContextMessage(Value, tag="upsert", frozen=True):
    """Text that enters requests but never history. As an update, it replaces any with its key."""

    key: str
    content: str
    role: Literal["system", "user"] = "system"
    target: Literal["system", "session", "conversation", "suffix_system"] = "system"
    cooldown_turns: int = 0
    persistent: bool = False
    consume_after_emit: bool = False
    priority: int = 0


class ContextMessages(Value, frozen=True):
    messages: dict[str, ContextMessage] = field(default_factory=dict)


ContextUpdate = ContextMessage | Remove | RemoveByPrefix | Emitted | Clear


class ContextMessageStore(StateKey[ContextMessages, ContextUpdate]):
    KEY = "__runtime.context_message_store"
    MERGE = Merge.Commutative

    @classmethod
    def apply(cls, value: ContextMessages, update: ContextUpdate) -> ContextMessages:
        messages = list(value.messages.values())
        match update:
            case ContextMessage():
                messages.append(update)
            case Remove(key):
                messages = [m for m in messages if m.key != key]
            case RemoveByPrefix(prefix):
                messages = [m for m in messages if not m.key.startswith(prefix)]
            case Emitted():
                messages = [m for m in messages if m.persistent and not m.consume_after_emit]
            case Clear():
                messages = []
        return ContextMessages({message.key: message for message in messages})


class Injected(Value, frozen=True):
    last_step: int
    content_hash: str


class Throttle(Value, frozen=True):
    entries: dict[str, Injected] = field(default_factory=dict)


class ContextThrottleState(StateKey[Throttle, tuple[str, Injected]]):
    KEY = "__runtime.context_throttle"

    @classmethod
    def apply(cls, value: Throttle, update: tuple[str, Injected]) -> Throttle:
        return Throttle({**value.entries, update[0]: update[1]})


class Override(Value, tag="merge", frozen=True, kw_only=True):
    """Changes to the next request alone. As an update, it overwrites the fields that it sets."""

    model: str | None = None
    fallbacks: tuple[str, ...] | None = None
    prompt: str | None = None
    settings: Settings = Settings()


class Overrides(Value, frozen=True):
    overrides: Override | None = None


class InferenceOverrideState(StateKey[Overrides, Override | Clear]):
    KEY = "__runtime.inference_override_state"
    MERGE = Merge.Commutative

    @classmethod
    def apply(cls, value: Overrides, update: Override | Clear) -> Overrides:
        if isinstance(update, Clear):
            return Overrides()
        if update.model is not None and not update.model.strip():
            raise ValueError("the model's name is blank")
        old = value.overrides or Override()
        changes = {name: new for name, new in structs.asdict(update).items() if new is not None}
        changes["settings"] = old.settings.merged(update.settings)
        return Overrides(structs.replace(old, **changes))


class Exclude(Value, tag="exclude", frozen=True):
    """Hide a tool from the next step."""

    tool: str


class IncludeOnly(Value, tag="include_only", frozen=True):
    """Show the next step only these tools, and those of any other such list."""

    tools: tuple[str, ...]


class Activate(Value, tag="activate", frozen=True):
    """Offer a tool that was declared inactive, for the rest of the run."""

    tool: str


class ToolFilter(Value, frozen=True):
    excluded: tuple[str, ...] = ()
    include_only: tuple[tuple[str, ...], ...] = ()
    activated: tuple[str, ...] = ()


FilterUpdate = Exclude | IncludeOnly | Activate | Clear


class ToolFilterState(StateKey[ToolFilter, FilterUpdate]):
    KEY = "__runtime.tool_filter_state"
    MERGE = Merge.Commutative

    @classmethod
    def apply(cls, value: ToolFilter, update: FilterUpdate) -> ToolFilter:
        match update:
            case Exclude(tool):
                return structs.replace(value, excluded=tuple(sorted({*value.excluded, tool})))
            case IncludeOnly(tools):
                lists = tuple(sorted({*value.include_only, tools}))
                return structs.replace(value, include_only=lists)
            case Activate(tool):
                return structs.replace(value, activated=tuple(sorted({*value.activated, tool})))
            case Clear():
                return ToolFilter(activated=value.activated)


class RequestAgent(Value, tag="request", frozen=True):
    """Hand the run, and its thread, to another agent before the next step."""

    agent: str


class Handoff(Value, frozen=True):
    active_agent: str | None = None
    requested_agent: str | None = None
    origin: str | None = None
    """The agent whose later runs on this thread go to the active agent."""
    forbid: tuple[Risk, ...] = ()
    """What the agents on the way here forbade."""


class ActivateAgent(Value, tag="activate", frozen=True):
    handoff: Handoff


class ActiveAgentKey(StateKey[Handoff, RequestAgent | ActivateAgent | Clear]):
    KEY = "agent_handoff"
    SCOPE = Scope.Thread

    @classmethod
    def apply(cls, value: Handoff, update: RequestAgent | ActivateAgent | Clear) -> Handoff:
        if isinstance(update, RequestAgent):
            return structs.replace(value, requested_agent=update.agent)
        return update.handoff if isinstance(update, ActivateAgent) else Handoff()


class ScheduledAction(Value, tag="push", frozen=True):
    id: str
    phase: Phase
    key: str
    payload: Any = None
    error: str | None = None


Actions = tuple[ScheduledAction, ...]


class PendingScheduledActions(StateKey[Actions, ScheduledAction | Remove]):
    KEY = "__runtime.pending_scheduled_actions"

    @classmethod
    def apply(cls, value: Actions, update: ScheduledAction | Remove) -> Actions:
        if isinstance(update, Remove):
            return tuple(action for action in value if action.id != update.key)
        return (*value, update)


class FailedScheduledActions(PendingScheduledActions):
    KEY = "__runtime.failed_scheduled_actions"


STEERING_KEYS: tuple[type[StateKey[Any, Any]], ...] = (
    ContextMessageStore,
    ContextThrottleState,
    InferenceOverrideState,
    ToolFilterState,
    ActiveAgentKey,
    PendingScheduledActions,
    FailedScheduledActions,
)
