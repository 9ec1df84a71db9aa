import pytest
from msgspec.structs import replace

from refold import InvalidInput, tool
from refold.ouroboros import Ouroboros, OuroborosEngine, OuroborosProtocol, OutOfOrder, Waiting
from tests.ouroboros.cast import CHECKED, JUDGED, SEED, model, worker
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
        engine.execute(seed)
    with pytest.raises(InvalidInput, match="not the execution"):
        engine.evaluate(seed, replace(work, output="Better"))
    child = engine.evolve(seed, engine.evaluate(seed, work))
    verdict = engine.evaluate(child, engine.execute(child))
    assert (child.generation, verdict.all_passed, engine.evolve(child, verdict)) == (1, True, None)


def test_a_written_seed_needs_no_interview(rt, tmp_path):
    engine = OuroborosEngine(rt, Ouroboros(model(), worker(tmp_path, "right"), tmp_path))
    assert engine.evaluate(SEED, engine.execute(SEED)).all_passed


def test_a_phase_that_waits_for_a_person_goes_on_when_it_is_called_again(rt, tmp_path):
    pay = tool(lambda: "paid", name="pay", approval=True)
    works = scripted(calling("pay"), "Paid.", tools=[pay])
    engine = OuroborosEngine(rt, Ouroboros(model(), works, tmp_path), account="acme")
    with pytest.raises(Waiting) as waiting:
        engine.execute(JUDGED)
    rt.approve(waiting.value.pending[0].id, by="bo")
    assert [call.output for call in engine.execute(JUDGED).tool_calls] == ["paid"]
