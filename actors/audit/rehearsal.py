"""Replay against today's code: a run's recorded history, under the agent as it is now.

Replies, results and people's decisions come from the log. Hooks, approval rules, argument and
output types and key reducers are asked again. Nothing else of the user's is ever called.
"""

from collections.abc import Sequence
from copy import copy
from itertools import islice
from typing import Any

from msgspec.structs import replace

from refold.actors.audit.findings import Differs, Kind, Replay, Replays, expect
from refold.actors.audit.replaying import (
    UNREADABLE,
    Chain,
    Walk,
    check,
    errand_of,
    is_due,
    planned,
    unread,
)
from refold.actors.audit.survey import runs_by_thread
from refold.actors.catalog import family
from refold.actors.decisions import Errand, plan
from refold.actors.errands import ERRANDS
from refold.actors.hooks import due_phase
from refold.actors.scope import RunScope
from refold.agents.agent import Agent
from refold.agents.context import Keys, RunContext
from refold.events import run as ev
from refold.events.codec import storable
from refold.events.errors import InvalidInput, NotFound
from refold.events.ids import RunId
from refold.projections.fold import fold, wants_hooks
from refold.projections.keys import Merge, Scope, StateKey, Trail, with_updates
from refold.projections.request import next_frame, start_of_step
from refold.projections.state import Frame, Recorded, RunState
from refold.projections.threads import in_thread
from refold.providers.recorded import RECORDING_ENDS
from refold.store.interface import Store
from refold.store.paging import Progress

_REVIEW_FIELDS: dict[str, Kind] = {
    "arguments": "hook",
    "skip": "hook",
    "problem": "schema",
    "approval": "policy",
}


class Today(RunScope):
    """Today's code, as the errands and the fold see it. It has no services, so it cannot act."""

    def __init__(self, chain: Chain, agent: Agent, deps: Any) -> None:
        self.chain, self.heritage, self.prefix = chain, chain.heritage, chain.prefix
        self.agents = {member.name: member for member in reversed(list(family(agent)))}
        self._first, self._deps = agent, deps
        self._definitions: dict[str, Recorded] = {}

    def definition(self, digest: str) -> Recorded:
        """Today's definition in the place of a recorded one, whose digest it keeps.

        No model is called, so which one the code names makes no difference.
        """
        if digest not in self._definitions:
            then = self.chain.definition(digest).definition
            if then.imported:  # a transcript does not say which agent made it
                self.agents.setdefault(then.name, self._first)
            if (agent := self.agents.get(then.name)) is None:
                return self.chain.definition(digest)
            now = agent.recorded.definition
            prices = now.prices if now.models == then.models else then.prices
            now = replace(now, name=then.name, models=then.models, prices=prices)
            self._definitions[digest] = Recorded(now, digest)
        return self._definitions[digest]

    def agent(self, state: RunState) -> Agent | None:
        return self.agents.get(state.agent.definition.name)

    def keys(self, state: RunState) -> Keys:
        agents = (self.agents.get(state.start.agent), self.agent(state))
        return {name: key for agent in agents if agent for name, key in agent.key_types.items()}

    def context(self, state: RunState, *, read_only: bool = False) -> RunContext:
        return RunContext(state, self.keys(state), self._deps, read_only=read_only)

    async def current_case(self, state: RunState, workflow: str, case_id: str) -> ev.CaseRef:
        return ev.CaseRef(workflow, case_id, 0)  # the recorded revision is what gets folded


async def rehearse(today: Today, run_id: RunId) -> Replay:
    """One run, and then the runs of its sub-agents as long as all is the same."""
    replay, children = await _rehearse_alone(today, run_id)
    for child in children if replay.ok else ():
        if not (inner := await rehearse(today, child)).ok:
            return replace(inner, run_id=run_id, steps=replay.steps)
    return replay


async def rehearse_log(today: Today, store: Store, progress: Progress | None) -> Replays:
    """Every run that began with one of today's agents."""
    replays, runs = Replays(), runs_by_thread(store, today.agents)
    while page := await in_thread(list, islice(runs, 1024)):
        for run_id, number, total in page:
            replays.add((await _rehearse_alone(today, run_id))[0])
            if progress:
                progress(number, total)
    if not replays.runs:
        raise NotFound(f"the log has no run of the agent {' or '.join(map(repr, today.agents))}")
    return replays


async def _rehearse_alone(today: Today, run_id: RunId) -> tuple[Replay, list[RunId]]:
    try:
        walk = await in_thread(Walk, today.chain, run_id, today)
        if (name := walk.state.start.agent) not in today.agents and not walk.state.start.parent:
            known = ", ".join(map(repr, today.agents))
            raise InvalidInput(f"run {run_id} is of the agent {name!r}, and the code has {known}")
        rehearsal = _Rehearsal(today, walk)
        for event, time in walk:
            try:
                await rehearsal.check(event, time)
            except Exception as error:
                walk.found(error)
                rehearsal.give_up()
    except UNREADABLE as error:
        return unread(run_id, error), []
    return walk.result(), list(walk.state.children)


class _Rehearsal:
    def __init__(self, today: Today, walk: Walk) -> None:
        self._today, self._walk, self._state = today, walk, walk.state
        self._reviewed: Sequence[Any] = ()
        """What today's review found, while its recorded twin is still to come."""

    def give_up(self) -> None:
        """The rest is folded as it was recorded."""
        self._state.agent = self._today.chain.definition(self._state.agent.digest)
        self._walk.sources, self._walk.skip = self._today.chain, False

    def _as_recorded(self) -> RunState:
        then = copy(self._state)
        then.agent = self._today.chain.definition(then.agent.digest)
        return then

    async def check(self, event: ev.Event, time: int) -> None:
        state = self._state
        if self._today.agent(state) is None:
            raise Differs("policy", "agent", state.agent.definition.name, "the code lacks it")
        await self._run_new_hooks(time)
        errand = errand_of(event)
        if errand is Errand.HOOKS and isinstance(event, ev.HooksRan):
            await self._check_hooks(event, time)
        elif isinstance(event, ev.Decision):
            self._check_decision(event, time)
        elif errand is not None and not is_due(state, errand, time):
            raise Differs("policy", "type", event, planned(state, time))
        elif errand is Errand.REVIEW:
            await self._check_review(event)
        elif errand is Errand.CHECK_OUTPUT:
            expect("schema", event, (await self._ask(errand))[0])
        elif type(event) is ev.Compacted:
            for name, saved in (event.keys or {}).items():
                if saved.value is not None and (key := self._today.keys(state).get(name)):
                    expect("state", saved.value, _value(state.trails[name], key), name)
        else:
            check(state, event, time)
        if isinstance(event, ev.ToolFinished | ev.Decided) and event.changes:
            self._check_updates(event.changes.updates)

    async def _ask(self, errand: Errand) -> list[Any]:
        findings = await ERRANDS[errand](self._today, self._state)
        return [storable(each) for each in findings if isinstance(each, ev.Input)]

    async def _run_new_hooks(self, time: int) -> None:
        """Hooks in phases that had none. They change nothing as long as they only watch."""
        state = self._state
        if state.agent.definition.hooks == self._as_recorded().agent.definition.hooks:
            return
        while plan(state, time) is Errand.HOOKS:
            if wants_hooks(self._as_recorded(), phase := due_phase(state)):
                return
            idle = ev.HooksRan(phase)
            try:
                _expect_same_hooks(idle, (await self._ask(Errand.HOOKS))[0])
            except Differs as differs:
                differs.event = idle
                raise
            fold(state, idle, state.updated_at, self._today)

    async def _check_hooks(self, recorded: ev.HooksRan, time: int) -> None:
        state = self._state
        if recorded.terminate == RECORDING_ENDS and self._as_recorded().agent.definition.imported:
            return  # no hook's doing
        if is_due(state, Errand.HOOKS, time) and due_phase(state) == recorded.phase:
            _expect_same_hooks(recorded, (await self._ask(Errand.HOOKS))[0])
        elif wants_hooks(state, recorded.phase):
            raise Differs("policy", "type", recorded, planned(state, time))
        else:
            _expect_same_hooks(recorded, ev.HooksRan(recorded.phase))
            self._walk.skip = True

    async def _check_review(self, event: ev.Event) -> None:
        blank = ev.HooksRan("before_tool")
        if isinstance(event, ev.HooksRan) or not self._reviewed:
            self._reviewed = await self._ask(Errand.REVIEW)
            hooks = next((e for e in self._reviewed if type(e) is ev.HooksRan), blank)
            _expect_same_hooks(event if isinstance(event, ev.HooksRan) else blank, hooks)
        if isinstance(event, ev.CallsReviewed):
            found, self._reviewed = self._reviewed[-1], ()
            then, now = ({r.call: r for r in each.reviews} for each in (event, found))
            for call in sorted(then | now):
                old, new = (reviews.get(call, ev.Review(call)) for reviews in (then, now))
                for name, kind in _REVIEW_FIELDS.items():
                    path = f"calls[{call}].{name}"
                    expect(kind, getattr(old, name), getattr(new, name), path)

    def _check_decision(self, event: ev.Decision, time: int) -> None:
        state = self._state
        following = plan(state, time)
        if type(event) is ev.StepStarted and type(following) is ev.StepStarted:
            then = self._as_recorded()
            expect("log", event, start_of_step(then))
            _expect_same_frame(next_frame(then), next_frame(state))
            schemas = (each.agent.definition.output_schema for each in (then, state))
            expect("schema", next(schemas), next(schemas), "output_schema")
        elif following != event:
            expect("policy", event, planned(state, time))

    def _check_updates(self, updates: tuple[ev.Update, ...]) -> None:
        """What a tool submitted must still be what today's keys would take."""
        state, keys = self._state, self._today.keys(self._state)
        trails = with_updates(state.trails, updates)
        for update in updates:
            if (key := keys.get(update.key)) is None:
                raise Differs("state", update.key, update.value, "the agent has no such key")
            expect("state", update.exclusive, key.MERGE is Merge.Exclusive, f"{key.KEY}.exclusive")
            expect("state", update.thread, key.SCOPE is Scope.Thread, f"{key.KEY}.thread")
            if before := state.trails.get(update.key):
                _value(before, key)  # which it keeps, so that the next update starts from there
            _value(trails[update.key], key)


def _value(trail: Trail, key: type[StateKey[Any, Any]]) -> str:
    try:
        return trail.settle(key).decode()
    except InvalidInput as error:
        raise Differs("state", key.KEY, "the updates were taken", str(error)) from None


def _expect_same_hooks(recorded: ev.HooksRan, replayed: ev.HooksRan) -> None:
    if recorded.error is not None and replayed.error is not None:
        replayed = replace(replayed, error=recorded.error)  # its wording reaches no model
    expect("hook", recorded, replayed, recorded.phase)


def _expect_same_frame(recorded: Frame, replayed: Frame) -> None:
    expect("prompt", recorded.prompt, replayed.prompt, "prompt")
    expect("prompt", recorded.settings, replayed.settings, "settings")
    then, now = ({tool.name: tool for tool in frame.tools} for frame in (recorded, replayed))
    expect("schema", then, now, "tools")
    expect("schema", list(then), list(now), "tools")
