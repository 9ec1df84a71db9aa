"""Giving the run, or a task, to another agent."""

from msgspec.structs import replace

from refold.actors.decisions.planning import wanted_agent
from refold.actors.errands.findings import Findings
from refold.actors.journal import Journal
from refold.actors.scope import RunScope
from refold.events import run as ev
from refold.events.ids import RunId, derive
from refold.events.messages import Message, Text
from refold.projections.state import RunState
from refold.store.interface import Claim


async def hand_off(scope: RunScope, state: RunState) -> Findings:
    name = wanted_agent(state) or state.start.agent
    if (agent := scope.services.catalog.find(state, name)) is None:
        return [ev.CodeMissing("agent", name)]
    await scope.services.define(agent.recorded)
    return [ev.HandedOff(name, agent.recorded.digest)]


async def delegate(scope: RunScope, state: RunState) -> Findings:
    """Start a child run, with what is left of this run's budget."""
    call, services = state.calls[state.answered], scope.services
    tool = scope.tool(state, call)
    if tool is None or tool.agent is None:
        return [ev.CodeMissing("tool", call.proposal.name)]
    await services.define(tool.agent.recorded)
    parent = ev.Parent(
        state.id,
        state.start.agent,
        1 + (state.start.parent.depth if state.start.parent else 0),
        *state.allowance(call.tool is not None and call.tool.background),
        state.budget.deadline,
        state.forbid,
        state.caution,
    )
    start = replace(
        state.start,
        agent=tool.agent.name,
        definition=tool.agent.recorded.digest,
        input=(Message("user", (Text(call.prompt),)),),
        ticket=None,
        parent=parent,
        fork=None,
    )
    child = RunId.of(derive("child", state.id, state.steps - 1, call.index))
    scope.adopt(child, tool.agent)
    return [
        Journal.new(services, child, start, services.now()).append(Claim.GUEST),
        ev.ChildStarted(state.steps - 1, call.index, child),
    ]
