"""Users' state keys."""

import threading
from dataclasses import dataclass, field
from typing import TypeVar

import pytest

from refold import (
    InvalidInput,
    Merge,
    NotFound,
    Runtime,
    Scope,
    StateKey,
    ToolContext,
    open_log,
    tool,
)
from refold.events.run import KeyConflict
from refold.keys import RunLifecycle
from refold.testing import Call, Reply
from tests.support import PATIENCE, calling, result_texts, results, scripted


class Total(StateKey[int, int]):
    KEY = "total"

    @staticmethod
    def apply(value, update):
        if value + update < 0:
            raise ValueError("overdrawn")
        return value + update


class Shared(Total):
    KEY = "shared"
    MERGE = Merge.Commutative


@dataclass
class Basket:
    items: list[str] = field(default_factory=list)


class Cart(StateKey[Basket, str]):
    KEY = "cart"
    MERGE = Merge.Commutative
    SCOPE = Scope.Thread

    @staticmethod
    def apply(value, update):
        value.items.append(update)
        return value


KEYS = {key.KEY: key for key in (Total, Shared, Cart)}


def add(ctx: ToolContext, key: str, by: int | str):
    before = ctx.state[KEYS[key]]
    ctx.update(KEYS[key], by)
    assert ctx.state[KEYS[key]] == before
    return before


def agent_with(*replies, add=add):
    return scripted(*replies, "Done.", tools=[add], keys=list(KEYS.values()))


def test_p4_a_key_can_be_read_as_of_any_position(rt):
    run = rt.run(agent_with(*(calling("add", key="total", by=n) for n in (1, 2, 4))), "Go").run_id
    positions = [e.position for e in rt.log.events(run) if e.event.tag == "tool_finished"]
    assert [rt.log.state(run, Total, at=at) for at in positions] == [1, 3, 7]
    assert [rt.log.state(run, Total, at=at - 1) for at in positions] == [0, 1, 3]
    assert result_texts(rt.log, run) == ["0", "1", "3"]
    with pytest.raises(NotFound, match="starts at position"):
        rt.log.state(run, Total, at=0)


def play_turns(location, ledger):
    calls = [Call("add", {"key": "cart", "by": "tea"}), Call("add", {"key": "total", "by": 5})]
    agent = agent_with(Reply(calls=calls), add=tool(add, effect="idempotent"))
    with Runtime(location, [agent]) as rt:
        return [rt.run(agent, "Go", run_id=name, thread="ann").run_id for name in "ab"]


def test_p4_thread_keys_pass_on_and_run_keys_do_not_whenever_it_is_killed(everywhere):
    for location, _, (first, second) in everywhere(play_turns):
        with open_log(location) as log:
            assert result_texts(log, second) == ['{"items":["tea"]}', "0"]
            assert (log.state(first, Cart), log.state(second, Total)) == (Basket(["tea"]), 5)
            assert log.state(second, Cart) == Basket(["tea", "tea"])


def test_changing_a_value_that_was_read_changes_nothing(rt):
    def meddle(ctx: ToolContext):
        ctx.state[Cart].items.append("stolen")
        return ctx.state[Cart]

    replies = calling("add", key="cart", by="tea"), calling("meddle"), "Done."
    run = rt.run(scripted(*replies, tools=[add, meddle], keys=[Cart]), "Go").run_id
    assert result_texts(rt.log, run)[1] == '{"items":["tea"]}'


def test_an_update_that_cannot_apply_never_reaches_the_log(rt):
    def spoil(ctx: ToolContext):
        ctx.update(Total, 1)
        raise ValueError("changed my mind")

    def cheat(ctx: ToolContext):
        ctx.update(RunLifecycle, None)

    calls = [Call("add", {"key": "total", "by": by}) for by in (-1, "x")]
    calls += Call("add", {"key": "cart", "by": "tea"}), Call("spoil"), Call("cheat")
    agent = scripted(Reply(calls=calls), "Done.", tools=[add, spoil, cheat], keys=[Total])
    run = rt.run(agent, "Go").run_id
    overdrawn, mistyped, unregistered, _, derived = result_texts(rt.log, run)
    assert overdrawn == "'total' cannot take this update: overdrawn"
    assert mistyped == "'total' cannot take this update: Expected `int`, got `str`"
    assert "Cart is not registered" in unregistered
    assert "cannot be updated" in derived
    assert not any(getattr(entry.event, "changes", None) for entry in rt.log.events(run))


def test_a_duplicate_key_is_refused():
    class Twin(Total):
        pass

    class Impostor(Total):
        KEY = RunLifecycle.KEY

    for keys in ([Total, Twin], [Total, Total], [Impostor]):
        with pytest.raises(InvalidInput, match="2 state keys are named"):
            scripted(keys=keys)


def test_a_key_may_encode_its_value_itself(rt):
    class Phase(StateKey[complex, int]):
        KEY = "phase"
        apply = staticmethod(lambda value, update: value + update * 1j)
        encode = staticmethod(lambda value: [value.real, value.imag])
        decode = staticmethod(lambda data: complex(*data))

    def turn(ctx: ToolContext):
        ctx.update(Phase, 2)

    agent = scripted(calling("turn"), calling("turn"), "Done.", tools=[turn], keys=[Phase])
    assert rt.log.state(rt.run(agent, "Go").run_id, Phase) == 4j


def overlapping(key, updates):
    """Calls that all start on one snapshot, and finish in the reverse of their order."""
    finished = [threading.Event() for _ in updates]

    @tool(effect="read", name="add")
    def backwards(ctx: ToolContext, place: int):
        if place + 1 < len(updates):
            assert finished[place + 1].wait(PATIENCE)
        try:
            return add(ctx, key, updates[place])
        finally:
            finished[place].set()

    return Reply(calls=[Call("add", {"place": place}) for place in range(len(updates))]), backwards


def conflicts(log, run):
    return [
        (e.key, e.first, e.call)
        for e in (x.event for x in log.events(run))
        if type(e) is KeyConflict
    ]


def test_overlapping_updates_apply_in_call_order(rt):
    reply, backwards = overlapping("cart", ["a", "b", "c"])
    run = rt.run(agent_with(reply, add=backwards), "Go").run_id
    assert (rt.log.state(run, Cart), conflicts(rt.log, run)) == (Basket(["a", "b", "c"]), [])


def test_overlapping_writers_of_an_exclusive_key_conflict_and_the_later_run_again(rt):
    reply, backwards = overlapping("total", [1, 2, 4])
    run = rt.run(agent_with(reply, add=backwards), "Go").run_id
    assert conflicts(rt.log, run) == [("total", 0, 1), ("total", 0, 2)]
    assert (result_texts(rt.log, run), rt.log.state(run, Total)) == (["0", "1", "3"], 7)


def test_an_update_that_no_longer_applies_after_an_overlapping_one_is_not_logged(rt):
    reply, backwards = overlapping("shared", [-3, -3])
    agent = scripted(
        calling("seed", key="shared", by=5),
        reply,
        "Done.",
        tools=[backwards, tool(add, name="seed")],
        keys=[Shared],
    )
    run = rt.run(agent, "Go").run_id
    assert [each.is_error for each in results(rt.log, run)] == [False, False, True]
    assert rt.log.state(run, Shared) == 2


def test_p4_a_value_that_json_changes_is_the_same_live_and_rebuilt(rt):
    class Rounded(StateKey[float, float]):
        KEY = "rounded"
        apply = staticmethod(lambda value, update: value + update)
        encode = staticmethod(round)

    def nudge(ctx: ToolContext):
        ctx.update(Rounded, 0.4)
        return ctx.state[Rounded]

    run = rt.run(scripted(*[calling("nudge")] * 4, "Done.", tools=[nudge], keys=[Rounded]), "Go")
    assert (result_texts(rt.log, run.run_id)[-1], rt.log.state(run.run_id, Rounded)) == ("0.0", 0)


def test_a_generic_key_reads_as_the_type_that_it_is_given(rt):
    T = TypeVar("T")

    class Last(StateKey[T | None, T]):
        apply = staticmethod(lambda value, update: update)

    class LastBasket(Last[Basket]):
        KEY = "last"

    def keep(ctx: ToolContext):
        ctx.update(LastBasket, Basket(["tea"]))

    run = rt.run(scripted(calling("keep"), "Done.", tools=[keep], keys=[LastBasket]), "Go")
    assert rt.log.state(run.run_id, LastBasket) == Basket(["tea"])


@pytest.mark.parametrize(
    ("members", "cause"),
    [({"SCOPE": "thread"}, "one of Scope"), ({"default": lambda: 1 / 0}, "division by zero")],
)
def test_a_key_that_would_fail_in_a_run_is_refused_with_its_agent(members, cause):
    with pytest.raises(InvalidInput, match=cause):
        scripted(keys=[type("Odd", (Total,), members)])
