"""The protocol one phase at a time, for hosts that hold the conversation themselves."""

import asyncio
from collections.abc import Awaitable, Callable
from concurrent.futures import ThreadPoolExecutor
from contextvars import copy_context
from functools import partial, reduce, wraps
from typing import Concatenate, ParamSpec, Protocol, TypeVar, runtime_checkable
from uuid import uuid4

from msgspec.structs import replace

from refold import InvalidInput, Log, PendingItem, RefoldError, Runtime
from refold.ouroboros.driver import Order
from refold.ouroboros.lineage import (
    Answered,
    Event,
    Forced,
    Generation,
    Lineage,
    advance,
    lineage_of,
    out_of_order,
)
from refold.ouroboros.loop import Ouroboros
from refold.ouroboros.results import (
    EvaluationResult,
    ExecutionResult,
    InterviewResult,
    Phase,
    Question,
)
from refold.ouroboros.seed import Seed

P = ParamSpec("P")
T = TypeVar("T")


@runtime_checkable
class OuroborosProtocol(Protocol):
    def interview(self, user_input: str) -> InterviewResult: ...
    def interview_structured(self, user_input: str) -> tuple[Question, ...] | None: ...
    def generate_seed(self, interview: InterviewResult) -> Seed: ...
    def execute(self, seed: Seed) -> ExecutionResult: ...
    def evaluate(self, seed: Seed, execution: ExecutionResult) -> EvaluationResult: ...
    def evolve(self, seed: Seed, evaluation: EvaluationResult) -> Seed | None: ...
    def set_persona_prompt(self, text: str | None) -> None: ...


class Waiting(RefoldError):
    """The phase waits for a person. Decide on `pending`, and make the same call again."""

    def __init__(self, pending: tuple[PendingItem, ...]) -> None:
        super().__init__(f"waiting for a decision on {', '.join(item.id for item in pending)}")
        self.pending = pending


def _awaitable(
    method: Callable[Concatenate["OuroborosEngine", P], T],
) -> Callable[Concatenate["OuroborosEngine", P], Awaitable[T]]:
    @wraps(method)
    async def in_thread(engine: "OuroborosEngine", /, *args: P.args, **kwargs: P.kwargs) -> T:
        # Phases that wait in the event loop's own pool would leave none of it to their runs.
        pool = ThreadPoolExecutor(1, "refold-ouroboros")
        call = pool.submit(copy_context().run, partial(method, engine, *args, **kwargs))
        pool.shutdown(wait=False)
        return await asyncio.wrap_future(call)

    return in_thread


class OuroborosEngine:
    """Each phase is a run on one thread, so an engine made for the same thread goes on with it.

    What a method is given must be what the phase before it returned: nobody can hand in a seed
    that asks less, or a result that never happened. A phase goes on without its caller after a
    decision or a restart, so the call that ended last may be made again for its result.
    """

    def __init__(
        self,
        runtime: Runtime,
        loop: Ouroboros,
        *,
        thread: str | None = None,
        account: str | None = None,
    ) -> None:
        self.thread = thread or f"ouroboros-{uuid4()}"
        self._runtime, self._loop, self._account = runtime, loop, account

    @property
    def lineage(self) -> Lineage:
        """As the last phase that has ended left it."""
        return self._standing()[1]

    def set_persona_prompt(self, text: str | None) -> None:
        self._loop = replace(self._loop, persona=text)

    def interview(self, user_input: str) -> InterviewResult:
        """Begin with a request, or reply to the questions of the call before."""
        event: Event = Answered((), user_input)
        if self.lineage.phase is None:
            event = self._loop.beginning(user_input)
        return self._run(Phase.Interview, event).interviews[-1]

    def interview_structured(self, user_input: str) -> tuple[Question, ...] | None:
        """Just after `interview` with the same input, this asks no model."""
        lineage = self.lineage
        said = [lineage.request, *(each.user for each in lineage.dialogue)][-1]
        last = lineage.interview
        if last is None or lineage.generations or said != user_input:
            last = self.interview(user_input)
        return last.structured or None

    def generate_seed(self, interview: InterviewResult, *, force: bool = False) -> Seed:
        """Refused while the request is ambiguous, unless forced."""
        lineage = self.lineage
        if lineage.interview is None:
            raise out_of_order(lineage, "seed")
        _same("interview", interview, lineage.interview)
        if lineage.awaiting == "prepare" and len(lineage.generations) == 1:
            return lineage.generations[0].seed
        forced = [Forced()] * (force and lineage.awaiting == "answers")
        return self._run(Phase.Seed, *forced).generations[-1].seed

    def execute(self, seed: Seed) -> ExecutionResult:
        """With no loop under way, this begins one from the seed."""
        lineage = self.lineage
        if lineage.phase is None:
            lineage = self._run(Phase.Execute, self._loop.beginning(seed))
        elif self._generation(lineage, Phase.Execute, seed).execution is None:
            lineage = self._run(Phase.Execute)
        elif lineage.phase is not Phase.Evaluate:
            raise out_of_order(lineage, "execute")
        return _found(lineage.generations[-1].execution, lineage)

    def evaluate(self, seed: Seed, execution: ExecutionResult) -> EvaluationResult:
        lineage = self.lineage
        latest = self._generation(lineage, Phase.Evaluate, seed)
        if latest.execution is None:
            raise out_of_order(lineage, "evaluate")
        _same("execution", execution, latest.execution)
        if latest.evaluation is None:
            lineage = self._run(Phase.Evaluate)
        return _found(lineage.generations[-1].evaluation, lineage)

    def evolve(self, seed: Seed, evaluation: EvaluationResult) -> Seed | None:
        """The next seed, or None if the loop has stopped: `lineage.stop` says why."""
        lineage = self.lineage
        evolved = lineage.awaiting == "prepare" and len(lineage.generations) > 1
        evolved = evolved and seed != lineage.generations[-1].seed
        before = replace(lineage, generations=lineage.generations[:-1]) if evolved else lineage
        parent = self._generation(before, Phase.Evolve, seed)
        if parent.evaluation is None:
            raise out_of_order(lineage, "evolve")
        _same("evaluation", evaluation, parent.evaluation)
        if not (evolved or lineage.stop):
            lineage = self._run(Phase.Evolve)
        return None if lineage.stop else lineage.generations[-1].seed

    ainterview = _awaitable(interview)
    ainterview_structured = _awaitable(interview_structured)
    agenerate_seed = _awaitable(generate_seed)
    aexecute = _awaitable(execute)
    aevaluate = _awaitable(evaluate)
    aevolve = _awaitable(evolve)

    @property
    def _log(self) -> Log:
        log = self._runtime.log
        return log if self._account is None else log.for_account(self._account)

    def _standing(self) -> tuple[str, Lineage]:
        """The id of the run that is due, which is that of any under way, and the lineage."""
        log, name = self._log, self._loop.name
        for run in log.runs(thread=self.thread, agent=name, newest_first=True):
            if run.account == self._account and run.status not in ("running", "waiting"):
                return f"after {run.run_id}", lineage_of(log, run.run_id) or Lineage()
        return f"{name} on {self.thread}", Lineage()

    def _generation(self, lineage: Lineage, phase: Phase, seed: Seed) -> Generation:
        """The latest, which must be that of the seed."""
        if not lineage.generations:
            raise out_of_order(lineage, phase.value)
        latest = lineage.generations[-1]
        given = replace(seed, created_at=latest.seed.created_at)
        if given != latest.seed:  # a person's own seed has since gained the loop's criteria
            taken_up = self._loop.beginning(given).seed
            _same("seed", taken_up, latest.seed)
        return latest

    def _run(self, phase: Phase, *events: Event) -> Lineage:
        run_id, lineage = self._standing()
        if (lineage := reduce(advance, events, lineage)).phase is not phase:
            raise out_of_order(lineage, phase.value)
        result = self._runtime.run(
            self._loop.agent,
            Order(events, phase).as_input(),
            run_id=run_id,
            thread=self.thread,
            account=self._account,
        )
        if result.status == "waiting":
            raise Waiting(result.pending)
        lineage = lineage_of(self._log, result.run_id) or Lineage()
        unmade = phase is Phase.Seed and not lineage.generations
        if unmade or lineage.stop in ("budget", "cancelled", "failed"):
            raise _stopped(lineage)
        return lineage


def _same(what: str, given: object, recorded: object) -> None:
    if given != recorded:
        raise InvalidInput(f"this is not the {what} that the loop has recorded")


def _stopped(lineage: Lineage) -> RefoldError:
    return RefoldError(f"the loop has stopped ({lineage.stop}): {lineage.detail}")


def _found(value: T | None, lineage: Lineage) -> T:
    if value is None:
        raise _stopped(lineage)
    return value
