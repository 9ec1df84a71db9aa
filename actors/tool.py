"""The tool actor makes one attempt at one call, and tells its step how that ended."""

import asyncio
import inspect
from collections.abc import Callable
from contextlib import closing
from functools import partial
from time import perf_counter_ns
from typing import Any

from refold.actors.base import LoopActor, is_interruption
from refold.actors.calling import HookError, as_result, rewritten
from refold.actors.logs import log_failure
from refold.actors.scope import RunScope
from refold.agents.context import Suspend, ToolContext, UnknownOutcome, changes_of, give_case
from refold.agents.pool import Callback
from refold.agents.tool import Tool
from refold.events import run as ev
from refold.events.codec import storable
from refold.events.errors import InvalidInput
from refold.events.messages import Content
from refold.events.values import describe, leaves
from refold.projections.state import Call, RunState

GRACE_SECONDS = 5.0
"""How long an ending run waits for a call that may have an effect, to learn its outcome."""


class ToolActor(LoopActor):
    def __init__(
        self,
        step: LoopActor,
        scope: RunScope,
        state: RunState,
        call: Call,
        tell_late: Callable[[ev.ToolFinished], None],
    ) -> None:
        super().__init__(step)
        self._scope, self._call, self._tell_late = scope, call, tell_late
        self._state, self._run_id, self._step = state, state.id, state.steps - 1
        self._is_read = call.tool is not None and call.tool.effect == "read"
        self._tool = tool = scope.tool(state, call)
        agent = scope.agent(state)
        self._rewriters = agent.chain.hooks["rewrite_result"] if agent else []
        needs_context = self._rewriters or (tool is not None and tool.context_name is not None)
        self._context: ToolContext | None = (
            scope.tool_context(state, call) if needs_context else None
        )
        self._in_thread = False
        self._timers: list[asyncio.TimerHandle] = []
        self._started = perf_counter_ns()
        self._task = scope.services.loop.create_task(self._attempt())
        if call.tool is not None and (seconds := call.tool.timeout) is not None:
            self._give_up_in(seconds, f"timed out after {seconds:g} s")

    def on_receive(self, message: ev.RunEnding) -> None:
        reason = f"was interrupted: the run was aborted ({message.reason})"
        self._give_up_in(0 if self._is_read else GRACE_SECONDS, reason)

    def on_stop(self) -> None:
        for timer in self._timers:
            timer.cancel()
        task = self._task
        if task.done() or task is asyncio.current_task():
            return
        if self._context is not None:
            self._context.cancelled = True
        # A thread cannot be stopped. Its task goes on waiting, since a late result is still news.
        if self._is_read or not self._in_thread:
            task.cancel()
        if not self._is_read:
            attempt = self._run_id, self._step, self._call.index, self._call.attempt
            self._scope.services.stragglers.add(attempt, task)

    def _give_up_in(self, seconds: float, reason: str) -> None:
        self._timers.append(self._scope.services.loop.call_later(seconds, self._give_up, reason))

    def _give_up(self, reason: str) -> None:
        text = f"Tool {reason}"
        self._report(self._finished(text, True) if self._is_read else self._doubted(text))

    def _report(self, outcome: ev.Input) -> None:
        told = not self.actor_stopped.is_set() and self.tell_supervisor(outcome)
        if not told and type(outcome) is ev.ToolFinished and not self._is_read:
            self._tell_late(outcome)
        self.stop()

    def _finished(
        self, content: Content, is_error: bool, changes: ev.Changes | None = None
    ) -> ev.ToolFinished:
        call, micros = self._call, (perf_counter_ns() - self._started) // 1000
        finished = ev.ToolFinished(
            self._step, call.index, content, micros, is_error, call.attempt, changes
        )
        return storable(finished)

    def _doubted(self, reason: str, *, repeatable: bool = True) -> ev.ToolDoubted:
        call = self._call
        return ev.ToolDoubted(self._step, call.index, reason, call.attempt, repeatable)

    async def _attempt(self) -> None:
        call, tool = self._call, self._tool
        self._scope.services.observe(
            lambda each: each.entering(self._run_id, self._step, call.index)
        )
        try:
            if tool is None:
                self._report(ev.CodeMissing("tool", call.proposal.name, call.index))
            elif tool.definition.effect == "once" and call.attempt - 1 > call.unstarted:
                reason = "it was cut off, and today's code no longer declares a repeat safe"
                self._report(self._doubted(reason, repeatable=False))
            else:
                self._report(await self._outcome(tool))
        except Exception as error:
            self.fail(error)

    async def _outcome(self, tool: Tool[..., Any]) -> ev.Input:
        call, context = self._call, self._context
        try:
            arguments = tool.parse(call.arguments)
        except Exception as error:
            return self._finished(f"Invalid args: {describe(error)}", True)
        try:
            if tool.context_name is not None and context is not None:
                arguments[tool.context_name] = context
                if tool.case is not None:
                    give_case(context, await self._scope.open_case(self._state, call))
            value = await self._invoke(tool.callback, arguments)
        except BaseException as error:
            if is_interruption(error):
                raise
            return await self._after(error)
        return await self._result(value, is_error=False)

    async def _invoke(self, callback: Callback, arguments: dict[str, Any]) -> Any:
        if callback.is_async:
            return await callback.function(**arguments)

        def unless_given_up(call: Callable[[], Any]) -> Any:
            if self.actor_stopped.is_set():
                raise TimeoutError("Tool not run: it was given up before it could start")
            return call()

        self._in_thread = True
        value = await self._scope.services.pool.run(
            unless_given_up, partial(callback.function, **arguments)
        )
        self._in_thread = False
        if not inspect.iscoroutine(value):
            return value
        with closing(value):  # a plain wrapper round an async function hands back its coroutine
            return await unless_given_up(lambda: value)

    async def _after(self, error: BaseException) -> ev.Input:
        causes = leaves(error)
        # Whatever stops a tool half way from outside leaves its effect in doubt.
        doubts = UnknownOutcome | asyncio.CancelledError | KeyboardInterrupt
        doubted = any(isinstance(cause, doubts) for cause in causes)
        asked = next((cause for cause in causes if isinstance(cause, Suspend)), None)
        if asked is not None and not doubted:
            call = self._call
            return ev.QuestionAsked(
                self._step, call.index, asked.question, asked.options, call.attempt
            )
        log_failure("a tool raised", error, self._run_id, self._step + 1)
        if doubted:
            return self._doubted(describe(error))
        return await self._result(describe(error), is_error=True)

    async def _result(self, value: object, *, is_error: bool) -> ev.ToolFinished:
        context, call, raised = self._context, self._call, is_error

        def changes() -> ev.Changes | None:
            return None if context is None or raised else changes_of(context)

        try:
            result = as_result(value, is_error)
            if self._rewriters and context is not None:
                result = await rewritten(self._rewriters, context, call, *result)
            return self._finished(*result, changes())
        except HookError as error:
            self.tell_supervisor(ev.HookFailed(str(error)))
            text = "Its result is withheld because a hook failed"
        except Exception as error:
            text = f"Failed to serialize tool output: {describe(error)}"
        # The model must not take this for a call that did nothing, and make it again.
        text += f". The tool {call.proposal.name} did run."
        try:
            return self._finished(text, True, changes())
        except InvalidInput:  # it was the changes that were too large
            return self._finished(text, True)
