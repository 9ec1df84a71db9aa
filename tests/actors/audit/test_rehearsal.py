import asyncio

import pytest
from hypothesis import strategies as st
from msgspec.structs import replace

from refold import (
    Compaction,
    InvalidInput,
    Middleware,
    NotFound,
    Scope,
    Settings,
    Skip,
    StateKey,
    Terminate,
    audit,
    tool,
)
from refold.keys import InferenceOverrideState, Override
from refold.testing import assert_commutes, assert_replays, assert_tool_sequence
from tests.actors.audit.shop import Shop, Total, boss_of, parrot
from tests.support import calling, scripted

pytestmark = pytest.mark.both_back_ends


@pytest.fixture
def diverges(rt):
    """Where today's agent parts from a run of yesterday's."""

    def compare(then, now):
        found = audit.replay(rt.log, rt.run(then, "Refund A7").run_id, agent=now).divergence
        return found and (found.step, found.kind, found.field)

    return compare


def hooks(**methods):
    return [type("Hooks", (Middleware,), {k: staticmethod(v) for k, v in methods.items()})()]


def test_p5_todays_code_is_replayed_without_calling_a_tool_or_a_model(diverges):
    today = Shop()
    assert diverges(Shop().agent, today.agent) is None
    assert today.paid == today.requests == []


def test_one_changed_word_is_shown_with_the_words_round_it(rt):
    prompt = "Some rule. " * 500 + "Be {}. " + "Another rule. " * 500
    run_id = rt.run(Shop(prompt=prompt.format("kind")).agent, "go").run_id
    found = audit.replay(rt.log, run_id, agent=Shop(prompt=prompt.format("stern")).agent).divergence
    assert (found.step, found.kind) == (0, "prompt")
    assert "Be kind." in found.recorded and "Be stern." in found.replayed
    assert len(str(found)) < 500


def test_a_changed_prompt_is_reported_at_the_first_step_that_uses_it(diverges):
    def opening(ctx):
        if ctx.iteration < 2:
            ctx.update(InferenceOverrideState, Override(prompt="Look first."))

    then, now = (Shop(prompt=p, middleware=hooks(before_model=opening)).agent for p in "ab")
    assert diverges(then, now) == (2, "prompt", "prompt")

    def desk(prompt):
        second = parrot(name="second", prompt=prompt)
        return scripted(calling("transfer_to_second"), name="first", handoffs=[second])

    assert diverges(desk("a"), desk("b")) == (1, "prompt", "prompt")


def test_a_change_to_a_sub_agent_fails_the_run_of_its_parent(diverges):
    then, now = (boss_of(Shop(prompt=prompt).agent) for prompt in "ab")
    assert diverges(then, now) == (0, "prompt", "prompt")


def total(**changes):
    return type("Other", (Total,), changes)


def refuse(value, update):
    raise ValueError("too much")


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({"settings": Settings(temperature=0.5)}, (0, "prompt", "settings.temperature")),
        ({"tools": []}, (0, "schema", "tools.lookup")),
        ({"output": int}, (0, "schema", "output_schema")),
        ({"approval": True}, (1, "policy", "calls[0].approval")),
        ({"approval": lambda cents: cents > 50}, (1, "policy", "calls[0].approval")),
        ({"approval": lambda cents: cents > 500}, None),
        ({"forbid": ["irreversible"]}, (1, "policy", "verdicts[0]")),
        ({"max_iterations": 2}, (2, "policy", "type")),
        ({"model": "openai:another"}, None),
        (
            {"middleware": hooks(before_tool=lambda ctx, call: Skip("no"))},
            (0, "hook", "calls[0].skip"),
        ),
        (
            {"middleware": hooks(on_step_end=lambda ctx: Terminate("no"))},
            (0, "hook", "step_end.terminate"),
        ),
        ({"keys": []}, (1, "state", "total")),
        ({"keys": [total(SCOPE=Scope.Run)]}, (1, "state", "total.thread")),
        ({"keys": [total(apply=refuse)]}, (1, "state", "total")),
    ],
)
def test_the_first_divergence_is_named_by_step_and_field(diverges, options, expected):
    assert diverges(Shop().agent, Shop(**options).agent) == expected


def test_a_changed_schema_is_named_by_its_place(diverges):
    @tool(effect="read")
    def lookup(order: int) -> str:
        """Find an order."""

    shop = Shop()
    found = diverges(shop.agent, replace(shop.agent, tools=[lookup, shop.refund]))
    assert found == (0, "schema", "tools.lookup.parameters.properties.order.type")


def test_hooks_that_only_watch_can_come_and_go(diverges):
    seen = []
    names = ("on_run_start", "before_model", "after_model", "before_tool", "after_tool")
    watch = {name: lambda *_: seen.append(1) for name in (*names, "on_step_end", "on_run_end")}
    watching = Shop(middleware=hooks(**watch)).agent
    assert diverges(watching, Shop().agent) is None
    live = len(seen)
    assert diverges(Shop().agent, watching) is None
    assert len(seen) == 2 * live


def test_a_hook_that_decides_otherwise_or_is_gone_is_a_divergence(diverges):
    def charging(cents):
        def after_model(ctx, reply):
            ctx.update(Total, cents * ctx.iteration)

        return Shop(middleware=hooks(after_model=after_model)).agent

    assert diverges(charging(1), charging(2)) == (1, "hook", "after_model.updates[0].value")
    assert diverges(charging(1), Shop().agent) == (0, "hook", "after_model.updates[0]")


def test_a_reducer_is_held_to_the_values_that_compaction_saved(rt):
    def agent(key):
        counting = hooks(on_run_start=lambda ctx: ctx.update(key, 5))
        return parrot(keys=[key], middleware=counting, compaction=Compaction(tokens=9, keep=1))

    for _ in range(3):
        rt.run(agent(Total), "a long enough message", thread="t")
    assert audit.replay_all(rt.log, agent=agent(Total)).ok
    found = audit.replay_all(rt.log, agent=agent(total(apply=max))).failures[0].divergence
    assert (found.kind, found.recorded, found.replayed) == ("state", "10", "5")


def test_async_hooks_get_their_deps_on_the_callers_loop(rt):
    seen = []

    async def on_run_start(ctx):
        seen.append((ctx.deps, asyncio.get_running_loop()))

    run_id, agent = (
        rt.run(parrot(), "hi").run_id,
        parrot(middleware=hooks(on_run_start=on_run_start)),
    )

    async def main():
        assert (await audit.areplay(rt.log, run_id, agent=agent, deps="db")).ok
        assert seen == [("db", asyncio.get_running_loop())]
        assert_replays(agent, rt.log, run_id)

    asyncio.run(main())


def test_the_wrong_agent_is_an_error_and_never_a_pass(rt):
    run_id = rt.run(parrot(), "hi").run_id
    with pytest.raises(InvalidInput, match="of the agent 'parrot'"):
        assert_replays(Shop().agent, rt.log, run_id)
    with pytest.raises(NotFound, match="no run of the agent 'support'"):
        assert_replays(Shop().agent, rt.log)


def test_a_production_run_is_a_regression_test(rt, location, tmp_path):
    for name in ("earlier", "ticket"):
        rt.run(Shop().agent, "Refund A7", run_id=name, thread="t")
    (bundle := tmp_path / "run.json").write_bytes(
        audit.export_bundle(rt.log, "ticket", history=True)
    )
    for source in ((location, "ticket"), (location,), (bundle,), (bundle.read_bytes(),)):
        assert_replays(Shop().agent, *source)
        with pytest.raises(AssertionError, match=r"step 0 \(prompt\)"):
            assert_replays(Shop(prompt="Be stern.").agent, *source)
    assert_tool_sequence(rt.log, "ticket", ["lookup", "refund"])
    with pytest.raises(AssertionError, match="expected 'refund', found 'lookup'"):
        assert_tool_sequence(rt.log, "ticket", ["refund"])


def test_a_key_that_claims_to_commute_is_put_to_the_test():
    class Seen(StateKey[list[int], int]):
        KEY = "seen"

        @classmethod
        def apply(cls, value, update):
            return [*value, update]

    assert_commutes(Total)
    assert_commutes(Seen, st.just(1))
    with pytest.raises(AssertionError, match="'seen' does not commute"):
        assert_commutes(Seen)
