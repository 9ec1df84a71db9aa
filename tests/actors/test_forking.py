import asyncio

import pytest

from refold import AlreadyDecided, InvalidInput, NotFound, Runtime
from refold.testing import FunctionModel, ScriptedModel
from tests.actors.audit.shop import Shop, Total, boss_of, parrot


@pytest.fixture
def path(tmp_path):
    return tmp_path / "log"


def started(log, run_id):
    return [e.event for e in log.events(run_id) if e.event.tag == "step_started"]


def test_neither_branch_sees_the_others_later_turns(path):
    agent = parrot()
    with Runtime(path, [agent]) as rt:
        first, *_ = [rt.run(agent, word, thread="main") for word in ("one", "two", "three")]
        assert rt.get(first.run_id).fork(0, thread="side").wait().output == "one"
        assert rt.run(agent, "left", thread="side").output == "one left"
    with Runtime(path, [agent]) as rt:
        assert rt.run(agent, "four", thread="main").output == "one two three four"
        assert rt.run(agent, "right", thread="side").output == "one left right"


def test_a_fork_shares_its_prefix_by_reference_and_asks_the_same_request(path):
    shop = Shop()
    with Runtime(path) as rt:
        rt.run(shop.agent, "an earlier turn", thread="t")
        source = rt.run(shop.agent, "a needle", thread="t")
        fork = rt.get(source.run_id).fork(2).wait()
        assert (fork.status, fork.steps) == ("completed", 3)
        assert started(rt.log, fork.run_id) == started(rt.log, source.run_id)[2:]
        assert rt.log.messages(fork.run_id) == rt.log.messages(source.run_id)
        assert rt.log.state(fork.run_id, Total) == 200
        assert "needle" not in repr(rt.log.events(fork.run_id))
    assert len(shop.paid) == 2


def test_a_fork_takes_another_prompt_model_and_result(path):
    shop, seen = Shop(), []
    other = FunctionModel(lambda request: seen.append(request) or "Sorry.")
    with Runtime(path) as rt:
        source = rt.start(shop.agent, "Refund A7")
        source.wait()
        fork = source.fork(1, prompt="Be stern.", model=other, results={"lookup": {"cents": 0}})
        assert fork.wait().output == "Sorry."
        assert rt.log.messages(source.run_id)[2].text == '{"cents":100}'
    assert (seen[0].prompt, seen[0].messages[-1].text) == ("Be stern.", '{"cents":0}')


def test_a_fork_just_before_an_approved_call_asks_again(path):
    shop = Shop(approval=True)
    with Runtime(path) as rt:
        source = rt.start(shop.agent, "Refund A7")
        rt.approve(source.wait().pending[0].id, by="bo")
        source.wait()
        (item,) = source.fork(1, repeat=True).wait().pending
    assert (item.kind, shop.paid) == ("approval", ["A7"])


def test_p2_a_fork_repeats_an_effect_only_when_asked_even_after_a_restart(path):
    shop = Shop()
    with Runtime(path, [shop.agent]) as rt:
        source = rt.get(rt.run(shop.agent, "Refund A7").run_id)
        waiting = source.fork(0, prompt="Be stern.").wait()
        (item,) = waiting.pending
        assert (item.tool, shop.paid) == ("refund", ["A7"])
        assert "may repeat an effect" in item.reason
    with Runtime(path, [shop.agent]) as rt:
        rt.approve(item.id, by="bo")
        assert rt.get(waiting.run_id).wait().status == "completed"
        assert (len(shop.paid), shop.requests[-1].prompt) == (2, "Be stern.")
        assert rt.get(source.run_id).fork(0, repeat=True).wait().status == "completed"
    assert len(shop.paid) == 3


def test_p2_the_sub_agents_of_a_fork_ask_too(path):
    shop = Shop()
    with Runtime(path) as rt:
        source = rt.start(boss_of(shop.agent), "go")
        source.wait()
        (item,) = source.fork(0).wait().pending
    assert (item.tool, shop.paid) == ("refund", ["A7"])


def test_a_fork_of_a_fork_keeps_what_was_in_force_at_its_step(path):
    shop = Shop()
    with Runtime(path) as rt:
        source = rt.start(shop.agent, "Refund A7")
        source.wait()
        fork = source.fork(2, prompt="Be stern.")
        fork.wait()
        fork.fork(2).wait()
        assert shop.requests[-1].prompt == "Be stern."
        fork.fork(1).wait()
        assert shop.requests[-1].prompt == "Be kind and brief."


def test_a_fork_with_a_name_is_made_once(path):
    async def main():
        async with Runtime(path) as rt:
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
def test_a_bad_fork_is_refused_and_writes_nothing(path, at, options, error, message):
    with Runtime(path) as rt:
        source = rt.start(Shop().agent, "Refund A7", thread="t")
        source.wait()
        size = rt.log.size()
        with pytest.raises(error, match=message):
            source.fork(at, **options)
        assert rt.log.size() == size


def test_a_fork_made_without_the_code_waits_for_a_runtime_that_has_it(path):
    shop = Shop(fallbacks=[ScriptedModel(["", "", "Spare."], "testing:spare")])
    with Runtime(path) as rt:
        source = rt.run(shop.agent, "Refund A7")
    with Runtime(path) as rt:
        fork = rt.get(source.run_id).fork(2, model="testing:spare")
        assert fork.wait().pending[0].kind == "blocked"
    with Runtime(path, [shop.agent]) as rt:
        assert rt.get(fork.run_id).wait().output == "Spare."
