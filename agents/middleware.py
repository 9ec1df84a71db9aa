"""Middleware: hooks round a run's phases, which may rewrite, observe, skip or terminate."""

from collections.abc import Awaitable, Callable, Iterable, Mapping, Sequence
from typing import Any, TypeAlias, TypeVar

from msgspec import Struct

from refold.agents.context import RunContext
from refold.agents.pool import Callback
from refold.events.definitions import Phase
from refold.events.errors import InvalidInput
from refold.events.messages import Message, ToolResult
from refold.events.requests import Delta
from refold.events.run import Outcome, Reason
from refold.projections.keys import StateKey

T = TypeVar("T")
Hooked: TypeAlias = Awaitable[T | None] | T | None
"""Any hook may be async, and `None` always means: go on as you were."""


class Terminate(Struct, frozen=True):
    """End the run, as aborted."""

    reason: str


class Skip(Struct, frozen=True):
    """Do not run this call, and tell the model why."""

    reason: str


class ProposedCall(Struct, frozen=True):
    id: str
    name: str
    arguments: Any
    """Decoded, or the model's text if that is not JSON."""


class Middleware:
    """Override the hooks that you need; the others cost nothing.

    Hooks run in the order of the agent's middleware, all rewriting before any observing. What
    they decide is recorded. After a crash they may run again, so side effects belong in tools.
    """

    keys: Sequence[type[StateKey[Any, Any]]] = ()
    """State keys that come with this middleware."""

    @property
    def actions(self) -> Mapping[str, Callable[[RunContext, Any], Hooked[Terminate]]]:
        """Handlers, by name, for what `ctx.schedule` asks for."""
        return {}

    def on_run_start(self, ctx: RunContext) -> Hooked[Terminate]:
        return None

    def before_model(self, ctx: RunContext) -> Hooked[Terminate]:
        """The place to shape the request: context messages, overrides and the tool filter."""
        return None

    def rewrite_chunk(self, ctx: RunContext, delta: Delta) -> Hooked[Delta]:
        """Rewritten text is what gets recorded. State is read-only in both chunk hooks."""
        return None

    def on_chunk(self, ctx: RunContext, delta: Delta) -> Hooked[None]:
        return None

    def after_model(self, ctx: RunContext, reply: Message) -> Hooked[Terminate]:
        return None

    def rewrite_call(self, ctx: RunContext, call: ProposedCall) -> Hooked[Mapping[str, Any]]:
        """Other arguments to run with. History keeps the model's."""
        return None

    def before_tool(self, ctx: RunContext, call: ProposedCall) -> Hooked[Skip | Terminate]:
        """Asked about every call of a step before any of them runs."""
        return None

    def rewrite_result(
        self, ctx: RunContext, call: ProposedCall, result: ToolResult
    ) -> Hooked[Any]:
        """Another result, or just its content. The original is never recorded."""
        return None

    def after_tool(
        self, ctx: RunContext, call: ProposedCall, result: ToolResult
    ) -> Hooked[Terminate]:
        """Also called for calls that were skipped, refused or unknown."""
        return None

    def on_step_end(self, ctx: RunContext) -> Hooked[Terminate]:
        return None

    def on_run_end(self, ctx: RunContext, status: Outcome, reason: Reason) -> Hooked[None]:
        return None


HOOK_OF_PHASE: dict[Phase, str] = {
    "run_start": "on_run_start",
    "before_model": "before_model",
    "after_model": "after_model",
    "before_tool": "before_tool",
    "after_tool": "after_tool",
    "step_end": "on_step_end",
    "run_end": "on_run_end",
}
_VERDICTS: dict[str, Any] = {
    **dict.fromkeys(HOOK_OF_PHASE.values(), Terminate),
    "before_tool": Skip | Terminate,
    "on_run_end": (),
    "rewrite_chunk": Delta,
    "on_chunk": (),
    "rewrite_call": Mapping,
    "rewrite_result": object,
}


class Hook(Callback):
    __slots__ = ("_verdicts", "name")

    def __init__(self, function: Callable[..., Any], verdicts: Any) -> None:
        super().__init__(function)
        self.name: str = getattr(function, "__qualname__", "a hook")
        self._verdicts = verdicts

    def may_return(self, verdict: object) -> bool:
        """A guard that returns `False` must not be taken to have let something through."""
        if self._verdicts is object:
            return not isinstance(verdict, Skip | Terminate)
        return isinstance(verdict, self._verdicts)


class Chain:
    """An agent's middleware, by hook, with the hooks that nobody overrides left out."""

    def __init__(self, middleware: Iterable[Middleware]) -> None:
        self.hooks: dict[str, list[Hook]] = {name: [] for name in _VERDICTS}
        self.actions: dict[str, Hook] = {}
        for each in middleware:
            if not isinstance(each, Middleware):
                raise InvalidInput(f"{each!r} is not an instance of Middleware")
            for name, hooks in self.hooks.items():
                hook = getattr(each, name)
                if getattr(hook, "__func__", None) is not getattr(Middleware, name):
                    hooks.append(Hook(hook, _VERDICTS[name]))
            for name, handler in each.actions.items():
                if name in self.actions:
                    raise InvalidInput(f"two middlewares handle the action {name!r}")
                self.actions[name] = Hook(handler, Terminate)
        self.watches_chunks = bool(self.hooks["rewrite_chunk"] or self.hooks["on_chunk"])

    @property
    def phases(self) -> tuple[Phase, ...]:
        return tuple(
            phase
            for phase, name in HOOK_OF_PHASE.items()
            if self.hooks[name] or (phase == "before_tool" and self.hooks["rewrite_call"])
        )
