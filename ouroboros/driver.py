"""The loop as an agent. Its model decides nothing, and its tools are the phases.

Each step makes one stage's calls, and then calls the tool of the stage's phase. That tool turns
their results into events of the lineage, and returns the next step's calls for the model to make.
"""

import inspect
from collections.abc import AsyncGenerator, Awaitable, Mapping
from pathlib import Path
from typing import Any

import msgspec
from msgspec import Struct

from refold import (
    Agent,
    Completion,
    InvalidInput,
    Message,
    ModelError,
    Request,
    Text,
    Tool,
    ToolCall,
    ToolContext,
    ToolResult,
    tool,
)
from refold.ouroboros import stages
from refold.ouroboros.checks import Attempt, Check, check_command, finding_of
from refold.ouroboros.lineage import Began, Event, Lineage, LineageKey, Terms, advance
from refold.ouroboros.results import Finding, Phase
from refold.ouroboros.stages import Call, Result

CHECK_SECONDS = 600
"""The time limit of a Python check."""


class Order(Struct, frozen=True):
    """What a run of the loop is to do."""

    events: tuple[Event, ...] = ()
    only: Phase | None = None
    """End once this phase is over, and leave it to the caller to answer questions."""

    def as_input(self) -> Message:
        # Text from a user is never a system message, so it cannot pose as a seed with commands.
        return Message("system", (Text(msgspec.json.encode(self, order="sorted").decode()),))


class Move(Struct, frozen=True):
    calls: tuple[Call, ...] = ()
    text: str = ""


class DriverModel:
    name = "ouroboros:driver"

    async def stream(self, request: Request) -> AsyncGenerator[Completion, None]:
        move = Move((Call("begin", {}),))
        if request.iteration:
            last = next(each for each in reversed(request.messages) if each.role == "tool")
            if isinstance(result := last.parts[0], ToolResult) and result.is_error:
                raise ModelError(f"{result.name}: {result.text}")
            move = msgspec.json.decode(last.text, type=Move)
        calls = tuple(
            ToolCall("", call.tool, msgspec.json.encode(call.arguments).decode())
            for call in move.calls
        )
        yield Completion(calls, "tool_use") if calls else Completion((Text(move.text),))


class Driver:
    def __init__(self, roles: Mapping[str, Agent], checks: Mapping[str, Check], terms: Terms):
        self._roles, self._checks, self._terms = roles, checks, terms
        self._voters = [name for name in roles if name.startswith("vote_")]

    def tools(self) -> list[Tool[..., Any]]:
        def own(function: Any, name: str) -> Tool[..., Any]:
            return tool(function, name=name, effect="idempotent", risk="read_only")

        return [
            own(self.begin, "begin"),
            own(self.ask, "ask"),
            *(own(self.conclude, phase.value) for phase in Phase),
            *(agent.as_tool(name=name) for name, agent in self._roles.items()),
            tool(self.run_check, effect="read", timeout=CHECK_SECONDS),
            tool(self.run_command, effect="idempotent"),
            tool(self.run_proposed_command, approval=True),
        ]

    def begin(self, ctx: ToolContext) -> Move:
        """Take up what the run was started with."""
        start: Any = ctx.log.events(ctx.run_id)[0].event
        if [message.role for message in start.input] == ["system"]:
            order = msgspec.json.decode(start.input[0].text, type=Order)
        elif request := "\n".join(message.text for message in start.input).strip():
            order = Order((Began(request, self._terms),))
        else:
            raise InvalidInput("the request is empty")
        return self._go_on(ctx, order.events, order.only)

    def ask(self, ctx: ToolContext, question: str) -> str:
        """Put a question of the interview to the user."""
        return ctx.ask(question)

    def conclude(self, ctx: ToolContext, only: Phase | None = None) -> Move:
        """Record what the calls before this one have found."""
        event = stages.event_of(ctx.state[LineageKey], self._results(ctx), ctx.log)
        return self._go_on(ctx, (event,), only)

    def run_check(self, ctx: ToolContext, key: str) -> Finding | Awaitable[Finding]:
        """Call a criterion's Python check."""
        lineage = ctx.state[LineageKey]
        latest = lineage.generations[-1]
        criterion = latest.seed.criterion(key)
        if criterion.check not in self._checks or latest.execution is None:
            raise InvalidInput(f"the loop has no check {criterion.check!r}")
        attempt = Attempt(latest.seed, latest.execution, Path(lineage.terms.folder))
        returned = self._checks[criterion.check](attempt)

        async def awaited(pending: Awaitable[object]) -> Finding:
            return finding_of(criterion, await pending)

        if inspect.isawaitable(returned):
            return awaited(returned)
        return finding_of(criterion, returned)

    def run_command(self, ctx: ToolContext, key: str) -> Finding:
        """Run a command that a person wrote."""
        lineage = ctx.state[LineageKey]
        command = lineage.generations[-1].seed.criterion(key).verify_command
        return self.run_proposed_command(ctx, key, list(command), lineage.terms.folder)

    def run_proposed_command(
        self, ctx: ToolContext, key: str, command: list[str], folder: str
    ) -> Finding:
        """Run a command that a model proposed, just as it was approved."""
        criterion = ctx.state[LineageKey].generations[-1].seed.criterion(key)
        return check_command(criterion, command, folder, lambda: ctx.cancelled)

    def _results(self, ctx: ToolContext) -> list[Result]:
        traced = ctx.log.graph(ctx.run_id).steps[-1].tool_calls[:-1]
        asked, *answers = ctx.messages[len(ctx.messages) - len(traced) - 1 :]
        results = []
        for call, trace, answer in zip(asked.calls[:-1], traced, answers, strict=True):
            reply, reason = None, ""
            if trace.sub_run is not None:
                reason, kind = ctx.log.run(trace.sub_run).reason, self._roles[call.name].output_type
                if trace.status == "succeeded" and call.name != "worker" and kind is not None:
                    reply = kind.parse(answer.text)
            made = Call(call.name, msgspec.json.decode(call.arguments))
            results.append(Result(made, trace.status, answer.text, trace.sub_run, reply, reason))
        return results

    def _go_on(self, ctx: ToolContext, events: tuple[Event, ...], only: Phase | None) -> Move:
        lineage, queue = ctx.state[LineageKey], list(events)
        while event := stages.stamped(queue.pop(0)) if queue else stages.due(lineage):
            lineage = advance(lineage, event)
            ctx.update(LineageKey, event)
        phase = lineage.phase
        if phase is None or (only and (phase is not only or lineage.awaiting == "answers")):
            return Move(text=_last_word(lineage))
        conclusion = Call(phase.value, {"only": only} if only else {})
        return Move((*stages.calls_of(lineage, self._voters), conclusion))


def _last_word(lineage: Lineage) -> str:
    if lineage.passed and (execution := lineage.generations[-1].execution):
        return execution.output
    if lineage.phase is not None:
        return f"The phase {lineage.phase.value} is due."
    if lineage.stop == "chat":
        return lineage.detail
    return f"Not verified ({lineage.stop}): {lineage.detail}"
