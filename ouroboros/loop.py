"""The whole loop, as users set it up."""

import os
import shutil
from collections.abc import Mapping, Sequence
from functools import cached_property
from itertools import cycle
from pathlib import Path
from typing import Any
from uuid import UUID

import msgspec
from msgspec import Struct
from msgspec.structs import replace

from refold import Agent, InvalidInput, Model, Price, Prompt, RunHandle, Runtime, Settings, Stop
from refold.ouroboros import evidence, evolution, interview
from refold.ouroboros.checks import Check, schema_validator
from refold.ouroboros.driver import Driver, DriverModel, Order
from refold.ouroboros.evaluation import MIN_VOTES
from refold.ouroboros.lineage import PROMPT_NAME, Began, LineageKey, Terms
from refold.ouroboros.seed import MAX_CRITERIA, Criterion, Seed

MAX_GENERATIONS = 30
MAX_ROUNDS = 50
_STEPS = 1_000
"""More than any loop within those limits takes, even at low effort."""


class Ouroboros(Struct, frozen=True, eq=False, dict=True):
    """It holds no state. Give its `agent` to the runtime, so that its runs resume."""

    model: str | Model
    """It interviews, writes the seed and evolves it, and by default judges and works as well."""
    worker: Agent | None = None
    folder: str | os.PathLike[str] = "."
    """Where commands run and expected files are looked for."""
    criteria: Sequence[Criterion] = ()
    """Added to every seed."""
    checks: Mapping[str, Check] = {}
    """Python checks, by the names that criteria give."""
    context: str = ""
    """What exists already, if the work is to build on something."""
    judge: str | Model | None = None
    voters: Sequence[str | Model] = ()
    """By default the judge's model, three times."""
    consensus: bool = False
    """Put every pass to the vote."""
    max_rounds: int = 5
    force: bool = False
    """Go on if the request is still ambiguous when the interview ends."""
    max_evolutions: int = 3
    stop: Stop | None = None
    """The budget of the whole loop."""
    prices: Mapping[str, Price] = {}
    settings: Settings | None = None
    """For every model call but those of a `worker`, which has its own."""
    persona: str | None = None
    """Goes ahead of the prompt of the same calls."""
    name: str = "ouroboros"
    """Unfinished loops find their code by it, so two set-ups on one log need two names."""

    def __post_init__(self) -> None:
        if not 0 <= self.max_evolutions < MAX_GENERATIONS:
            raise InvalidInput(f"max_evolutions must be from 0 to {MAX_GENERATIONS - 1}")
        if not 0 <= self.max_rounds <= MAX_ROUNDS:
            raise InvalidInput(f"max_rounds must be from 0 to {MAX_ROUNDS}")
        if len(self.criteria) > MAX_CRITERIA // 2:
            raise InvalidInput(f"a loop has at most {MAX_CRITERIA // 2} criteria of its own")
        if 0 < len(self.voters) < MIN_VOTES:
            raise InvalidInput(f"a vote needs at least {MIN_VOTES} voters")
        self._check_runnable(self.criteria)
        _ = self.agent

    @cached_property
    def terms(self) -> Terms:
        worker = self.worker
        terms = Terms(
            _folder(self.folder),
            self.max_rounds,
            self.max_evolutions,
            self.consensus,
            self.force,
            worker is not None and bool(worker.tools or worker.handoffs),
            self.context,
            tuple(self.criteria),
        )
        return _as_stored(terms, Terms)  # type: ignore[no-any-return]

    @cached_property
    def agent(self) -> Agent:
        """Run it with a request as its input, and read the outcome with `lineage_of`."""
        judge = self.judge or self.model
        ballots = enumerate(zip(self._voters(judge), cycle(evidence.VOTERS.items())), 1)
        roles = {
            "interviewer": (self.model, interview.INTERVIEWER, interview.InterviewReply),
            "seed_writer": (self.model, interview.SEED_WRITER, interview.SeedReply),
            "judge": (judge, evidence.JUDGE, evidence.JudgeReply),
            "evolver": (self.model, evolution.EVOLVER, evolution.EvolveReply),
            **{
                f"vote_{n}": (
                    model,
                    f"{evidence.JUDGE}\nYou are the {role}. {stance}",
                    evidence.JudgeReply,
                )
                for n, (model, (role, stance)) in ballots
            },
        }
        agents = {name: self._role(name, *role) for name, role in roles.items()}
        agents["worker"] = self.worker or self._role("worker", self.model, "Do the task.", None)
        return Agent(
            self.name,
            DriverModel(),
            Prompt("Interview, seed, execute, evaluate, evolve.", PROMPT_NAME),
            Driver(agents, self.checks, self.terms).tools(),
            _STEPS,
            stop=self.stop,
            prices={DriverModel.name: Price(input=0, output=0)},
            keys=[LineageKey],
        )

    def start(
        self,
        runtime: Runtime,
        request: str | Seed,
        *,
        folder: str | os.PathLike[str] | None = None,
        run_id: UUID | str | None = None,
        account: str | None = None,
    ) -> RunHandle:
        """Start a loop. A seed skips the interview. Loops that run at once need a folder each."""
        order = Order((self.beginning(request, folder),))
        return runtime.start(self.agent, order.as_input(), run_id=run_id, account=account)

    async def astart(
        self,
        runtime: Runtime,
        request: str | Seed,
        *,
        folder: str | os.PathLike[str] | None = None,
        run_id: UUID | str | None = None,
        account: str | None = None,
    ) -> RunHandle:
        order = Order((self.beginning(request, folder),))
        return await runtime.astart(self.agent, order.as_input(), run_id=run_id, account=account)

    def beginning(self, request: str | Seed, folder: str | os.PathLike[str] | None = None) -> Began:
        """The first event of a loop, or `InvalidInput` for a request that could never be met."""
        terms = self.terms if folder is None else replace(self.terms, folder=_folder(folder))
        if not isinstance(request, Seed):
            if not request.strip():
                raise InvalidInput("the request is empty")
            return Began(request, terms)
        seed = _as_stored(request, Seed)
        seed = replace(
            seed,
            acceptance_criteria=(*seed.acceptance_criteria, *terms.criteria),
            workspace_context=seed.workspace_context or self.context,
        )
        self._check_runnable(seed.acceptance_criteria)
        if seed.output_schema is not None:
            schema_validator(seed.output_schema)
        return Began(seed.original_request or seed.goal, terms, seed)

    def _check_runnable(self, criteria: Sequence[Criterion]) -> None:
        """No work could pass such a check, and the worker would never be told why."""
        programs = (each.verify_command[0] for each in criteria if each.verify_command)
        for program in dict.fromkeys(programs):
            if "/" not in program and not shutil.which(program):
                raise InvalidInput(f"a check runs {program!r}, which is not on the PATH")
        if unknown := {each.check for each in criteria if each.check} - self.checks.keys():
            raise InvalidInput(f"the loop has no Python check named {min(unknown)!r}")

    def _voters(self, judge: str | Model) -> Sequence[str | Model]:
        """Without those of the worker's provider, if enough remain."""
        voters = self.voters or [judge] * len(evidence.VOTERS)
        own = _provider(self.worker.model if self.worker else self.model)
        others = [each for each in voters if _provider(each) != own]
        return others if len(others) >= MIN_VOTES else voters

    def _role(self, role: str, model: str | Model, prompt: str, output: Any) -> Agent:
        if self.stop and self.stop.cost is not None and _name(model) not in self.prices:
            raise InvalidInput(f"stop.cost needs a price for the model {_name(model)!r}")
        return Agent(
            f"{self.name}.{role}",
            model,
            Prompt("\n\n".join(filter(None, [self.persona, prompt])), f"{PROMPT_NAME}.{role}"),
            output=output,
            settings=self.settings,
            prices=self.prices,
            max_iterations=10,
        )


def _name(model: str | Model) -> str:
    return model if isinstance(model, str) else model.name


def _provider(model: str | Model) -> str:
    return _name(model).partition(":")[0].removesuffix("-responses")


def _folder(folder: str | os.PathLike[str]) -> str:
    if not Path(folder).is_dir():
        raise InvalidInput(f"there is no folder {os.fspath(folder)!r}")
    return str(Path(folder).resolve())


def _as_stored(value: object, kind: Any) -> Any:
    """Constructors check no types, and a wrong one should not wait to fail a run."""
    try:
        return msgspec.json.decode(msgspec.json.encode(value), type=kind)
    except (TypeError, UnicodeError, msgspec.ValidationError) as error:
        raise InvalidInput(str(error)) from None
