"""An agent that re-enacts recorded turns: its model and its tools answer from the recording."""

import asyncio
from collections.abc import AsyncGenerator, Iterable
from functools import cached_property
from typing import Any

from msgspec.structs import replace

from refold.agents.agent import Agent
from refold.agents.context import RunContext, ToolContext
from refold.agents.middleware import Middleware, Terminate
from refold.agents.tool import Tool
from refold.events.definitions import Definition, ToolDefinition
from refold.events.ids import RunId
from refold.events.messages import ToolResult
from refold.events.requests import Completion, Delta, Request, Settings, ToolSchema
from refold.providers.chat_format import Json, tool_from_chat, tool_to_chat
from refold.providers.transcripts import Exchange, Turn

RECORDING_ENDS = "the transcript has no reply here"


class Recording(Middleware):
    """The model, the tools and the middleware of any number of runs, each with its own turn."""

    name = "imported:transcript"

    def __init__(self) -> None:
        self.toolbox: dict[str, Tool[..., Any]] = {}
        """Shared, since a run that is resumed gets the code of any agent of its agent's name."""
        self._turns: dict[RunId, Turn] = {}
        any_tool = ToolSchema("recorded", "", {})
        self._tool = Tool(self._answer, any_tool, lambda _: {}, "ctx", {"effect": "idempotent"})

    def add(self, run_id: RunId, turn: Turn) -> None:
        self._turns[run_id] = turn
        self.toolbox |= dict.fromkeys(_called([turn]), self._tool)

    async def before_model(self, ctx: RunContext) -> Terminate | None:
        exchanges = await self._exchanges(ctx.run_id)
        return None if ctx.iteration < len(exchanges) else Terminate(RECORDING_ENDS)

    async def stream(self, request: Request) -> AsyncGenerator[Delta | Completion, None]:
        exchange = (await self._exchanges(request.run_id))[request.iteration]
        yield Completion(exchange.reply.parts, "tool_use" if exchange.results else "end_turn")

    async def _answer(self, ctx: ToolContext) -> ToolResult:
        return (await self._exchanges(ctx.run_id))[ctx.iteration].results[ctx.call_id]

    async def _exchanges(self, run_id: RunId) -> list[Exchange]:
        if run_id not in self._turns:
            # Another process died with this run. Make nothing up: closing will let go of it.
            await asyncio.Event().wait()
        return self._turns[run_id].exchanges


class RecordedAgent(Agent, frozen=True, eq=False, kw_only=True):
    """Its tools are as the transcript has them, whether or not a live agent's could be so."""

    model: Recording
    schemas: tuple[ToolSchema, ...] = ()

    @cached_property
    def toolbox(self) -> dict[str, Tool[..., Any]]:
        return self.model.toolbox

    @cached_property
    def related(self) -> dict[str, Agent]:
        return {}

    def _define(self) -> Definition:
        plain = Agent(self.name, self.model, self.prompt, middleware=self.middleware)
        return replace(
            plain.recorded.definition,
            max_iterations=1_000_000,
            # Giving a recorded result again is safe; nothing says that the tool only read.
            tools=tuple(ToolDefinition(schema, "idempotent") for schema in self.schemas),
            settings=self.settings,
            imported=True,
        )


def recorded_agent(
    name: str, recording: Recording, prompt: str, tools: list[Json], turns: list[Turn]
) -> Agent:
    """Tools that were called but not declared get an empty schema."""
    functions = (tool for tool in tools if tool.get("type", "function") == "function")
    schemas = {schema.name: schema for schema in map(tool_from_chat, functions)}
    for called in _called(turns):
        schemas.setdefault(called, ToolSchema(called, "", {"type": "object"}))
    usual = [tool_to_chat(schema) for schema in schemas.values()] == tools
    return RecordedAgent(
        name,
        model=recording,
        prompt=prompt,
        middleware=[recording],
        settings=None if usual else Settings(extra={"tools": tools}),
        schemas=tuple(schemas.values()),
    )


def declared_tools(definition: Definition) -> list[Json]:
    """An agent's tools in chat format; if it is a recorded one, as its transcript gave them."""
    if definition.imported and definition.settings and definition.settings.extra:
        return list(definition.settings.extra["tools"])
    return [tool_to_chat(tool.schema) for tool in definition.tools]


def _called(turns: Iterable[Turn]) -> list[str]:
    return [call.name for turn in turns for each in turn.exchanges for call in each.reply.calls]
