"""What must hold, beyond the log, before a person's word on an unknown outcome is taken."""

from refold.actors.catalog import family
from refold.actors.scope import RunScope
from refold.actors.services import Services
from refold.agents.agent import Agent
from refold.agents.context import OpenCase
from refold.events.errors import InvalidInput, NotFound
from refold.events.ids import RunId
from refold.events.run import Decided
from refold.projections.loading import Given, fold_run, timeline_of
from refold.projections.state import RunState

STILL_RUNNING = (
    "its attempt is still running, or being reconciled: wait for that, or stop its process"
)


def _read(services: Services, run_id: RunId) -> RunState:
    loader = services.loader
    return fold_run(run_id, timeline_of(loader.checked(run_id.bytes)), Given(loader))


class _Lent(RunScope):
    """An agent's code that is only consulted, so the runtime takes up none of its runs."""

    def __init__(self, services: Services, agent: Agent) -> None:
        super().__init__(services, lambda *_: None)
        self._family = list(family(agent))

    def agent(self, state: RunState) -> Agent | None:
        return next((a for a in self._family if a.name == state.agent.definition.name), None)


async def vet(
    services: Services, run_id: RunId, decision: Decided, account: str | None, agent: Agent | None
) -> None:
    """Whatever the log alone can refuse is left to the run's actor."""
    state = await services.io.run(_read, services, run_id)
    if account not in (None, state.start.account):
        raise NotFound(f"there is no run {run_id}")
    item = state.items.get(decision.item)
    if item is None or item.call is None or item.shown.kind != "unknown_outcome":
        return
    call = state.calls[item.call]
    attempt = run_id, state.steps - 1, call.index, call.attempt
    if decision.choice != "result" and await services.stragglers.runs_anywhere(attempt):
        raise InvalidInput(f"{item.shown.id} cannot be settled as not done: {STILL_RUNNING}")
    if decision.changes is not None:
        scope = RunScope(services, lambda *_: None) if agent is None else _Lent(services, agent)
        case: OpenCase[object, object] | None = await scope.open_case(state, call)
        if case is None:
            raise InvalidInput("case updates need a call with a case, and a runtime with its agent")
        for update in decision.changes.case:
            case.update(update)
