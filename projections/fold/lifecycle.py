"""Folding a run's start, turns, hooks, handoffs and end."""

from typing import TypeVar

from msgspec.structs import replace

from refold.events import run as ev
from refold.events.definitions import Definition, Stop
from refold.events.ids import RunId
from refold.projections.fold.branching import branch
from refold.projections.fold.common import (
    MAX_CRASHES,
    Sources,
    change_call,
    change_step,
    enter_phase,
    on,
    relist,
    say,
    stir,
    write_keys,
)
from refold.projections.keys import update_of, value_of
from refold.projections.state import Budget, RunState
from refold.projections.steering import ActivateAgent, ActiveAgentKey, Clear, Handoff

N = TypeVar("N", int, float)

# By effort: the share of the agent's iterations and tokens, and the rounds of output repair.
_EFFORT = {"low": (0.5, 0), "medium": (1, 2), "high": (3, 4)}


def _least(own: N | None, handed_down: N | None) -> N | None:
    return min((limit for limit in (own, handed_down) if limit is not None), default=None)


def _budget(definition: Definition, start: ev.RunStarted, time: int) -> Budget:
    stop, parent = definition.stop or Stop(), start.parent
    share, repairs = _EFFORT[start.effort]
    tokens = None if stop.tokens is None else int(stop.tokens * share)
    deadline = None if stop.seconds is None else time + int(stop.seconds * 1e6)
    return Budget(
        max(1, int(definition.max_iterations * share)),
        repairs,
        _least(tokens, parent.tokens if parent else None),
        _least(stop.cost, parent.cost if parent else None),
        _least(deadline, parent.deadline if parent else None),
    )


def _note_prompt(state: RunState) -> None:
    prompt = state.agent.definition.prompt
    if prompt.name is not None and (prompt.name, prompt.version) not in state.prompts:
        state.prompts += ((prompt.name, prompt.version),)


def _take_turn(state: RunState, sources: Sources) -> None:
    state.has_turn = True
    if state.start.fork is not None:
        branch(state, state.start.fork, sources)
        return
    for message in state.start.input:
        say(state, message)
    enter_phase(state, "run_start")


def begin(run_id: RunId, start: ev.RunStarted, time: int, sources: Sources) -> RunState:
    agent = sources.definition(start.definition)
    state = RunState(
        id=run_id,
        start=start,
        started_at=time,
        updated_at=time,
        origin=agent,
        agent=agent,
        budget=_budget(agent.definition, start, time),
        forbid=agent.definition.forbid + (start.parent.forbid if start.parent else ()),
        caution=start.parent.caution if start.parent else None,
    )
    if start.ticket is None:
        _take_turn(state, sources)
    _note_prompt(state)
    relist(state)
    return state


@on(ev.TurnBegan)
def _turn_began(state: RunState, event: ev.TurnBegan, sources: Sources) -> None:
    state.previous = event.previous
    if event.previous is not None:
        state.history, state.trails = sources.heritage(event.previous)
    _take_turn(state, sources)
    stir(state)


@on(ev.RunResumed)
def _resumed(state: RunState, event: ev.RunResumed, sources: Sources) -> None:
    state.crashes += state.driven
    state.resumptions += 1
    state.driven = True
    if state.step is not None and state.step.intent is not None:
        change_step(state, intent=None, failure=None)
    if state.compacting is not None:
        state.compacting, state.compacted_at = None, -1
    for call in state.calls:
        if call.status == "running" and call.tool is not None:
            note = "its process stopped before the result was recorded"
            status = "doubted" if call.tool.effect == "once" else "ready"
            change_call(state, call.index, status=status, note=note)
    if state.crashes >= MAX_CRASHES:  # the reconciler may be what kills
        state.items = {
            number: replace(item, due=None) if item.shown.kind == "unknown_outcome" else item
            for number, item in state.items.items()
        }
    stir(state)
    relist(state)


@on(ev.RunPaused)
def _paused(state: RunState, event: ev.RunPaused, sources: Sources) -> None:
    state.driven = False


@on(ev.CancelRequested)
def _cancel_requested(state: RunState, event: ev.CancelRequested, sources: Sources) -> None:
    if state.ending is None:
        detail = ", ".join(filter(None, (event.reason, event.by and f"by {event.by}")))
        state.stop = state.stop or ev.RunEnding("aborted", ev.Reason("cancelled", detail))
        stir(state)


@on(ev.MessageSent)
def _message_sent(state: RunState, event: ev.MessageSent, sources: Sources) -> None:
    state.inbox += event.messages
    stir(state)
    relist(state)


@on(ev.InboxRead)
def _inbox_read(state: RunState, event: ev.InboxRead, sources: Sources) -> None:
    for message in state.inbox:
        say(state, message)
    state.inbox = ()
    change_step(state, stage="over")


@on(ev.RunWaiting)
def _waiting(state: RunState, event: ev.RunWaiting, sources: Sources) -> None:
    state.status, state.waiting_on, state.driven = "waiting", event.on, False
    relist(state)


@on(ev.RunEnding)
def _ending(state: RunState, event: ev.RunEnding, sources: Sources) -> None:
    state.ending = event
    if state.missing is not None and state.missing.kind == "agent":  # free the thread of it
        write_keys(state, (update_of(ActiveAgentKey, Clear()),))
    state.hooks_due, state.prepared = (), False
    state.blocked, state.missing, state.compacting = False, None, None
    if state.items:
        # Nobody need decide about what will never run, but an effect in doubt stays in doubt.
        state.items = {n: i for n, i in state.items.items() if i.shown.kind == "unknown_outcome"}
        relist(state)


@on(ev.RunFinished)
def _finished(state: RunState, event: ev.RunFinished, sources: Sources) -> None:
    state.status, state.driven = event.status, False
    if (trail := state.trails.get(ActiveAgentKey.KEY)) is not None:
        handoff = value_of(ActiveAgentKey, trail)
        if handoff.requested_agent is not None:  # it was never granted, so no later run has it
            update = ActivateAgent(replace(handoff, requested_agent=None))
            write_keys(state, (update_of(ActiveAgentKey, update),))
    relist(state)


@on(ev.HooksRan)
def _hooks_ran(state: RunState, event: ev.HooksRan, sources: Sources) -> None:
    call = None
    if state.hooks_due and state.hooks_due[0][0] == event.phase:
        call = state.hooks_due[0][1]
        state.hooks_due = state.hooks_due[1:]
    elif event.phase != "before_tool":
        state.prepared = True
    if event.updates:
        write_keys(state, event.updates, call)
    if event.error is not None:
        _hook_failed(state, ev.HookFailed(event.error), sources)
    elif event.terminate is not None:
        state.stop = state.stop or ev.RunEnding("aborted", ev.Reason("terminated", event.terminate))


@on(ev.HookFailed)
def _hook_failed(state: RunState, event: ev.HookFailed, sources: Sources) -> None:
    failure = ev.RunEnding("failed", ev.Reason("hook_error", event.error))
    state.stop = state.stop or failure
    if state.ending is not None and state.ending.status == "completed":
        state.ending = failure


@on(ev.HandedOff)
def _handed_off(state: RunState, event: ev.HandedOff, sources: Sources) -> None:
    state.agent, state.variant = sources.definition(event.definition), None
    before = value_of(ActiveAgentKey, state.trails.get(ActiveAgentKey.KEY))
    inherited = before.forbid if before.origin == state.start.agent else ()
    state.forbid = tuple(sorted({*state.forbid, *inherited, *state.agent.definition.forbid}))
    handoff = Handoff(event.agent, None, state.start.agent, state.forbid)
    write_keys(state, (update_of(ActiveAgentKey, ActivateAgent(handoff)),))
    _note_prompt(state)
    relist(state)
