import asyncio
from concurrent.futures import ThreadPoolExecutor

import pytest
from msgspec.structs import replace

from refold import Agent, InvalidInput, Runtime, tool
from refold.ouroboros import (
    Ouroboros,
    OuroborosEngine,
    OuroborosProtocol,
    OutOfOrder,
    Waiting,
    lineage_of,
)
from refold.testing import FunctionModel
from tests.ouroboros.cast import CHECKED, CLEAR, JUDGED, SEED, model, worker
from tests.support import calling, scripted


def test_phases_go_in_order_and_take_only_what_was_recorded(rt, tmp_path):
    prompts = []
    thinker = model(lambda role, request: prompts.append(request.prompt))
    loop = Ouroboros(thinker, worker(tmp_path), tmp_path, criteria=[CHECKED])
    engine = OuroborosEngine(rt, loop)
    assert isinstance(engine, OuroborosProtocol)
    vague = engine.interview("Write it")
    assert [each.kind for each in engine.interview_structured("Write it")] == ["single_choice"]
    assert len(prompts) == 1
    with pytest.raises(OutOfOrder, match="interview is due"):
        engine.generate_seed(vague)
    engine.set_persona_prompt("Be terse.")
    seed = engine.generate_seed(engine.interview("Blue"))
    assert prompts[-1].startswith("Be terse.\n\nYou turn")
    with pytest.raises(InvalidInput, match="not the seed"):
        engine.execute(JUDGED)
    work = engine.execute(seed)
    engine = OuroborosEngine(rt, loop, thread=engine.thread)
    with pytest.raises(OutOfOrder, match="evaluate is due"):
        engine.evolve(seed, None)
    with pytest.raises(InvalidInput, match="not the execution"):
        engine.evaluate(seed, replace(work, output="Better"))
    failure = engine.evaluate(seed, work)
    with pytest.raises(OutOfOrder, match="evolve is due"):
        engine.execute(seed)
    child = engine.evolve(seed, failure)
    with pytest.raises(OutOfOrder, match="execute is due"):
        engine.evaluate(child, work)
    with pytest.raises(OutOfOrder, match="execute is due"):
        engine.evolve(child, failure)
    verdict = engine.evaluate(child, engine.execute(child))
    assert (child.generation, verdict.all_passed, engine.evolve(child, verdict)) == (1, True, None)


def test_a_written_seed_needs_no_interview(rt, tmp_path):
    engine = OuroborosEngine(rt, Ouroboros(model(), worker(tmp_path, "right"), tmp_path))
    assert engine.evaluate(SEED, engine.execute(SEED)).all_passed


@pytest.mark.parametrize("late", [False, True])
def test_a_phase_that_waits_for_a_person_goes_on_when_it_is_called_again(rt, tmp_path, late):
    pay = tool(lambda: "paid", name="pay", approval=True)
    works = scripted(calling("pay"), "Paid.", tools=[pay])
    engine = OuroborosEngine(rt, Ouroboros(model(), works, tmp_path), account="acme")
    with pytest.raises(Waiting) as waiting:
        engine.execute(JUDGED)
    rt.approve(waiting.value.pending[0].id, by="bo")
    if late:
        rt.get(rt.log.runs(agent="ouroboros")[0].run_id).wait()
    assert [call.output for call in engine.execute(JUDGED).tool_calls] == ["paid"]


def test_the_last_call_made_again_gives_its_result_and_runs_nothing(rt, tmp_path):
    loop = Ouroboros(model(interviewer=lambda _: CLEAR), worker(tmp_path), tmp_path, [CHECKED])
    engine = OuroborosEngine(rt, loop)

    def twice(phase, *arguments):
        result, runs = phase(*arguments), len(rt.log.runs())
        assert (phase(*arguments), len(rt.log.runs())) == (result, runs)
        return result

    seed = twice(engine.generate_seed, engine.interview("Write it"))
    while seed:
        seed = twice(engine.evolve, seed, twice(engine.evaluate, seed, twice(engine.execute, seed)))
    assert [each.passed for each in engine.lineage.generations] == [False, True]


def test_a_loop_and_each_of_its_phases_can_be_awaited(location, tmp_path):
    loop = Ouroboros(model(), worker(tmp_path), tmp_path, [CHECKED])

    async def main():
        async with Runtime(location) as rt:
            result = await (await loop.astart(rt, JUDGED))
            assert lineage_of(rt.log, result.run_id).passed
            engine = OuroborosEngine(rt, loop)
            assert (await engine.ainterview_structured("Write it"))[0].text == "Which colour?"
            seed = await engine.agenerate_seed(await engine.ainterview("Blue"))
            while seed:
                verdict = await engine.aevaluate(seed, await engine.aexecute(seed))
                seed = await engine.aevolve(seed, verdict)
            return engine.lineage

    assert [each.passed for each in asyncio.run(main()).generations] == [False, True]


def test_awaited_phases_leave_the_event_loops_pool_to_their_runs(location, tmp_path):
    async def answer(request):  # as an SDK does, to look up a host
        return await asyncio.wait_for(asyncio.to_thread(str, "Hello"), 5)

    loop = Ouroboros(model(), Agent("worker", FunctionModel(answer)), tmp_path)

    async def main():
        asyncio.get_running_loop().set_default_executor(ThreadPoolExecutor(2))
        async with Runtime(location) as rt:
            return await asyncio.gather(*(OuroborosEngine(rt, loop).aexecute(JUDGED) for _ in "ab"))

    assert [work.output for work in asyncio.run(main())] == ["Hello", "Hello"]
