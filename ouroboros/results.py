"""What each phase finds."""

from datetime import datetime
from enum import Enum
from typing import Literal, Self
from uuid import UUID

from msgspec.structs import force_setattr

from refold import Log
from refold.ouroboros.seed import Value

READY_AMBIGUITY = 0.2
PASSING_SCORE = 0.8
EXCERPT = 4_000

Kind = Literal["free_text", "single_choice", "multi_choice", "yes_no"]
Pattern = Literal["spinning", "no_drift", "oscillation", "diminishing_returns"]
Persona = Literal["contrarian", "hacker", "simplifier", "researcher", "architect"]
Diagnosis = Literal["execution", "specification", "impossible"]


class Phase(Enum):
    Interview = "interview"
    Seed = "seed"
    Execute = "execute"
    Evaluate = "evaluate"
    Evolve = "evolve"


def excerpt(text: str, limit: int = EXCERPT) -> str:
    """The text, or its two ends with a note of how much lies between them."""
    if len(text) <= limit:
        return text
    return f"{text[: limit // 2]}\n[{len(text) - limit:,} characters cut]\n{text[-limit // 2 :]}"


def unit(number: float) -> float:
    return min(1.0, max(0.0, number))


class AmbiguityScore(Value, frozen=True):
    goal_clarity: float = 0.0
    constraint_clarity: float = 0.0
    success_criteria: float = 0.0
    context_clarity: float | None = None
    """Only for work on something that exists."""

    def __post_init__(self) -> None:
        for name in self.__struct_fields__:
            if (clarity := getattr(self, name)) is not None:
                force_setattr(self, name, unit(clarity))

    @property
    def ambiguity(self) -> float:
        goal, constraints, success = (
            self.goal_clarity,
            self.constraint_clarity,
            self.success_criteria,
        )
        clarity = 0.4 * goal + 0.3 * constraints + 0.3 * success
        if self.context_clarity is not None:
            clarity = 0.35 * goal + 0.25 * (constraints + success) + 0.15 * self.context_clarity
        return round(1 - clarity, 9)  # so that 0.8 throughout is on the gate, and not beside it

    @property
    def is_ready(self) -> bool:
        return self.ambiguity <= READY_AMBIGUITY


class Option(Value, frozen=True):
    value: str
    label: str
    description: str = ""


class Question(Value, frozen=True):
    id: str
    text: str
    kind: Kind = "free_text"
    options: tuple[Option, ...] = ()


class Exchange(Value, frozen=True):
    agent: str
    user: str


class InterviewResult(Value, frozen=True):
    original_message: str
    ambiguity: AmbiguityScore = AmbiguityScore()
    structured: tuple[Question, ...] = ()
    answers: tuple[str, ...] = ()
    """One for each question, blank until it is answered."""
    is_task: bool = True
    chat_response: str = ""
    conversation_history: tuple[Exchange, ...] = ()
    complexity: Literal["simple", "complex", "n/a"] = "complex"
    degraded: bool = False

    @property
    def questions(self) -> tuple[str, ...]:
        return tuple(question.text for question in self.structured)

    @property
    def ready_for_seed(self) -> bool:
        return self.is_task and self.ambiguity.is_ready


class ToolCallRecord(Value, frozen=True):
    """Input and output are excerpts: the run has them whole."""

    tool: str
    input: str
    output: str
    duration_ms: float | None = None
    is_error: bool = False
    """Anything but a known success."""
    tool_call_id: str = ""
    timestamp: datetime | None = None


class ExecutionResult(Value, frozen=True):
    output: str
    success: bool
    steps_completed: int = 0
    tool_calls: tuple[ToolCallRecord, ...] = ()
    tokens_input: int = 0
    tokens_output: int = 0
    model_id: str = ""
    run_id: UUID | None = None
    reason: str = ""
    """Why the run ended."""

    @classmethod
    def of(cls, log: Log, run_id: UUID) -> Self:
        """The projection of a run."""
        summary, graph, messages = log.run(run_id), log.graph(run_id), log.messages(run_id)
        asked = [call for message in messages for call in message.calls]
        results = [message.text for message in messages if message.role == "tool"]
        traced = [call for step in graph.steps for call in step.tool_calls]
        calls = tuple(
            ToolCallRecord(
                call.name,
                excerpt(call.arguments),
                excerpt(result),
                trace.duration_ms,
                trace.status != "succeeded",
                call.id,
                trace.executed_at,
            )
            for call, result, trace in zip(asked, results, traced, strict=False)
        )
        return cls(
            next((each.text for each in reversed(messages) if each.role == "assistant"), ""),
            summary.status == "completed",
            summary.steps,
            calls,
            summary.usage.input_tokens,
            summary.usage.output_tokens,
            graph.steps[-1].attempts[-1].model if graph.steps else "",
            UUID(int=run_id.int),
            graph.reason,
        )


class Finding(Value, frozen=True):
    """What one mechanical check found."""

    key: str
    """Of its criterion. It is empty for a check of the work as a whole."""
    passed: bool
    hint: str = ""
    """What models may be told. It holds nothing of the check."""
    detail: str = ""
    """For people alone."""


class Verdict(Value, frozen=True):
    key: str
    met: bool | None
    """None if evaluation ended before anything decided it."""
    stage: Literal["mechanical", "semantic", "consensus"]
    reason: str = ""


class Opinion(Value, frozen=True):
    """What the judge or a voter said, less what its evidence does not bear out."""

    role: str
    run_id: UUID | None = None
    verdicts: tuple[Verdict, ...] = ()
    score: float = 0.0
    compliant: bool = False
    drift: float = 0.0
    uncertainty: float = 0.0
    unusable: str = ""
    """Why it counts for nothing."""

    @property
    def approves(self) -> bool:
        met = bool(self.verdicts) and all(verdict.met for verdict in self.verdicts)
        return met and self.compliant and self.score >= PASSING_SCORE and not self.unusable


class EvaluationResult(Value, frozen=True):
    mechanical_pass: bool
    semantic_pass: bool | None = None
    consensus_pass: bool | None = None
    score: float = 0.0
    notes: tuple[str, ...] = ()
    """About the work as a whole. Like the verdicts' reasons, they hold nothing of any check."""
    verdicts: tuple[Verdict, ...] = ()
    triggers: tuple[str, ...] = ()
    """Why there was a vote."""
    degraded: bool = False
    reused_from: int | None = None
    """The generation whose result was the same, and whose judgement stands."""

    @property
    def all_passed(self) -> bool:
        stages = self.mechanical_pass and self.semantic_pass and self.consensus_pass is not False
        met = bool(self.verdicts) and all(verdict.met for verdict in self.verdicts)
        return bool(stages) and met and not self.degraded and self.score >= PASSING_SCORE


class Regression(Value, frozen=True):
    ac_index: int
    ac_text: str
    passed_in_generation: int
    failed_since_generation: int
    consecutive_failures: int


class Evolution(Value, frozen=True):
    """Why a generation differs from the one before it."""

    diagnosis: Diagnosis = "execution"
    advice: str = ""
    pattern: Pattern | None = None
    persona: Persona | None = None
    regressions: tuple[Regression, ...] = ()
    degraded: bool = False
