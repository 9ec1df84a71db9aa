"""Today's code for one run: its agent, tools and models, and the contexts that they are given."""

from collections.abc import Callable
from contextlib import suppress
from typing import Any

from refold.actors.services import Services
from refold.agents.agent import Agent
from refold.agents.context import Keys, OpenCase, RunContext, ToolContext
from refold.agents.model import Model, ModelError
from refold.agents.tool import Tool
from refold.events.errors import InvalidInput
from refold.events.ids import RunId
from refold.events.run import CaseRef, Decided, Input, SavedKey
from refold.events.values import describe
from refold.projections.state import Call, Recorded, RunState, Step
from refold.projections.turns import case_stream


class RunScope:
    def __init__(self, services: Services, adopt: Callable[[RunId, Agent], None]) -> None:
        self.services = services
        self.adopt = adopt
        """Gives a child run its agent and this run's context variables."""
        self._recorded: Recorded | None = None
        self._agent: Agent | None = None
        self._keys: Keys = {}

    def agent(self, state: RunState) -> Agent | None:
        if self._recorded is not state.agent or self._agent is None:
            find = self.services.catalog.find
            self._recorded, self._agent = state.agent, find(state, state.agent.definition.name)
            agents = (find(state, state.start.agent), self._agent)
            self._keys = {name: key for a in agents if a for name, key in a.key_types.items()}
        return self._agent

    def tool(self, state: RunState, call: Call) -> Tool[..., Any] | None:
        agent = self.agent(state)
        return agent.toolbox.get(call.proposal.name) if agent and call.tool else None

    def model(self, state: RunState, step: Step) -> Model:
        if (agent := self.agent(state)) is None:
            raise ModelError(f"the code has no agent {state.agent.definition.name!r}")
        return self.services.catalog.model(agent, state, step)

    def keys(self, state: RunState) -> Keys:
        self.agent(state)
        return self._keys

    def context(self, state: RunState, *, read_only: bool = False) -> RunContext:
        return RunContext(state, self.keys(state), self.services.deps, read_only=read_only)

    def tool_context(self, state: RunState, call: Call) -> ToolContext:
        services = self.services
        return ToolContext(
            state, self.keys(state), services.deps, call, services.destinations, services.log
        )

    async def current_case(self, state: RunState, workflow: str, case_id: str) -> CaseRef:
        services = self.services
        stream = case_stream(state.start.account, workflow, case_id)
        return CaseRef(workflow, case_id, await services.io.run(services.store.head, stream))

    async def open_case(self, state: RunState, call: Call) -> OpenCase[Any, Any] | None:
        tool, ref, services = self.tool(state, call), call.case, self.services
        if tool is None or tool.case is None or ref is None or call.tool is None:
            return None
        stream = case_stream(state.start.account, ref.workflow, ref.case_id)
        _, trail = await services.io.run(services.cases.read, stream, ref.expected_revision)
        return OpenCase(tool.case[0], ref, trail, call.tool.effect != "read")

    def check(self, state: RunState, event: Input) -> None:
        """Refuse edited arguments that the tool could not take, where its code is at hand."""
        if not (isinstance(event, Decided) and event.choice == "approve" and event.content):
            return
        index = state.items[event.item].call if event.item in state.items else None
        if index is not None and (tool := self.tool(state, state.calls[index])):
            try:
                tool.parse(str(event.content))
            except Exception as error:
                raise InvalidInput(f"the edited arguments do not fit: {describe(error)}") from None

    def saved_keys(self, state: RunState) -> dict[str, SavedKey] | None:
        """The thread's keys, as values where today's code can work them out."""
        saved = {}
        for name, trail in state.trails.items():
            if trail.thread:
                if key := self.keys(state).get(name):
                    with suppress(InvalidInput):
                        trail.settle(key)
                saved[name] = trail.save()
        return saved or None
