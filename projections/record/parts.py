"""The parts of a replay record.

A *unit* is a step, `u1` onwards. An *act* is a call that the model proposed, such as `u2.a1`, and
its *command* is what became of it. A *workflow* is an agent or a kind of case.
"""

from datetime import datetime
from typing import Any, Literal
from uuid import UUID

from msgspec import Struct

from refold.events.definitions import Effect, Risk
from refold.events.ids import RunId
from refold.events.run import CaseRef, Choice
from refold.projections.state import PendingItem

TurnPhase = Literal[
    "received",
    "interpreted",
    "reduced",
    "executing",
    "committed",
    "composed",
    "delivered",
    "failed",
]
ActOutcome = Literal["ready_to_execute", "awaiting_confirmation", "needs_value", "rejected", "held"]
InteractionStatus = Literal["active", "resolved", "declined", "expired", "invalidated"]


class Variant(Struct, frozen=True, tag_field="kind"):
    @property
    def kind(self) -> str:
        return str(self.__struct_config__.tag)


# What the turn read


class WorkflowVersionRecord(Struct, frozen=True):
    key: str
    version: str
    kind: Literal["agent", "case"]


class PromptRef(Struct, frozen=True):
    """A prompt that was given as plain text has neither a name nor a version."""

    name: str | None
    version: str | None
    hash: str


class Exact(Variant, tag="exact", frozen=True):
    case_ref: CaseRef


class Stale(Variant, tag="stale", frozen=True):
    """The case moved on after this reading, so the act read it again."""

    case_ref: CaseRef
    current_revision: int


class Missing(Variant, tag="missing", frozen=True):
    """The act's arguments do not name a case."""


class TargetResolution(Struct, frozen=True):
    act: str
    resolution: Exact | Stale | Missing


# What it proposed


class Unit(Struct, frozen=True):
    id: str
    agent: str
    text: str


class Act(Struct, frozen=True):
    id: str
    operation: str
    arguments: Any
    """As the model wrote them: data, or their text if they were not JSON."""


class Understanding(Struct, frozen=True):
    units: tuple[Unit, ...]
    acts: tuple[Act, ...]


# What it was allowed


class CommandRef(Struct, frozen=True):
    batch_id: str
    """The unit."""
    command_id: str
    """The act."""


class Policy(Struct, frozen=True):
    risk: Risk
    confirmation: Literal["none", "explicit_click"]
    atomicity: Literal["per_command", "per_case"]
    effect: Effect


class PolicyDecision(Struct, frozen=True):
    command_ref: CommandRef
    policy: Policy
    requires_interaction: Literal["confirm_command"] | None
    allowed: bool
    """For a command that needs a confirmation: whether it has one."""
    reason_key: str


class Interaction(Struct, frozen=True):
    """Something that was put to a person or to a reconciler, and what came of it."""

    item: PendingItem
    """As it was shown."""
    act: str | None
    status: InteractionStatus
    closed_at: datetime | None
    choice: Choice | None
    by: str | None
    content: str
    """Edited arguments, a reason, an answer, a result or an error, as `choice` says."""
    reconciler_failures: tuple[str, ...]


class ModelProposal(Variant, tag="model_proposal", frozen=True):
    """Untrusted: nothing but the model's word stands behind the command."""

    evidence_digest: str
    """Of the act."""


class ConfirmedInteraction(Variant, tag="confirmed_interaction", frozen=True):
    interaction_id: str
    payload_hash: str
    """Of the arguments that were approved."""
    by: str


# What it did


class Committed(Variant, tag="committed", frozen=True):
    result: str
    new_revision: int | None = None
    event_ids: tuple[UUID, ...] = ()


class Rejected(Variant, tag="rejected", frozen=True):
    """A command that was not run, or a model's answer that was not taken."""

    code: str
    reason: str


class Failed(Variant, tag="failed", frozen=True):
    code: str
    reason: str


class OutcomeUnknown(Variant, tag="outcome_unknown", frozen=True):
    attempt_id: str


class AwaitingConfirmation(Variant, tag="awaiting_confirmation", frozen=True):
    interaction_id: str


class NotStarted(Variant, tag="not_started", frozen=True):
    pass


class InProgress(Variant, tag="in_progress", frozen=True):
    """It has started, and the log holds no outcome yet."""


CommandOutcome = (
    Committed | Rejected | Failed | OutcomeUnknown | AwaitingConfirmation | NotStarted | InProgress
)


class CommandOutcomeRecord(Struct, frozen=True):
    command_ref: CommandRef
    idempotency_key: str
    case_ref: CaseRef | None
    origin: ModelProposal | ConfirmedInteraction
    outcome: CommandOutcome
    arguments: Any
    """As they were run, after any change by middleware or by whoever approved them."""
    attempts: int
    case_updates: tuple[Any, ...]
    sub_run: RunId | None


# What it asked of models


class Succeeded(Variant, tag="succeeded", frozen=True):
    pass


class FellBack(Variant, tag="fell_back", frozen=True):
    """It failed, and the next attempt went to another model."""

    code: str
    reason: str


class Cancelled(Variant, tag="cancelled", frozen=True):
    pass


class Accepted(Variant, tag="accepted", frozen=True):
    pass


AttemptOutcome = Succeeded | Failed | FellBack | Cancelled | InProgress
TaskVerdict = Accepted | Rejected | Failed | InProgress


class ProviderAttemptRecord(Struct, frozen=True, kw_only=True):
    task_id: str
    attempt: int
    purpose: str
    provider_key: str | None
    model_key: str
    request_id: str | None = None
    prompt_version: str | None = None
    prompt_ref: PromptRef | None = None
    outcome: AttemptOutcome
    latency_ms: int | None = None
    input_tokens: int | None = None
    output_tokens: int | None = None
    temperature: float | None = None
    finish_reasons: tuple[str, ...] = ()


class TaskParams(Struct, frozen=True):
    temperature: float | None
    max_output_tokens: int | None
    reasoning_effort: str | int | None


class TaskRecord(Struct, frozen=True, kw_only=True):
    """One question to a model or a sub-agent, however many attempts it took."""

    task_id: str
    unit: str
    """The step that it made or, for a summary, came before."""
    parent: str | None = None
    depth: int = 1
    kind: Literal["step", "summary", "sub_agent"]
    prompt_ref: PromptRef | None = None
    provider_key: str | None
    model_key: str
    params: TaskParams | None = None
    input_digest: str | None = None
    verdict: TaskVerdict
    input_tokens: int | None
    output_tokens: int | None
    latency_ms: int | None
    sub_run: RunId | None = None
    """A sub-agent's run. Its `model_key` is then the agent's name."""


class DiscardedAnswer(Struct, frozen=True):
    purpose: str
    round: int
    code: str
    reason: str


Bound = Literal["model_calls", "chain_depth", "prompt_tokens", "wall_clock", "cost"]


class BudgetReport(Struct, frozen=True):
    """Tokens and cost include those of sub-agents that have finished, as the limits do."""

    model_calls: int
    prompt_tokens: int
    max_depth: int
    exhausted: Bound | None
    completion_tokens: int
    cost: float
