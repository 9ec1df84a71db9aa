"""What tools and hooks see of their run, and how they ask for changes to it."""

from collections.abc import Container, Mapping, Sequence
from hashlib import sha256
from typing import TYPE_CHECKING, Any, Generic, TypeVar

from refold.events.definitions import Phase
from refold.events.errors import InvalidInput, RefoldError
from refold.events.ids import RunId, StepId, derive
from refold.events.messages import Message
from refold.events.run import CaseRef, Changes, Enqueued, Update
from refold.events.values import checked, plain
from refold.projections.builtin import read_key
from refold.projections.effects import idempotency_key
from refold.projections.history import Messages
from refold.projections.keys import Case, StateKey, Trail, tried, update_of, value_of
from refold.projections.log import Log
from refold.projections.state import Call, RunState
from refold.projections.steering import (
    Activate,
    ActiveAgentKey,
    ContextMessage,
    ContextMessageStore,
    ContextThrottleState,
    Injected,
    PendingScheduledActions,
    RequestAgent,
    ScheduledAction,
    ToolFilterState,
)

V = TypeVar("V")
U = TypeVar("U")
if TYPE_CHECKING:
    import typing_extensions

    D = typing_extensions.TypeVar("D", default=Any)
else:
    D = TypeVar("D")

Keys = Mapping[str, type[StateKey[Any, Any]]]


class UnknownOutcome(RefoldError):
    """Raise this from a tool whose effect may or may not have happened."""


class Suspend(BaseException):
    """Unwinds a tool that has asked a question. `except Exception` does not catch it."""

    def __init__(self, question: str, options: tuple[str, ...]) -> None:
        self.question, self.options = question, options


class Snapshot:
    """State keys at one moment: `state[SomeKey]`. Each read gives a value of its own."""

    __slots__ = ("_keys", "_state")

    def __init__(self, state: RunState, keys: Keys) -> None:
        self._state, self._keys = state, keys

    def __getitem__(self, key: type[StateKey[V, Any]]) -> V:
        _check_registered(key, self._keys)
        return read_key(self._state, key)


def _check_registered(key: type[StateKey[Any, Any]], keys: Keys) -> None:
    if keys.get(getattr(key, "KEY", "")) is not key:
        name = getattr(key, "__name__", key)
        raise InvalidInput(f"the state key {name} is not registered: add it to the agent's keys")


class RunContext(Generic[D]):
    """Given to hooks. Whatever they ask for is recorded, and takes effect when they return."""

    def __init__(self, state: RunState, keys: Keys, deps: D, *, read_only: bool = False) -> None:
        self.deps = deps
        """The runtime's dependencies, which are never stored."""
        self._history = state.history.head, state.history.tail, len(state.history.tail)
        self._state = state.snapshot()
        self._keys, self._read_only = keys, read_only
        self._trails = state.trails
        self._updates: list[Update] = []

    @property
    def state(self) -> Snapshot:
        return Snapshot(self._state, self._keys)

    @property
    def messages(self) -> Sequence[Message]:
        """The thread so far, as the model would be given it."""
        return Messages(*self._history)

    @property
    def run_id(self) -> RunId:
        return self._state.id

    @property
    def iteration(self) -> int:
        """The step under way, from 0; between steps, the next one."""
        step = self._state.step
        between = step is None or (step.stage == "over" and not self._state.hooks_due)
        return self._state.steps - (not between)

    @property
    def step_id(self) -> StepId:
        return StepId.of(self.run_id, self.iteration)

    @property
    def thread(self) -> str | None:
        return self._state.start.thread

    @property
    def account(self) -> str | None:
        return self._state.start.account

    def update(self, key: type[StateKey[Any, U]], update: U) -> None:
        """Submit an update. If the key cannot take it, this raises and nothing is submitted."""
        _check_registered(key, self._keys)
        if self._read_only:
            raise InvalidInput("state is read-only in the hooks that see chunks")
        submitted = update_of(key, update)
        trail = tried(key, self._trails.get(key.KEY), submitted.value, submitted.thread)
        self._trails = {**self._trails, key.KEY: trail}
        self._updates.append(submitted)

    def add_context(self, message: ContextMessage) -> None:
        """Add text to the next request, unless the same text is still cooling down."""
        if message.cooldown_turns:
            throttle = value_of(ContextThrottleState, self._trails.get(ContextThrottleState.KEY))
            now = Injected(
                self._state.steps + 1, sha256(ascii(message.content).encode()).hexdigest()
            )
            last = throttle.entries.get(message.key)
            same = last is not None and last.content_hash == now.content_hash
            if (
                last is not None
                and same
                and now.last_step - last.last_step < message.cooldown_turns
            ):
                return
            self.update(ContextThrottleState, (message.key, now))
        self.update(ContextMessageStore, message)

    def activate(self, tool: str) -> None:
        """Offer a tool that was declared with `active=False`, from the next step on."""
        if tool not in self._state.agent.tools:
            raise InvalidInput(f"the agent has no tool {tool!r}")
        self.update(ToolFilterState, Activate(tool))

    def handoff(self, agent: str) -> None:
        """Hand the run and its thread to another agent, from the next step on."""
        self.update(ActiveAgentKey, RequestAgent(agent))

    def schedule(self, action: str, payload: object = None, phase: Phase = "before_model") -> None:
        """Have a middleware's action run when the run next passes through a phase."""
        pending = value_of(PendingScheduledActions, self._trails.get(PendingScheduledActions.KEY))
        place = (self._state.steps, self._state.answered, len(self._updates))
        name = derive("action", self.run_id, *place, *(each.id for each in pending[-1:]))
        self.update(PendingScheduledActions, ScheduledAction(name.hex[:12], phase, action, payload))


class OpenCase(Generic[V, U]):
    """The case that a call names, at the revision that it runs under."""

    def __init__(
        self, kind: type[Case[V, U]], ref: CaseRef, trail: Trail | None, writable: bool
    ) -> None:
        self.id = ref.case_id
        self.revision = ref.expected_revision
        """0 if the case does not exist yet."""
        self._kind, self._writable = kind, writable
        self._opened = self._trail = trail
        self._updates: list[Any] = []

    @property
    def value(self) -> V:
        return value_of(self._kind, self._opened)

    def update(self, update: U) -> None:
        """Submit a change, to commit with the call's result."""
        if not self._writable:
            raise InvalidInput("a tool with effect='read' cannot change its case")
        data = plain(update)
        self._trail = tried(self._kind, self._trail, data)
        self._updates.append(data)


class ToolContext(RunContext[D]):
    """Given to a tool that has a parameter of this type.

    What the tool submits commits together with its result, or not at all if it raises.
    """

    def __init__(
        self,
        state: RunState,
        keys: Keys,
        deps: D,
        call: Call,
        destinations: Container[str],
        log: Log,
    ) -> None:
        super().__init__(state, keys, deps)
        self.cancelled = False
        """Becomes true once nobody waits for the result. A long sync tool should look at it."""
        self._call = call
        self._case: OpenCase[Any, Any] | None = None
        self._destinations, self._log = destinations, log
        self._outbox: list[Enqueued] = []
        self._answers = list(call.answers)

    @property
    def call_id(self) -> str:
        """The provider's id for this call. Providers repeat them: use `idempotency_key`."""
        return self._call.proposal.id

    @property
    def attempt(self) -> int:
        return self._call.attempt

    @property
    def idempotency_key(self) -> str:
        """The same on every attempt of this call, and different for every other call."""
        return idempotency_key(self.run_id, self._state.steps - 1, self._call.index)

    @property
    def log(self) -> Log:
        """The log as the run's account sees it: all of it, if the run has no account."""
        return self._log if self.account is None else self._log.for_account(self.account)

    @property
    def case(self) -> OpenCase[Any, Any]:
        if self._case is None:
            raise InvalidInput("this tool names no case: declare it with @tool(case=...)")
        return self._case

    def enqueue(self, destination: str, payload: object) -> None:
        """Have the destination's sender deliver a payload once this call's result is on disk."""
        if self._call.tool is None or self._call.tool.effect == "read":
            raise InvalidInput("a tool with effect='read' cannot send")
        if destination not in self._destinations:
            raise InvalidInput(f"the runtime has no sender for {destination!r}")
        self._outbox.append(Enqueued(destination, plain(payload)))

    def ask(self, question: str, options: Sequence[str] = ()) -> str:
        """A person's answer. Until there is one the run waits; then the tool starts again."""
        if self._call.tool is None or self._call.tool.effect == "once":
            raise InvalidInput(
                "a tool that asks is started again with the answer,"
                " so its effect must be 'read' or 'idempotent'"
            )
        asked = checked((question, tuple(options)), tuple[str, tuple[str, ...]])
        for answered in self._answers:
            if answered[:2] == asked:  # an answer counts only for the very question that was shown
                self._answers.remove(answered)
                return answered[2]
        raise Suspend(*asked)


# The runtime's side of a context, kept off the classes that users see.


def successor(context: RunContext[D]) -> RunContext[D]:
    """A context for the next hook, which sees what the hooks before it submitted."""
    twin = object.__new__(type(context))
    twin.__dict__.update(context.__dict__)
    twin._updates = context._updates.copy()
    if context._trails is not context._state.trails:
        twin._state = context._state.snapshot()
        twin._state.trails = context._trails
    return twin


def has_value(context: RunContext[Any], key: type[StateKey[Any, Any]]) -> bool:
    return key.KEY in context._trails


def submitted(context: RunContext[Any]) -> tuple[Update, ...]:
    return tuple(context._updates)


def changes_of(context: ToolContext[Any]) -> Changes | None:
    case = tuple(context._case._updates) if context._case else ()
    if not (context._updates or case or context._outbox):
        return None
    return Changes(submitted(context), case, tuple(context._outbox))


def give_case(context: ToolContext[Any], case: OpenCase[Any, Any] | None) -> None:
    context._case = case
