"""Starting a fork: a run whose first event names the run and the step that it goes on from."""

from collections.abc import Mapping
from typing import TypedDict
from uuid import UUID

from msgspec.structs import replace

from refold.actors.dispatcher import Dispatcher
from refold.actors.inputs import MAX_NAME, check_name
from refold.agents.agent import Agent
from refold.agents.model import Model
from refold.agents.tool import content_of
from refold.events import codec
from refold.events.errors import AlreadyDecided, InvalidInput
from refold.events.ids import RunId
from refold.events.run import Fork, RunStarted
from refold.projections.loading import Loader, before_step
from refold.projections.state import RunState
from refold.projections.turns import read_queue, thread_stream


class ForkOptions(TypedDict, total=False):
    prompt: str | None
    model: str | Model | None
    results: Mapping[str | int, object] | None
    """Other results for the calls of the step before, by the tool's name or the call's number."""
    repeat: bool
    """Let calls that are not reads run unasked, though the source may have made them too."""
    run_id: UUID | str | None
    thread: str | None
    """A name that no thread has yet. Without one, it is made from the source's."""


async def start_fork(
    dispatcher: Dispatcher, source: RunId, code: Agent | str, at: int, options: ForkOptions
) -> tuple[RunId, Agent | str]:
    if unknown := options.keys() - ForkOptions.__optional_keys__:
        raise InvalidInput(f"a fork has no option {min(unknown)!r}")
    services, model = dispatcher.services, options.get("model")
    run_id, start = await services.io.run(_describe, services.loader, source, at, options)
    agent = code if isinstance(code, Agent) else services.catalog.agents.get(code)
    if agent is None:
        if not isinstance(model, str | None):
            raise InvalidInput(f"this runtime has no agent {code!r}, so give the model by name")
        await dispatcher.send(run_id, start)  # for a process that has the agent
        return run_id, code
    if isinstance(model, Model) or (model and model not in agent.recorded.definition.models):
        services.catalog.lend(run_id, model)
    await dispatcher.start(run_id, agent, start)
    return run_id, agent


def _describe(
    loader: Loader, source: RunId, at: int, options: ForkOptions
) -> tuple[RunId, RunStarted]:
    """Blocks. The fork's id and its first event."""
    state = before_step(loader, source, at)
    account, name, model = state.start.account, options.get("run_id"), options.get("model")
    run_id = RunId.new() if name is None else RunId.of(name, account)
    thread = options.get("thread")
    if thread is None:
        thread = f"{state.start.thread or state.id}"[: MAX_NAME - 50] + f"/fork-{run_id}"
    check_name("a thread", thread)
    queue = read_queue(loader.store, thread_stream(account, thread))
    if (queue.holder or queue.last) and not loader.store.head(run_id.bytes):
        raise AlreadyDecided(f"the thread {thread!r} is in use, and a fork needs a new one")
    if not isinstance(model, str | Model | None):
        raise InvalidInput(f"{model!r} is neither a model nor the name of one")
    if isinstance(model, str):
        check_name("a model's name", model)
    results = (options.get("results") or {}).items()
    fork = Fork(
        state.id,
        at,
        state.agent.digest,
        options.get("prompt"),
        model.name if isinstance(model, Model) else model,
        tuple((_call_named(state, call), content_of(value)) for call, value in results),
        options.get("repeat", False),
    )
    if len(dict(fork.results)) < len(fork.results):
        raise InvalidInput("a call was given two results")
    start = replace(state.start, input=(), thread=thread, ticket=None, parent=None, fork=fork)
    return run_id, codec.storable(start)


def _call_named(state: RunState, name: str | int) -> int:
    calls = state.calls
    found = [call.index for call in calls if name in (call.index, call.proposal.name)]
    if len(found) == 1:
        return found[0]
    made = ", ".join(f"{call.index} ({call.proposal.name})" for call in calls) or "none"
    raise InvalidInput(
        f"{name!r} names {len(found)} of the calls whose results step {state.steps} is the first"
        f" to see. Those are: {made}"
    )
