"""What is known of a run at one position of its stream.

The fold changes a `RunState` in place, but only by replacing fields or by appending, so a shallow
copy is a snapshot.
"""

from datetime import UTC, datetime, timedelta
from typing import Any, Literal

import msgspec
from msgspec import Struct, field

from refold.events.definitions import Definition, Effort, Phase, Risk, ToolDefinition
from refold.events.ids import RunId
from refold.events.messages import Message, ToolCall, ToolResult, Usage
from refold.events.requests import Settings, ToolSchema
from refold.events.run import (
    CaseQueued,
    CaseRef,
    Caution,
    CodeMissing,
    Decided,
    Fork,
    ModelFailed,
    Outcome,
    Reason,
    Review,
    RunEnding,
    RunStarted,
    StepRetried,
    StepStarted,
    Verdict,
)
from refold.events.values import too_deep
from refold.projections.history import History
from refold.projections.keys import Trail

Status = Literal["running", "waiting", "completed", "aborted", "failed"]
_EPOCH = datetime.fromtimestamp(0, UTC)


def moment(time: int) -> datetime:
    """A record's time as a UTC datetime."""
    return _EPOCH + timedelta(microseconds=time)


def micros(when: datetime) -> int:
    return (when.astimezone(UTC) - _EPOCH) // timedelta(microseconds=1)


class Recorded:
    """A definition from the log, with its digest and the look-ups that every step needs."""

    __slots__ = ("definition", "digest", "frame", "offered", "tools")

    def __init__(self, definition: Definition, digest: str) -> None:
        self.definition = definition
        self.digest = digest
        self.tools = {tool.schema.name: tool for tool in definition.tools}
        self.offered = {name: tool for name, tool in self.tools.items() if tool.active}
        self.frame = Frame(
            definition.prompt.text,
            tuple(tool.schema for tool in self.offered.values()),
            definition.settings or Settings(),
            definition.models,
            output_schema=definition.output_schema,
        )

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Recorded) and self.digest == other.digest


class Frame(Struct, frozen=True):
    """All of a request but its history."""

    prompt: str
    tools: tuple[ToolSchema, ...]
    settings: Settings
    models: tuple[str, ...]
    before: tuple[Message, ...] = ()
    after: tuple[Message, ...] = ()
    output_schema: dict[str, Any] | None = None


CallStatus = Literal[
    "proposed",  # not yet through the gate
    "refused",  # will be answered with `note`
    "unapproved",  # needs an approval that has not been asked for
    "suspended",  # waits for an approval or an answer
    "ready",
    "running",
    "delegated",  # a sub-agent has it
    "doubted",  # ended without a result, for the reason in `note`
    "unknown",  # waits to be settled
    "answered",
]


class Call(Struct, frozen=True):
    index: int
    proposal: ToolCall
    tool: ToolDefinition | None
    """None if the step did not offer a tool of this name."""
    arguments: str
    status: CallStatus = "proposed"
    review: Review | None = None
    verdict: Verdict | None = None
    note: str = ""
    attempt: int = 0
    unstarted: int = 0
    """The last attempt that is known to have had no effect."""
    doubts: int = 0
    overlaps_from: int = 0
    """The first call whose result it had not seen when it started."""
    wrote: tuple[str, ...] = ()
    """The keys that it updated."""
    approval: Decided | None = None
    cleared: bool = False
    """Whether someone let it run who knew of the run's caution."""
    case: CaseRef | None = None
    opened: bool = False
    """Whether `case` was read for the attempt to come."""
    answers: tuple[tuple[str, tuple[str, ...], str], ...] = ()
    """Each after the question and the options that it was given for."""
    result: ToolResult | None = None

    @property
    def prompt(self) -> str:
        """The task, in a call to a sub-agent."""
        arguments = arguments_of(self.arguments)
        return str(arguments.get("prompt", "")) if isinstance(arguments, dict) else ""

    @property
    def acts(self) -> bool:
        """Whether running it may change the world. A sub-agent's calls answer for themselves."""
        return self.tool is not None and self.tool.effect != "read" and self.tool.agent is None

    @property
    def may_have_acted(self) -> bool:
        """Whether its latest attempt may have had an effect."""
        return (
            self.attempt > self.unstarted and self.tool is not None and self.tool.effect != "read"
        )


class Step(Struct, frozen=True):
    iteration: int
    frame: Frame
    intent: StepStarted | StepRetried | None
    """The attempt in flight."""
    attempt: int = 1
    fallback: int = 0
    failures: int = 0
    tries: int = 0
    """Failures of the present model."""
    failure: ModelFailed | None = None
    """How the last attempt ended, unless it was cut off with its process."""
    failed_at: int = 0
    reply: Message | None = None
    finish: str | None = None
    stage: Literal["asking", "replied", "reviewed", "gated", "checked", "over"] = "asking"

    @property
    def model(self) -> str:
        return self.frame.models[self.fallback]


class PendingItem(Struct, frozen=True, omit_defaults=True):
    """Something that waits for a person."""

    id: str
    kind: Literal["approval", "question", "unknown_outcome", "blocked"]
    run_id: RunId
    since: datetime
    account: str | None = None
    reason: str = ""
    """The question, or why the outcome is unknown or the run is blocked."""
    tool: str | None = None
    arguments: Any = None
    options: tuple[str, ...] = ()
    case: CaseRef | None = None
    expires: datetime | None = None


class Item(Struct, frozen=True):
    """A pending item, with what the decisions know of it."""

    shown: PendingItem
    call: int | None = None
    reconciles: int = 0
    due: int | None = None
    """When it expires, or when its reconciler is next asked."""


class Child(Struct, frozen=True):
    agent: str
    prompt: str
    background: bool
    tokens: int | None
    cost: float | None
    """With `tokens`, the part of its parent's budget that is set aside for it while it runs."""
    status: Literal["running"] | Outcome = "running"


class Boundary(Struct, frozen=True):
    summary: str | None
    pre_tokens: int
    post_tokens: int
    timestamp_ms: int


class RunSummary(Struct, frozen=True, omit_defaults=True):
    """A run as it stood when it last started, waited, resumed, ended or took up a new tool."""

    run_id: RunId
    agent: str
    status: Status
    started_at: datetime
    updated_at: datetime
    thread: str | None = None
    account: str | None = None
    reason: str = ""
    steps: int = 0
    usage: Usage = Usage()
    cost: float = 0.0
    tools: tuple[str, ...] = ()
    prompts: tuple[tuple[str, str], ...] = ()
    """The name and version of each named prompt."""
    parent: RunId | None = None
    imported: bool = False
    awaits: tuple[RunId, ...] = ()
    """The sub-agents that it waits for, if it waits for nothing else."""


class Budget(Struct, frozen=True):
    iterations: int
    repairs: int
    tokens: int | None
    cost: float | None
    deadline: int | None


class RunState(Struct, kw_only=True):
    id: RunId
    start: RunStarted
    started_at: int
    origin: Recorded
    """The agent that was asked. Its stop conditions hold through handoffs."""
    agent: Recorded
    budget: Budget
    forbid: tuple[Risk, ...]
    updated_at: int
    status: Status = "running"
    waiting_on: str | None = None
    stop: RunEnding | None = None
    """An end that something asked for."""
    ending: RunEnding | None = None
    summary: RunSummary | None = None

    has_turn: bool = False
    previous: RunId | None = None
    variant: Fork | None = None
    """The fork whose prompt or model stands in for the agent's, until a handoff."""
    caution: Caution | None = None
    """If set, no call that acts starts without an approval."""
    messages: list[Message] = field(default_factory=list)
    """This run's own transcript."""
    history: History = field(default_factory=History)
    inbox: tuple[Message, ...] = ()
    trails: dict[str, Trail] = field(default_factory=dict)

    steps: int = 0
    step: Step | None = None
    calls: tuple[Call, ...] = ()
    answered: int = 0
    """Results enter history in call order, so this is also the next call to be answered."""
    hooks_due: tuple[tuple[Phase, int | None], ...] = ()
    """Phases, each with its call if it has one."""
    prepared: bool = False
    """Whether the hooks before the next model call, or before the end, have had their turn."""

    usage: Usage = Usage()
    cost: float = 0.0
    errors: int = 0
    repairs: int = 0
    recent: tuple[bytes, ...] = ()
    """What the latest steps called, for noticing loops."""
    tools_used: tuple[str, ...] = ()
    prompts: tuple[tuple[str, str], ...] = ()

    items: dict[int, Item] = field(default_factory=dict)
    items_opened: int = 0
    decisions: dict[int, Decided] = field(default_factory=dict)
    children: dict[RunId, Child] = field(default_factory=dict)
    case_turn: CaseQueued | None = None
    case_granted: bool = False

    compacting: int | None = None
    compacted_at: int = -1
    """The number of steps at the last attempt, since each step gets one."""
    boundaries: tuple[Boundary, ...] = ()
    reach: int | None = None
    """How many messages of earlier runs its last compaction kept."""

    driven: bool = False
    resumptions: int = 0
    crashes: int = 0
    """Processes that died driving it since it last made progress."""
    missing: CodeMissing | None = None
    blocked: bool = False

    def snapshot(self) -> "RunState":
        return msgspec.structs.replace(self)

    @property
    def effort(self) -> Effort:
        return self.start.effort

    @property
    def finished(self) -> bool:
        return self.status != "running" and self.status != "waiting"

    @property
    def reason(self) -> Reason | None:
        return self.ending.reason if self.ending else None

    @property
    def text(self) -> str | None:
        """What the model said last in this run, even if it was interrupted."""
        spoken = (m.text for m in reversed(self.messages) if m.role == "assistant")
        if self.status == "completed" and self.step and self.step.reply and not self.calls:
            return self.step.reply.text
        return next(filter(None, spoken), None)

    @property
    def in_flight(self) -> bool:
        """Whether a model call or a tool call has started and not ended."""
        if self.step is not None and self.step.intent is not None:
            return True
        return any(call.status == "running" for call in self.calls[self.answered :])

    @property
    def in_doubt(self) -> bool:
        return any(item.shown.kind == "unknown_outcome" for item in self.items.values())

    @property
    def alarm(self) -> int | None:
        """The next time at which a deadline passes, an approval expires or a reconciler is due."""
        deadline = None if self.ending else self.budget.deadline
        if not self.items:
            return deadline
        times = (deadline, *(item.due for item in self.items.values()))
        return min((time for time in times if time is not None), default=None)

    @property
    def wake_time(self) -> int | None:
        """From when the run wants a process to drive it."""
        return self.started_at if self.status == "running" else self.alarm

    def wants_driver(self, now: int) -> bool:
        return self.status == "running" or (self.alarm is not None and self.alarm <= now)

    def allowance(self, background: bool = False) -> tuple[int | None, float | None]:
        """The tokens and cost that are neither spent nor set aside. A child that runs beside its
        parent gets half of them."""
        tokens, cost, share = self.budget.tokens, self.budget.cost, 2 if background else 1
        live = [self.children[run_id] for run_id in self.live_children]
        if tokens is not None:
            tokens = (tokens - self.usage.total_tokens - sum(c.tokens or 0 for c in live)) // share
        if cost is not None:
            cost = (cost - self.cost - sum(child.cost or 0 for child in live)) / share
        return tokens, cost

    @property
    def live_children(self) -> list[RunId]:
        return [run_id for run_id, child in self.children.items() if child.status == "running"]


def arguments_of(text: str) -> Any:
    """A call's arguments as data, or as they came if they are not JSON."""
    data = text.strip().encode() or b"{}"
    try:
        return text if too_deep(data) else msgspec.json.decode(data)
    except msgspec.DecodeError:
        return text
