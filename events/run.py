"""The events of a run's stream. Their tags and fields are the storage contract.

An *input* comes from outside the decisions: a caller, a model, a tool, a hook, another run.
A *decision* follows from the events before it and the time alone, so replay derives it again.

`step` counts a run's steps from 0, and `call` a step's calls from 0.
"""

from typing import Any, Literal

from refold.events.definitions import Effort, Phase, Risk
from refold.events.ids import RunId
from refold.events.messages import Content, Message, Part, Usage, Value
from refold.events.requests import FinishReason

Outcome = Literal["completed", "aborted", "failed"]
Verdict = Literal["allowed", "approval", "forbidden", "unknown_tool", "invalid", "skipped"]
Caution = Literal["fork", "restore"]
"""Why the world may already have seen what a run is about to do."""
Choice = Literal["approve", "reject", "answer", "result", "error", "retry"]
ReasonCode = Literal[
    "end_turn",
    "stop_tool",
    "stop_text",
    "cancelled",
    "terminated",
    "timeout",
    "max_iterations",
    "token_budget",
    "cost_budget",
    "consecutive_errors",
    "loop",
    "max_tokens",
    "refusal",
    "model_error",
    "hook_error",
    "invalid_output",
    "abandoned",
]


class Event(Value, frozen=True):
    """A fact in the log."""

    @property
    def tag(self) -> str:
        return str(self.__struct_config__.tag)


class Input(Event, frozen=True):
    pass


class Decision(Event, frozen=True):
    pass


class Reason(Value, frozen=True):
    """Why a run ended."""

    code: ReasonCode
    detail: str = ""

    def __str__(self) -> str:
        return f"{self.code}: {self.detail}" if self.detail else self.code


class Update(Value, frozen=True):
    """One update of a state key. `exclusive` and `thread` are the key's merge rule and scope."""

    key: str
    value: Any
    exclusive: bool = True
    thread: bool = False


class CaseRef(Value, frozen=True):
    workflow: str
    case_id: str
    expected_revision: int


class Enqueued(Value, frozen=True):
    destination: str
    payload: Any


class Changes(Value, frozen=True):
    """What commits together with a tool's result."""

    updates: tuple[Update, ...] = ()
    case: tuple[Any, ...] = ()
    outbox: tuple[Enqueued, ...] = ()


class Parent(Value, frozen=True):
    """The run that started this one as a sub-agent, and what it hands down."""

    run_id: RunId
    agent: str
    depth: int
    tokens: int | None = None
    cost: float | None = None
    deadline: int | None = None
    forbid: tuple[Risk, ...] = ()
    caution: Caution | None = None


class Fork(Value, frozen=True):
    """The run whose state, just before one of its steps, this run starts from; and what differs."""

    source: RunId
    step: int
    definition: str
    """Of the agent that had the source then."""
    prompt: str | None = None
    model: str | None = None
    results: tuple[tuple[int, Content], ...] = ()
    """Other results for calls of the step before."""
    repeat: bool = False
    """Whoever forked it allowed effects to happen again unasked."""


# Starting, stopping and taking turns


class RunStarted(Input, tag="run_started", frozen=True):
    agent: str
    definition: str
    input: tuple[Message, ...]
    account: str | None = None
    thread: str | None = None
    ticket: int | None = None
    """Its place in the thread's queue."""
    effort: Effort = "medium"
    parent: Parent | None = None
    fork: Fork | None = None


class TurnBegan(Input, tag="turn_began", frozen=True):
    """The run has its thread, and inherits from the run that had it before."""

    previous: RunId | None = None


class RunResumed(Input, tag="run_resumed", frozen=True):
    """A process took the run up. Whatever was in flight has been cut off."""


class RunPaused(Input, tag="run_paused", frozen=True):
    """Its process closed in good order and left the run for the next."""


class LogRestored(Input, tag="log_restored", frozen=True):
    """The log is a backup of `size` records, and the original may have gone on from there."""

    size: int


class CancelRequested(Input, tag="cancel_requested", frozen=True):
    reason: str = ""
    by: str | None = None


class MessageSent(Input, tag="message_sent", frozen=True):
    messages: tuple[Message, ...]


class InboxRead(Decision, tag="inbox_read", frozen=True):
    """What was sent to the run enters its transcript."""


class RunWaiting(Decision, tag="run_waiting", frozen=True):
    on: Literal["decision", "thread", "case", "sub_agent", "awaiting_tasks"]


class RunEnding(Decision, tag="run_ending", frozen=True):
    """Nothing more starts. What is in flight is interrupted, and open calls are answered."""

    status: Outcome
    reason: Reason


class RunFinished(Decision, tag="run_finished", frozen=True):
    status: Outcome


# Model calls


class StepStarted(Decision, tag="step_started", frozen=True):
    step: int
    request: str
    """The digest of the request."""
    rebased: bool = False
    """Earlier history had to change, so reasoning that was bound to it is dropped."""


class StepRetried(Decision, tag="step_retried", frozen=True):
    step: int
    attempt: int
    fallback: int = 0
    """Which of the step's models is asked; 0 is the first choice."""


class ModelReplied(Input, tag="model_replied", frozen=True):
    step: int
    parts: tuple[Part, ...]
    finish: FinishReason
    usage: Usage | None = None
    attempt: int = 1
    model: str | None = None
    """The model that answered, if the code no longer has the one that was asked."""
    request_id: str | None = None
    provider_finish: str | None = None


class ModelFailed(Input, tag="model_failed", frozen=True):
    step: int
    code: str
    message: str
    attempt: int = 1
    passing: bool = False
    retry_after: float | None = None
    partial: str = ""
    """The text streamed before a cancel or a deadline interrupted it."""


class OutputChecked(Input, tag="output_checked", frozen=True):
    """The final answer was held against the agent's output type."""

    step: int
    problem: str | None = None


# Tool calls


class Review(Value, frozen=True):
    """What the agent's code made of one proposed call."""

    call: int
    arguments: str | None = None
    """As middleware rewrote them."""
    problem: str | None = None
    skip: str | None = None
    approval: bool = False
    case: CaseRef | None = None


class CallsReviewed(Input, tag="calls_reviewed", frozen=True):
    """Calls about which there is nothing to say are left out."""

    reviews: tuple[Review, ...] = ()


class CallsGated(Decision, tag="calls_gated", frozen=True):
    verdicts: tuple[Verdict, ...]


class ToolStarted(Decision, tag="tool_started", frozen=True):
    step: int
    call: int
    attempt: int = 1


class ToolFinished(Input, tag="tool_finished", frozen=True):
    step: int
    call: int
    content: Content
    micros: int
    """How long it ran."""
    is_error: bool = False
    attempt: int = 1
    changes: Changes | None = None


class ToolDoubted(Input, tag="tool_doubted", frozen=True):
    """The call ended without a result, and its effect may have happened."""

    step: int
    call: int
    reason: str
    attempt: int = 1
    repeatable: bool = True
    """False if today's code no longer declares a repeat safe."""


class ToolAnswered(Decision, tag="tool_answered", frozen=True):
    """The runtime answers for a call that did not run, or whose outcome is not known."""

    step: int
    call: int
    content: str


class KeyConflict(Input, tag="key_conflict", frozen=True):
    """Two overlapping calls wrote an exclusive key. The first wins and `call` runs again."""

    step: int
    call: int
    first: int
    key: str
    attempt: int = 1


class CaseQueued(Input, tag="case_queued", frozen=True):
    workflow: str
    case_id: str
    ticket: int


class CaseGranted(Input, tag="case_granted", frozen=True):
    """No other run can change the case until this run's call has a known outcome."""


class CaseOpened(Input, tag="case_opened", frozen=True):
    call: int
    case: CaseRef


class ChildStarted(Input, tag="child_started", frozen=True):
    step: int
    call: int
    run_id: RunId


class ChildFinished(Input, tag="child_finished", frozen=True):
    run_id: RunId
    status: Outcome
    text: str
    usage: Usage
    cost: float = 0.0


# Waiting for people. `item` counts what a run has asked, from 1.


class ApprovalRequested(Decision, tag="approval_requested", frozen=True):
    item: int
    call: int
    expires: int | None = None


class ApprovalExpired(Decision, tag="approval_expired", frozen=True):
    item: int


class QuestionAsked(Input, tag="question_asked", frozen=True):
    step: int
    call: int
    question: str
    options: tuple[str, ...] = ()
    attempt: int = 1


class OutcomeUnknown(Decision, tag="outcome_unknown", frozen=True):
    item: int
    call: int


class ReconcileFailed(Input, tag="reconcile_failed", frozen=True):
    item: int
    error: str


class CodeMissing(Input, tag="code_missing", frozen=True):
    """The run needs a tool or an agent that today's code lacks. Nothing was started."""

    kind: Literal["tool", "agent"]
    name: str
    call: int | None = None


class RunBlocked(Decision, tag="run_blocked", frozen=True):
    item: int
    reason: str


class Decided(Input, tag="decided", frozen=True):
    item: int
    choice: Choice
    by: str
    content: Content = ""
    """Edited arguments, a reason, an answer, a result or an error, as `choice` says."""
    changes: Changes | None = None


# Middleware, handoff and compaction


class HooksRan(Input, tag="hooks_ran", frozen=True):
    phase: Phase
    updates: tuple[Update, ...] = ()
    terminate: str | None = None
    error: str | None = None


class HookFailed(Input, tag="hook_failed", frozen=True):
    """A hook that rewrites or watches a reply, a chunk or a result raised."""

    error: str


class HandedOff(Input, tag="handed_off", frozen=True):
    agent: str
    definition: str


class CompactionStarted(Decision, tag="compaction_started", frozen=True):
    keep: int
    """How many of the latest messages stay."""
    request: str | None = None
    """The digest of the request for a summary."""


class SavedKey(Value, frozen=True):
    """A thread-scoped key: its value if one was worked out, and the updates after that."""

    value: str | None = None
    updates: tuple[Any, ...] = ()


class Compacted(Input, tag="compacted", frozen=True):
    """A checkpoint: with it, a later turn needs nothing from before the kept messages."""

    carried: tuple[Message, ...] = ()
    summary: str | None = None
    usage: Usage | None = None
    keys: dict[str, SavedKey] | None = None


class CompactionFailed(Input, tag="compaction_failed", frozen=True):
    error: str
    usage: Usage | None = None
