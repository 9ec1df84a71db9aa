"""The step actor makes one step's model call, then joins its tool calls."""

import asyncio
from collections.abc import Callable
from contextlib import aclosing

from msgspec.structs import replace

from refold.actors.base import LoopActor, is_interruption
from refold.actors.calling import HookError, call_hook
from refold.actors.decisions.accepting import CallOutcome, conflict_over
from refold.actors.logs import log_failure
from refold.actors.scope import RunScope
from refold.actors.tool import ToolActor
from refold.agents.context import RunContext
from refold.agents.middleware import Chain
from refold.agents.model import ModelError
from refold.events import run as ev
from refold.events.codec import storable
from refold.events.messages import Part, Text, ToolCall, text_of
from refold.events.requests import Completion, Delta, Request, TextDelta
from refold.events.values import MAX_BYTES, clean, describe
from refold.projections.keys import with_updates
from refold.projections.request import request_of
from refold.projections.state import RunState, Step

MAX_CALLS = 1_000
"""In one reply."""


class StepActor(LoopActor):
    """It is told each committed intent, perhaps more than once, and acts on it once."""

    def __init__(
        self,
        run: LoopActor,
        scope: RunScope,
        state: RunState,
        on_delta: Callable[[], None],
        tell_late: Callable[[ev.ToolFinished], None],
    ) -> None:
        super().__init__(run)
        self.state = state
        self.iteration = state.steps - 1
        self.attempt = 0
        self.deltas: list[Delta] = []
        """What the present attempt has streamed."""
        self._scope, self._on_delta, self._tell_late = scope, on_delta, tell_late
        self._asking: asyncio.Task[None] | None = None
        self._tools: dict[tuple[int, int], ToolActor] = {}
        self._held: dict[tuple[int, int], ev.Input] = {}
        self._ending = False
        self._chunk_context: RunContext | None = None

    def on_receive(self, event: ev.Event) -> None:
        match event:
            case ev.ToolStarted(call=index, attempt=attempt):
                if (index, attempt) not in self._tools:
                    state = self.state
                    actor = ToolActor(self, self._scope, state, state.calls[index], self._tell_late)
                    self._tools[index, attempt] = actor
            case ev.ToolFinished() | ev.ToolDoubted() | ev.QuestionAsked():
                self._held[event.call, event.attempt] = event
                self.tell_supervisor(None)
            case ev.StepStarted() | ev.StepRetried():
                if (step := self.state.step) is not None and step.attempt > self.attempt:
                    self.attempt, self.deltas = step.attempt, []
                    asking = self._ask(step, request_of(self.state, step))
                    self._asking = self._scope.services.loop.create_task(asking)
            case ev.CodeMissing(call=int(index)):
                self._held[index, self.state.calls[index].attempt] = event
                self.tell_supervisor(None)
            case ev.HookFailed():
                self.tell_supervisor(event)
            case ev.RunEnding():
                self._interrupt(event)

    def next_outcome(self) -> ev.Input | None:
        """The outcome of the next call, if it has come. Outcomes go to the run in call order.

        They stay here as well, since the commit that takes one may be refused.
        """
        state = self.state
        if (
            not self._held
            or state.steps - 1 != self.iteration
            or state.answered == len(state.calls)
        ):
            return None
        call = state.calls[state.answered]
        outcome = self._held.get((call.index, call.attempt)) if call.status == "running" else None
        if type(outcome) is ev.ToolFinished and outcome.changes and call.overlaps_from < call.index:
            return self._revalidated(outcome, outcome.changes)
        return outcome

    def _revalidated(self, outcome: ev.ToolFinished, changes: ev.Changes) -> CallOutcome:
        """Updates made on an older snapshot may not apply any more. Then the call runs again."""
        trails, keys = (
            with_updates(self.state.trails, changes.updates),
            self._scope.keys(self.state),
        )
        for update in changes.updates:
            try:
                trails[update.key].settle(keys[update.key])
            except ValueError:
                return conflict_over(self.state, outcome, update.key) or outcome
        return outcome

    def on_stop(self) -> None:
        if self._asking is not None:
            self._asking.cancel()
        for actor in self._tools.values():
            actor.stop()
        self._tools.clear()

    def _interrupt(self, ending: ev.RunEnding) -> None:
        if self._ending:
            return
        self._ending = True
        if self._asking is not None and self._asking.cancel():
            partial = clean("".join(d.delta for d in self.deltas if type(d) is TextDelta))
            code = ending.reason.code
            self.tell_supervisor(
                ev.ModelFailed(self.iteration, code, "interrupted", self.attempt, partial=partial)
            )
        for actor in self._tools.values():
            if not actor.actor_stopped.is_set():
                actor.actor_ref.tell(ending)

    async def _ask(self, step: Step, request: Request) -> None:
        outcome: ev.Input
        self._scope.services.observe(
            lambda each: each.entering(request.run_id, step.iteration, None)
        )
        try:
            model = self._scope.model(self.state, step)
            agent = self._scope.agent(self.state)
            chain = agent.chain if agent and agent.chain.watches_chunks else None
            completion, streamed = None, 0
            async with aclosing(model.stream(request)) as stream:
                async for item in stream:
                    if isinstance(item, Completion):
                        completion = item
                        continue
                    if (streamed := streamed + len(item.delta)) > MAX_BYTES:
                        raise ModelError(f"the reply is over the limit of {MAX_BYTES:,} bytes")
                    self.deltas.append(await self._pass(chain, item) if chain else item)
                    self._on_delta()
            if completion is None:
                raise ModelError(
                    "the stream ended without a reply", code="incomplete", passing=True
                )
            parts = completion.parts
            if chain and chain.hooks["rewrite_chunk"]:
                parts = await self._rewritten(chain, parts)
            outcome = storable(
                ev.ModelReplied(
                    step.iteration,
                    _with_distinct_ids(parts, step.iteration),
                    completion.finish,
                    completion.usage,
                    step.attempt,
                    None if model.name == step.model else model.name,
                    completion.request_id,
                    completion.provider_finish,
                )
            )
        except BaseException as error:
            if is_interruption(error):
                raise
            outcome = self._failure(step, error)
        if self._asking is asyncio.current_task():
            self._asking = None
        self.tell_supervisor(outcome)

    def _failure(self, step: Step, error: BaseException) -> ev.ModelFailed:
        failed = ev.ModelFailed(step.iteration, type(error).__name__, describe(error), step.attempt)
        if not isinstance(error, ModelError):
            log_failure("a model raised", error, self.state.id, step.iteration + 1)
            return failed
        asked = error.retry_after
        return replace(
            failed,
            code=clean(str(error.code)),
            passing=bool(error.passing),
            retry_after=float(min(asked, 1e9)) if asked is not None and asked >= 0 else None,
        )

    async def _pass(self, chain: Chain, delta: Delta) -> Delta:
        """Let middleware rewrite a chunk, and then watch it."""
        context = self._chunk_context = self._chunk_context or self._scope.context(
            self.state, read_only=True
        )
        try:
            for hook in (*chain.hooks["rewrite_chunk"], *chain.hooks["on_chunk"]):
                rewritten = await call_hook(hook, context, delta)
                if rewritten is not None and type(rewritten) is not type(delta):
                    raise HookError(f"{hook.name} must rewrite a {type(delta).__name__} as one")
                delta = rewritten or delta
        except HookError as error:
            self.tell_supervisor(ev.HookFailed(str(error)))
            raise
        return delta

    async def _rewritten(self, chain: Chain, parts: tuple[Part, ...]) -> tuple[Part, ...]:
        """The reply with its text as the hooks left it."""
        if text_of(parts) and not any(type(delta) is TextDelta for delta in self.deltas):
            self.deltas.append(await self._pass(chain, TextDelta(text_of(parts))))
        text = "".join(delta.delta for delta in self.deltas if type(delta) is TextDelta)
        if text == text_of(parts):
            return parts
        first = next((n for n, part in enumerate(parts) if type(part) is Text), len(parts))
        rest = (part for part in parts[first:] if type(part) is not Text)
        return (*parts[:first], Text(text), *rest)


def _with_distinct_ids(parts: tuple[Part, ...], iteration: int) -> tuple[Part, ...]:
    """Results go back by id, so each call of a reply needs its own."""
    seen: set[str] = set()
    named = list(parts)
    for place, part in enumerate(parts):
        if type(part) is ToolCall:
            name = part.id
            while not name or name in seen:
                name = f"{name or 'call'}_{iteration}_{len(seen)}"
                named[place] = replace(part, id=name)
            seen.add(name)
    if len(seen) > MAX_CALLS:
        raise ModelError(f"the reply has {len(seen):,} calls, and the limit is {MAX_CALLS:,}")
    return tuple(named)
