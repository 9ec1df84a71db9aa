"""The simulation can fail: each bug is planted in memory, alone, and a seed must expose it."""

import pytest
from msgspec.structs import replace

from refold.actors import companions, step
from refold.actors.audit import erasing
from refold.actors.decisions import planning
from refold.actors.run import RunActor
from refold.actors.services import Shelf
from refold.events import run as ev
from refold.projections.fold import common
from refold.store.plan import Plan
from tests.simulation.world import simulate


def acting_before_the_commit(real):
    async def save(actor, journal, errand):
        if actor.driving:
            actor._act(journal.state)
        await real(actor, journal, errand)

    return save


def repeating_what_a_crash_cut_off(real):
    def resumed(state, event, sources):
        real(state, event, sources)
        for call in state.calls:
            if call.status == "doubted":
                common.change_call(state, call.index, status="ready", unstarted=call.attempt)

    return resumed


def taking_every_owner_for_dead(real):
    return lambda plan, size, before, owner, alive: real(plan, size, before, owner, lambda _: False)


def dropping_keys_between_turns(real):
    return lambda shelf, previous: (real(shelf, previous)[0], {})


def adding_to_the_prompt_unrecorded(real):
    return lambda *arguments: replace(real(*arguments), prompt="Be brief.")


def sparing_forks(real):
    return lambda groups: [group for group in groups if group.runs]


def leaving_calls_unanswered(real):
    def wind_down(state, ending):
        following = real(state, ending)
        return ev.RunFinished(ending.status) if type(following) is ev.ToolAnswered else following

    return wind_down


def leaving_a_note_without_a_wake(real):
    return lambda *arguments: replace(real(*arguments), wake=None)


BUGS = [
    ("P1", RunActor, "_save", acting_before_the_commit),
    ("P2", common._handlers, ev.RunResumed, repeating_what_a_crash_cut_off),
    ("P3", Plan, "__init__", taking_every_owner_for_dead),
    ("P4", Shelf, "heritage", dropping_keys_between_turns),
    ("P5", step, "request_of", adding_to_the_prompt_unrecorded),
    ("P6", erasing, "with_forks", sparing_forks),
    ("P7", planning, "_wind_down", leaving_calls_unanswered),
    ("stuck", companions, "note", leaving_a_note_without_a_wake),
]


@pytest.mark.parametrize(
    ("promise", "place", "name", "bug"), BUGS, ids=[bug.__name__ for *_, bug in BUGS]
)
def test_a_planted_bug_is_caught(promise, place, name, bug, monkeypatch):
    if isinstance(place, dict):
        monkeypatch.setitem(place, name, bug(place[name]))
    else:
        monkeypatch.setattr(place, name, bug(getattr(place, name)))
    assert any((world.problem() or "").startswith(promise) for world in simulate(range(1000)))
