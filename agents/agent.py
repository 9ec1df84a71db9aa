"""An agent: a model, a prompt, tools and the rules that they run under."""

import re
from collections import Counter
from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import cached_property
from typing import Any, Unpack

from msgspec import Struct
from msgspec.structs import replace

from refold.agents.context import Keys, ToolContext
from refold.agents.middleware import Chain, Middleware
from refold.agents.model import Model
from refold.agents.output import OutputType
from refold.agents.tool import Tool, ToolOptions, tool
from refold.events.codec import digest_of
from refold.events.definitions import Compaction, Definition, Price, Prompt, Retry, Risk, Stop
from refold.events.errors import InvalidInput
from refold.events.requests import Settings
from refold.events.values import checked
from refold.projections.builtin import BUILTIN_KEYS
from refold.projections.keys import StateKey, check_declaration
from refold.projections.state import Recorded

_NAME = re.compile(r"[^\x00-\x1f!][^\x00-\x1f]{0,47}")


class Agent(Struct, frozen=True, eq=False, dict=True, weakref=True):
    """It holds no state, so one agent serves any number of runs."""

    name: str
    """Unfinished runs find their code by this name."""
    model: str | Model
    prompt: str | Prompt = ""
    tools: Sequence[Callable[..., Any]] = ()
    max_iterations: int = 50
    output: Any = None
    """The type of the final answer. Without one it is text."""
    settings: Settings | None = None
    fallbacks: Sequence[str | Model] = ()
    retry: Retry = Retry()
    stop: Stop | None = None
    prices: Mapping[str, Price] | None = None
    """By the name of the model."""
    compaction: Compaction | None = None
    middleware: Sequence[Middleware] = ()
    keys: Sequence[type[StateKey[Any, Any]]] = ()
    handoffs: Sequence["Agent | str"] = ()
    """The agents that the model may hand the thread to. Use names where they form a cycle."""
    forbid: Sequence[Risk] = ()
    version: str = "1"

    def __post_init__(self) -> None:
        try:
            for name in ("tools", "fallbacks", "middleware", "keys", "handoffs", "forbid"):
                if not isinstance(getattr(self, name), list | tuple):
                    raise InvalidInput(f"{name} must be a list")
            if not all(isinstance(to, Agent | str) for to in self.handoffs):
                raise InvalidInput("a handoff is to an agent, or to the name of one")
            _ = self.recorded, self.key_types
        except (TypeError, InvalidInput) as error:
            raise InvalidInput(f"the agent {self.name!r} is declared wrongly: {error}") from None

    def __repr__(self) -> str:
        return f"<Agent {self.name}>"

    def as_tool(
        self, *, background: bool = False, **options: Unpack[ToolOptions]
    ) -> Tool[..., Any]:
        """A tool that gives its `prompt` to this agent, in a child run.

        In the background, the call returns at once and the child's answer arrives as a message.
        """
        if unfit := options.keys() & {"effect", "timeout", "case"}:
            raise InvalidInput(f"a sub-agent has no {min(unfit)}: its own tools and limits do")

        def delegate(prompt: str) -> str:
            raise InvalidInput("a sub-agent runs only inside a run")

        defaults: ToolOptions = {
            "name": _tool_name(self.name),
            "description": f"Give a task to the agent {self.name}.",
            "risk": "read_only",  # what the child does passes the gate call by call
        }
        delegating = tool(delegate, **(defaults | options))
        delegating.agent = self
        delegating.definition = replace(
            delegating.definition, agent=self.name, background=background
        )
        return delegating

    @cached_property
    def models(self) -> tuple[str | Model, ...]:
        models = (self.model, *self.fallbacks)
        for model in models:
            if not isinstance(model, str | Model):
                raise InvalidInput(f"{model!r} is neither a model nor the name of one")
        return models

    @cached_property
    def toolbox(self) -> dict[str, Tool[..., Any]]:
        tools = [each if isinstance(each, Tool) else tool(each) for each in self.tools]
        tools += [_transfer(to if isinstance(to, str) else to.name) for to in self.handoffs]
        _refuse_repeats("tools are named", (each.name for each in tools))
        for each in tools:
            each.in_use = True
        return {each.name: each for each in tools}

    @cached_property
    def chain(self) -> Chain:
        return Chain(self.middleware)

    @cached_property
    def key_types(self) -> Keys:
        shared = {key for each in self.middleware for key in each.keys} - set(self.keys)
        keys = [*self.keys, *shared]
        for key in keys:
            if not (isinstance(key, type) and issubclass(key, StateKey)):
                raise InvalidInput(f"{key!r} is not a subclass of StateKey")
            if key not in BUILTIN_KEYS.values():
                check_declaration(key)
        _refuse_repeats("state keys are named", (*BUILTIN_KEYS, *(key.KEY for key in keys)))
        return BUILTIN_KEYS | {key.KEY: key for key in keys}

    @cached_property
    def output_type(self) -> OutputType | None:
        return None if self.output in (None, str) else OutputType(self.output)

    @cached_property
    def related(self) -> dict[str, "Agent"]:
        """Its sub-agents and the agents that it hands off to."""
        agents = (*(each.agent for each in self.toolbox.values()), *self.handoffs)
        return {agent.name: agent for agent in agents if isinstance(agent, Agent)}

    @cached_property
    def recorded(self) -> Recorded:
        definition = checked(self._define())
        _check_limits(definition)
        unknown = set(definition.stop.on_tool if definition.stop else ()) - self.toolbox.keys()
        if unknown and not self.handoffs:
            raise InvalidInput(f"stop.on_tool names {min(unknown)!r}, which is none of its tools")
        return Recorded(definition, digest_of(definition))

    def _define(self) -> Definition:
        return Definition(
            name=self.name,
            version=self.version,
            prompt=Prompt(self.prompt) if isinstance(self.prompt, str) else self.prompt,
            models=tuple(m if isinstance(m, str) else m.name for m in self.models),
            max_iterations=self.max_iterations,
            tools=tuple(each.definition for each in self.toolbox.values()),
            settings=self.settings,
            stop=self.stop,
            retry=self.retry,
            prices=dict(self.prices) if self.prices else None,
            output_schema=self.output_type.schema if self.output_type else None,
            compaction=self.compaction,
            forbid=tuple(self.forbid),
            hooks=self.chain.phases,
        )


def _tool_name(name: str) -> str:
    return re.sub(r"[^A-Za-z0-9_-]", "_", name)


def _transfer(name: str) -> Tool[..., Any]:
    async def transfer(ctx: ToolContext) -> str:
        ctx.handoff(name)
        return f"Transferred to {name}."

    description = f"Hand the conversation to the agent {name}."
    return tool(
        transfer, name=f"transfer_to_{_tool_name(name)}", description=description, effect="read"
    )


def _refuse_repeats(what: str, names: Iterable[str]) -> None:
    for name, count in Counter(names).items():
        if count > 1:
            raise InvalidInput(f"{count} {what} {name!r}")


def _check_limits(definition: Definition) -> None:
    if not _NAME.fullmatch(definition.name):
        raise InvalidInput("a name is 1 to 48 printable characters, and does not start with '!'")
    stop, compaction = definition.stop or Stop(), definition.compaction or Compaction()
    for name, value, above in (
        ("max_iterations", definition.max_iterations, 0),
        ("retry.attempts", definition.retry.attempts, 0),
        ("stop.tokens", stop.tokens, 0),
        ("stop.cost", stop.cost, 0),
        ("stop.seconds", stop.seconds, 0),
        ("stop.errors", stop.errors, 0),
        ("stop.repeats", stop.repeats, 1),
        ("compaction.tokens", compaction.tokens, 0),
        ("compaction.keep", compaction.keep, 0),
    ):
        if value is not None and not above < value < 1e12:
            raise InvalidInput(f"{name} must be more than {above} and less than 10**12")
    try:
        re.compile(stop.on_text or "")
    except re.error as error:
        raise InvalidInput(f"stop.on_text is not a regular expression: {error}") from None
    unpriced = set(definition.models) - set(definition.prices or ())
    if stop.cost is not None and unpriced:
        raise InvalidInput(f"stop.cost needs a price for the model {min(unpriced)!r}")
