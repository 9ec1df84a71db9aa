"""Running one phase's hooks and scheduled actions. All that they decide becomes one event."""

from typing import Any

from msgspec.structs import replace

from refold.actors.calling import HookError, call_hook, proposed
from refold.agents.agent import Agent
from refold.agents.context import RunContext, has_value, submitted, successor
from refold.agents.middleware import HOOK_OF_PHASE, Hook, Skip, Terminate
from refold.events.definitions import Phase
from refold.events.run import HooksRan, Review
from refold.events.values import clean, to_json
from refold.projections.state import Call, RunState
from refold.projections.steering import (
    FailedScheduledActions,
    PendingScheduledActions,
    Remove,
    ScheduledAction,
)

MAX_ROUNDS = 16
"""Actions may schedule actions for the phase that they run in, this many times over."""


def due_phase(state: RunState) -> Phase:
    """Of the hooks that `plan` asks for."""
    if state.hooks_due:
        return state.hooks_due[0][0]
    return "run_end" if state.ending else "before_model"


class PhaseRun:
    """Hooks take turns, each on a snapshot with the updates of those before it: none conflict."""

    def __init__(self, phase: Phase, state: RunState, agent: Agent, context: RunContext) -> None:
        self._phase, self._state, self._chain = phase, state, agent.chain
        self._context = context
        self._terminate: str | None = None
        self._error: str | None = None

    @property
    def stopped(self) -> bool:
        return self._terminate is not None or self._error is not None

    async def _call(self, hook: Hook, *arguments: object) -> Any:
        context = successor(self._context)
        try:
            verdict = await call_hook(hook, context, *arguments)
        except HookError as error:
            self._error = str(error)
            return None
        self._context = context
        if isinstance(verdict, Terminate):
            self._terminate = clean(str(verdict.reason))
        return verdict

    async def observe(self, *arguments: object) -> Skip | None:
        for hook in self._chain.hooks[HOOK_OF_PHASE[self._phase]]:
            if self.stopped:
                break
            if isinstance(verdict := await self._call(hook, *arguments), Skip):
                return verdict
        return None

    async def screen(self, call: Call) -> Review:
        """Rewrite a call's arguments, then ask whether it may run."""
        arguments = None
        for hook in self._chain.hooks["rewrite_call"]:
            rewritten = None if self.stopped else await self._call(hook, proposed(call, arguments))
            try:
                arguments = arguments if rewritten is None else to_json(rewritten).decode()
            except ValueError as error:
                self._error = f"{hook.name} gave arguments that are not JSON: {error}"
        skip = await self.observe(proposed(call, arguments))
        return Review(call.index, arguments, skip=None if skip is None else clean(str(skip.reason)))

    async def finish(self) -> HooksRan:
        rounds = 0
        while not self.stopped and (actions := self._due_actions()):
            if (rounds := rounds + 1) == MAX_ROUNDS:
                self._error = f"scheduled actions kept scheduling more for {MAX_ROUNDS} rounds"
            for action in actions:
                if not self.stopped:
                    await self._perform(action)
        return HooksRan(self._phase, submitted(self._context), self._terminate, self._error)

    def _due_actions(self) -> list[ScheduledAction]:
        key = PendingScheduledActions
        if not has_value(self._context, key):
            return []
        self._context = successor(self._context)
        return [action for action in self._context.state[key] if action.phase == self._phase]

    async def _perform(self, action: ScheduledAction) -> None:
        """An action that fails is set aside with its error, and the run goes on."""
        if (handler := self._chain.actions.get(action.key)) is None:
            self._error = f"no middleware handles the action {action.key!r}"
        else:
            await self._call(handler, action.payload)
        self._context.update(PendingScheduledActions, Remove(action.id))
        if self._error is not None:
            self._context.update(FailedScheduledActions, replace(action, error=self._error))
            self._error = None
