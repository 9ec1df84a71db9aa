"""The loop's events, and the lineage that is their fold.

A lineage always awaits one stage, and `_ALLOWED` says in which stages each event may come:

    interview ⇄ answers → seed → prepare → execute → check → judge → vote → evolve
                                    ↑─────────────────────────────────────────┘

Evaluation may end after any of its three stages, and the loop may stop anywhere.
"""

from typing import Literal, TypeAlias
from uuid import UUID

from msgspec import field
from msgspec.structs import replace

from refold import InvalidInput, Log, Scope, StateKey, ToolResult
from refold.ouroboros.results import (
    EvaluationResult,
    Evolution,
    Exchange,
    ExecutionResult,
    Finding,
    InterviewResult,
    Opinion,
    Phase,
)
from refold.ouroboros.seed import Criterion, Seed, Value, check_descent

PROMPT_NAME = "ouroboros"
"""The name of the prompt of every loop's run, by which the log finds them."""

BUDGETS = ("token_budget", "cost_budget", "timeout")

Stage = Literal[
    "interview", "answers", "seed", "prepare", "execute", "check", "judge", "vote", "evolve"
]
StopReason = Literal[
    "passed",
    "chat",
    "ambiguous",
    "degraded",
    "stagnation",
    "oscillation",
    "impossible",
    "max_evolutions",
    "budget",
    "cancelled",
    "failed",
]
PHASE_OF: dict[Stage, Phase] = {
    "interview": Phase.Interview,
    "answers": Phase.Interview,
    "seed": Phase.Seed,
    "prepare": Phase.Execute,
    "execute": Phase.Execute,
    "check": Phase.Evaluate,
    "judge": Phase.Evaluate,
    "vote": Phase.Evaluate,
    "evolve": Phase.Evolve,
}


class OutOfOrder(InvalidInput):
    """A phase was asked for when another was due."""


class Terms(Value, frozen=True):
    """What a loop was started under. It keeps to them even if the code changes."""

    folder: str = "."
    max_rounds: int = 5
    max_evolutions: int = 3
    consensus: bool = False
    force: bool = False
    worker_has_tools: bool = True
    context: str = ""
    criteria: tuple[Criterion, ...] = ()


class Generation(Value, frozen=True):
    seed: Seed
    evolution: Evolution | None = None
    """How it came from the generation before."""
    files_before: dict[str, str] = field(default_factory=dict)
    """A stamp of each expected file that was there when it began."""
    execution: ExecutionResult | None = None
    files: dict[str, str] = field(default_factory=dict)
    """An excerpt of each expected file that it wrote."""
    findings: tuple[Finding, ...] = ()
    refused_commands: tuple[str, ...] = ()
    """The keys of criteria whose proposed command a person would not have run."""
    judgement: Opinion | None = None
    votes: tuple[Opinion, ...] = ()
    evaluation: EvaluationResult | None = None

    @property
    def passed(self) -> bool:
        return self.evaluation is not None and self.evaluation.all_passed


class Lineage(Value, frozen=True):
    request: str = ""
    terms: Terms = Terms()
    awaiting: Stage | None = None
    interviews: tuple[InterviewResult, ...] = ()
    generations: tuple[Generation, ...] = ()
    stop: StopReason | None = None
    detail: str = ""

    @property
    def phase(self) -> Phase | None:
        """The phase that is due, or None once the loop has stopped."""
        return None if self.awaiting is None else PHASE_OF[self.awaiting]

    @property
    def interview(self) -> InterviewResult | None:
        return self.interviews[-1] if self.interviews else None

    @property
    def dialogue(self) -> tuple[Exchange, ...]:
        """Every question that got an answer."""
        if (last := self.interview) is None:
            return ()
        pairs = zip(last.questions, last.answers, strict=False)
        return (*last.conversation_history, *(Exchange(*pair) for pair in pairs if pair[1]))

    @property
    def passed(self) -> bool:
        return bool(self.generations) and self.generations[-1].passed

    @property
    def best(self) -> Generation | None:
        """Passing the real checks counts for more than any score. On a tie, the later wins."""
        ranked = [
            (each.passed, each.evaluation.mechanical_pass, each.evaluation.score, number)
            for number, each in enumerate(self.generations)
            if each.evaluation is not None
        ]
        return self.generations[max(ranked)[-1]] if ranked else None


class Began(Value, tag="began", frozen=True):
    """A new loop, which keeps nothing of an earlier one on its thread."""

    request: str
    terms: Terms
    seed: Seed | None = None


class Interviewed(Value, tag="interviewed", frozen=True):
    result: InterviewResult


class Answered(Value, tag="answered", frozen=True):
    answers: tuple[str, ...]
    remark: str = ""
    """A reply to the questions as a whole."""


class Forced(Value, tag="forced", frozen=True):
    """The user would go on, though the request is still ambiguous."""


class Seeded(Value, tag="seeded", frozen=True):
    seed: Seed


class Prepared(Value, tag="prepared", frozen=True):
    files: dict[str, str]


class Executed(Value, tag="executed", frozen=True):
    result: ExecutionResult
    files: dict[str, str]
    findings: tuple[Finding, ...]


class Checked(Value, tag="checked", frozen=True):
    findings: tuple[Finding, ...]
    refused_commands: tuple[str, ...] = ()


class Judged(Value, tag="judged", frozen=True):
    opinion: Opinion


class Voted(Value, tag="voted", frozen=True):
    votes: tuple[Opinion, ...]


class Evaluated(Value, tag="evaluated", frozen=True):
    result: EvaluationResult


class Evolved(Value, tag="evolved", frozen=True):
    seed: Seed
    evolution: Evolution


class Stopped(Value, tag="stopped", frozen=True):
    reason: StopReason
    detail: str = ""


Event: TypeAlias = (
    Began
    | Interviewed
    | Answered
    | Forced
    | Seeded
    | Prepared
    | Executed
    | Checked
    | Judged
    | Voted
    | Evaluated
    | Evolved
    | Stopped
)

_ALLOWED: dict[type[Event], tuple[Stage | None, ...]] = {
    Began: (None, *PHASE_OF),
    Interviewed: ("interview",),
    Answered: ("answers", "seed"),
    Forced: ("answers",),
    Seeded: ("seed",),
    Prepared: ("prepare",),
    Executed: ("execute",),
    Checked: ("check",),
    Judged: ("judge",),
    Voted: ("vote",),
    Evaluated: ("judge", "vote"),
    Evolved: ("evolve",),
    Stopped: (*PHASE_OF,),
}


def out_of_order(lineage: Lineage, what: str) -> OutOfOrder:
    if lineage.phase is not None:
        return OutOfOrder(f"{what} is out of order: {lineage.phase.value} is due")
    state = f"has stopped ({lineage.stop})" if lineage.stop else "has not begun"
    return OutOfOrder(f"{what} is out of order: the loop {state}")


def advance(lineage: Lineage, event: Event) -> Lineage:
    """The lineage after an event, or `InvalidInput` if the protocol does not allow it."""
    if lineage.awaiting not in _ALLOWED[type(event)]:
        raise out_of_order(lineage, repr(event.__struct_config__.tag))
    match event:
        case Began(request, terms, None):
            return Lineage(request, terms, "interview")
        case Began(request, terms, Seed() as seed):
            return Lineage(request, terms, "prepare", generations=(Generation(seed),))
        case Interviewed(result):
            due: Stage = "seed" if result.ready_for_seed else "answers"
            return replace(lineage, awaiting=due, interviews=(*lineage.interviews, result))
        case Answered():
            return _answered(lineage, event)
        case Forced():
            return replace(lineage, awaiting="seed")
        case Seeded(seed):
            return replace(lineage, awaiting="prepare", generations=(Generation(seed),))
        case Evolved(seed, evolution):
            check_descent(lineage.generations[-1].seed, seed)
            generations = (*lineage.generations, Generation(seed, evolution))
            return replace(lineage, awaiting="prepare", generations=generations)
        case Stopped(reason, detail):
            if reason == "passed" and not lineage.passed:
                raise InvalidInput("a loop passes only by an evaluation that passed")
            return replace(lineage, awaiting=None, stop=reason, detail=detail)
    due, latest = _grown(lineage.generations[-1], event)
    return replace(lineage, awaiting=due, generations=(*lineage.generations[:-1], latest))


def _answered(lineage: Lineage, event: Answered) -> Lineage:
    *earlier, last = lineage.interviews
    history = last.conversation_history
    if event.remark:
        history += (Exchange("\n".join(last.questions), event.remark),)
    last = replace(last, answers=event.answers, conversation_history=history)
    return replace(lineage, awaiting="interview", interviews=(*earlier, last))


def _grown(latest: Generation, event: Event) -> tuple[Stage, Generation]:
    match event:
        case Prepared(files):
            return "execute", replace(latest, files_before=files)
        case Executed(result, files, findings):
            return "check", replace(latest, execution=result, files=files, findings=findings)
        case Checked(findings, refused):
            findings = (*latest.findings, *findings)
            return "judge", replace(latest, findings=findings, refused_commands=refused)
        case Judged(opinion):
            return "vote", replace(latest, judgement=opinion)
        case Voted(votes):
            return "vote", replace(latest, votes=votes)
        case Evaluated(result):
            return "evolve", replace(latest, evaluation=result)
    raise InvalidInput(f"{event!r} is no event of a generation")


class LineageKey(StateKey[Lineage, Event]):
    """It belongs to the thread, because the engine makes a run of each phase."""

    KEY = "ouroboros.lineage"
    SCOPE = Scope.Thread

    @classmethod
    def apply(cls, value: Lineage, update: Event) -> Lineage:
        return advance(value, update)


def lineage_of(log: Log, run_id: UUID | str) -> Lineage | None:
    """A loop as far as it has come, or None if the run is no loop. It needs no agent's code."""
    run = log.run(run_id)
    if not any(name == PROMPT_NAME for name, _ in run.prompts):
        return None
    # Until a run has begun, the key holds its thread's last loop, whose pass is not this one's.
    begun = run.thread is None or any(
        isinstance(part, ToolResult) and not part.is_error
        for message in log.messages(run_id)
        for part in message.parts
    )
    lineage = log.state(run_id, LineageKey)
    if lineage.stop is not None and not begun:
        lineage = Lineage()
    if run.status not in ("aborted", "failed") or lineage.stop is not None:
        return lineage
    stop: StopReason = "failed"
    if run.reason.startswith(BUDGETS):
        stop = "budget"
    elif run.reason.startswith("cancelled"):
        stop = "cancelled"
    return replace(lineage, awaiting=None, stop=stop, detail=run.reason)
