import asyncio

import pytest

from refold import AlreadyDecided, Compaction, InvalidInput, NotFound, Runtime, audit
from refold.testing import FunctionModel, ScriptedModel
from tests.actors.audit.shop import Shop, Total, boss_of, parrot
from tests.support import calling, scripted, tags


def started(log, run_id):
    return [e.event for e in log.events(run_id) if e.event.tag == "step_started"]


@pytest.mark.both_back_ends
def test_neither_branch_sees_the_others_later_turns(location):
    agent = parrot()
    with Runtime(location, [agent]) as rt:
        first, *_ = [rt.run(agent, word, thread="main") for word in ("one", "two", "three")]
        assert rt.get(first.run_id).fork(0, thread="side").wait().output == "one"
        assert rt.run(agent, "left", thread="side").output == "one left"
    with Runtime(location, [agent]) as rt:
        assert rt.run(agent, "four", thread="main").output == "one two three four"
        assert rt.run(agent, "right", thread="side").output == "one left right"


def test_a_fork_shares_its_prefix_by_reference_and_asks_the_same_request(location):
    shop = Shop()
    with Runtime(location) as rt:
        rt.run(shop.agent, "an earlier turn", thread="t")
        source = rt.run(shop.agent, "a needle", thread="t")
        fork = rt.get(source.run_id).fork(2).wait()
        assert (fork.status, fork.steps) == ("completed", 3)
        assert started(rt.log, fork.run_id) == started(rt.log, source.run_id)[2:]
        assert rt.log.messages(fork.run_id) == rt.log.messages(source.run_id)
        assert rt.log.state(fork.run_id, Total) == 200
        assert "needle" not in repr(rt.log.events(fork.run_id))
    assert len(shop.paid) == 2


def test_a_fork_takes_another_prompt_model_and_result(location):
    shop, seen = Shop(), []
    other = FunctionModel(lambda request: seen.append(request) or "Sorry.")
    with Runtime(location) as rt:
        source = rt.start(shop.agent, "Refund A7")
        source.wait()
        fork = source.fork(1, prompt="Be stern.", model=other, results={"lookup": {"cents": 0}})
        assert fork.wait().output == "Sorry."
        assert rt.log.messages(source.run_id)[2].text == '{"cents":100}'
    assert (seen[0].prompt, seen[0].messages[-1].text) == ("Be stern.", '{"cents":0}')


def test_a_fork_just_before_an_approved_call_asks_again(location):
    shop = Shop(approval=True)
    with Runtime(location) as rt:
        source = rt.start(shop.agent, "Refund A7")
        rt.approve(source.wait().pending[0].id, by="bo")
        source.wait()
        (item,) = source.fork(1, repeat=True).wait().pending
    assert (item.kind, shop.paid) == ("approval", ["A7"])


def test_p2_a_fork_repeats_an_effect_only_when_asked_even_after_a_restart(location):
    shop = Shop()
    with Runtime(location, [shop.agent]) as rt:
        source = rt.get(rt.run(shop.agent, "Refund A7").run_id)
        waiting = source.fork(0, prompt="Be stern.").wait()
        (item,) = waiting.pending
        assert (item.tool, shop.paid) == ("refund", ["A7"])
        assert "may repeat an effect" in item.reason
    with Runtime(location, [shop.agent]) as rt:
        rt.approve(item.id, by="bo")
        assert rt.get(waiting.run_id).wait().status == "completed"
        assert (len(shop.paid), shop.requests[-1].prompt) == (2, "Be stern.")
        assert rt.get(source.run_id).fork(0, repeat=True).wait().status == "completed"
    assert len(shop.paid) == 3


def test_p2_the_sub_agents_of_a_fork_ask_too(location):
    shop = Shop()
    with Runtime(location) as rt:
        source = rt.start(boss_of(shop.agent), "go")
        source.wait()
        (item,) = source.fork(0).wait().pending
    assert (item.tool, shop.paid) == ("refund", ["A7"])


def test_a_fork_of_a_fork_keeps_what_was_in_force_at_its_step(location):
    shop = Shop()
    with Runtime(location) as rt:
        source = rt.start(shop.agent, "Refund A7")
        source.wait()
        fork = source.fork(2, prompt="Be stern.")
        fork.wait()
        fork.fork(2).wait()
        assert shop.requests[-1].prompt == "Be stern."
        fork.fork(1).wait()
        assert shop.requests[-1].prompt == "Be kind and brief."


def test_p4_a_fork_of_a_compacted_and_handed_off_thread_goes_on_after_a_restart(location):
    seen = []
    second = parrot(seen, "second", compaction=Compaction(tokens=20, keep=1))
    first = scripted(calling("transfer_to_second"), name="first", handoffs=[second])
    with Runtime(location) as rt:
        for turn in range(4):
            source = rt.run(first, f"this is turn {turn}, and a long one", thread="t")
        assert "compacted" in tags(rt.log, source.run_id)
        assert rt.get(source.run_id).fork(0, thread="side").wait().agent == "second"
    with Runtime(location) as rt:
        for thread in ("t", "side"):
            rt.run(first, "and then", thread=thread)
    assert list(seen[-1].messages) == list(seen[-2].messages)
    assert audit.replay_all(location).ok


def test_a_fork_with_a_name_is_made_once(location):
    async def main():
        async with Runtime(location) as rt:
            source = await rt.astart(parrot(), "one")
            await source
            forks = [await source.afork(0, run_id="what-if") for _ in range(2)]
            assert (await forks[0]).run_id == forks[1].run_id
            with pytest.raises(AlreadyDecided, match="different fork"):
                await source.afork(0, run_id="what-if", prompt="else")

    asyncio.run(main())


@pytest.mark.parametrize(
    ("at", "options", "error", "message"),
    [
        (3, {}, NotFound, "no step 3: it has 3"),
        (-1, {}, NotFound, "no step -1"),
        ("1", {}, InvalidInput, "whole number"),
        (1, {"results": {"refund": "x"}}, InvalidInput, r"Those are: 0 \(lookup\)"),
        (1, {"results": {"lookup": "x", 0: "y"}}, InvalidInput, "two results"),
        (1, {"thread": "t"}, AlreadyDecided, "in use"),
        (1, {"model": "nonsense"}, InvalidInput, "does not name a model"),
        (1, {"model": 3}, InvalidInput, "neither a model"),
        (1, {"prompt": 3}, InvalidInput, "str"),
        (1, {"promt": "x"}, InvalidInput, "no option 'promt'"),
    ],
)
def test_a_bad_fork_is_refused_and_writes_nothing(location, at, options, error, message):
    with Runtime(location) as rt:
        source = rt.start(Shop().agent, "Refund A7", thread="t")
        source.wait()
        size = rt.log.size()
        with pytest.raises(error, match=message):
            source.fork(at, **options)
        assert rt.log.size() == size


def test_a_fork_made_without_the_code_waits_for_a_runtime_that_has_it(location):
    shop = Shop(fallbacks=[ScriptedModel(["", "", "Spare."], "testing:spare")])
    with Runtime(location) as rt:
        source = rt.run(shop.agent, "Refund A7")
    with Runtime(location) as rt:
        fork = rt.get(source.run_id).fork(2, model="testing:spare")
        assert fork.wait().pending[0].kind == "blocked"
    with Runtime(location, [shop.agent]) as rt:
        assert rt.get(fork.run_id).wait().output == "Spare."
