"""The agents that a runtime has the code of, and their models."""

import asyncio
from collections.abc import Iterator
from contextlib import suppress

from refold.agents.agent import Agent
from refold.agents.model import Model
from refold.events.ids import RunId
from refold.projections.state import RunState, Step
from refold.providers.names import resolve_model


def family(agent: Agent) -> Iterator[Agent]:
    """An agent and all that it can reach, nearest first."""
    found = [agent]
    for each in found:
        found += [other for other in each.related.values() if other not in found]
        yield each


class Catalog:
    def __init__(self) -> None:
        self.agents: dict[str, Agent] = {}
        """The first of each name: the one that runs are resumed with."""
        self._namesakes: dict[RunId, Agent] = {}
        self._named: dict[str, Model] = {}
        self._lent: dict[RunId, Model] = {}

    def add(self, agent: Agent) -> list[str]:
        """Register an agent and its family. Returns the names that are new."""
        members = list(family(agent))
        for member in members:
            for model in member.models:
                self._resolve(model)
        new = {m.name: m for m in reversed(members) if m.name not in self.agents}
        self.agents |= new
        return list(new)

    def bind(self, run_id: RunId, agent: Agent) -> None:
        """A run keeps the very agent that it was given, even if another has the same name."""
        if self.agents.get(agent.name) is not agent:
            self._namesakes[run_id] = agent

    def lend(self, run_id: RunId, model: str | Model) -> None:
        """Give a fork a model that its agent does not have."""
        self._lent[run_id] = self._resolve(model)

    def unbind(self, run_id: RunId) -> None:
        self._lent.pop(run_id, None)
        self._namesakes.pop(run_id, None)

    def find(self, state: RunState, name: str) -> Agent | None:
        """The code of the run's first agent, or of one that it hands off to."""
        first = self.agents.get(state.start.agent)
        if self._namesakes:
            first = self._namesakes.get(state.id, first)
        if first is None or first.name == name:
            return first
        return next((a for a in family(first) if a.name == name), self.agents.get(name))

    def model(self, agent: Agent, state: RunState, step: Step) -> Model:
        """Today's model in the place of the recorded one, unless a hook named another."""
        if (lent := self._lent.get(state.id)) is not None and lent.name == step.model:
            return lent
        recorded = state.agent.definition.models
        if step.fallback < len(recorded) and recorded[step.fallback] == step.model:
            return self._resolve(agent.models[min(step.fallback, len(agent.models) - 1)])
        own = dict(zip(agent.recorded.definition.models, agent.models, strict=True))
        return self._resolve(own.get(step.model, step.model))

    def _resolve(self, model: str | Model) -> Model:
        if not isinstance(model, str):
            return model
        if model not in self._named:
            self._named[model] = resolve_model(model)
        return self._named[model]

    async def close(self) -> None:
        """Let models and tools give up the connections that they opened on this loop."""
        owners = [
            *self._named.values(),
            *(model for agent in self.agents.values() for model in agent.models),
        ]
        for owner in {id(each): each for each in owners if hasattr(each, "aclose")}.values():
            with suppress(Exception):
                await asyncio.wait_for(owner.aclose(), 5)
