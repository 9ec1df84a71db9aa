"""The lineage of an Ouroboros loop, on its run's page."""

from html import unescape

from refold import Agent
from refold.ouroboros import Criterion, Ouroboros, Seed, lineage_of
from refold.testing import FunctionModel
from refold.viewer.page import standalone_page

GOAL = "Greet <b>warmly</b>"


def failing_loop(rt, folder, **options):
    """Its worker never says the word that the criterion looks for."""
    answers = iter(["Go away.", "Not now."])
    loop = Ouroboros(
        FunctionModel(lambda request: '{"diagnosis": "execution", "advice": "Be <i>kind</i>."}'),
        Agent("worker", FunctionModel(lambda request: next(answers))),
        folder,
        max_evolutions=1,
    )
    seed = Seed(GOAL, (Criterion("It says hello.", output_assertion="hello"),))
    return loop.start(rt, seed, **options).wait().run_id


def test_a_loops_page_shows_each_generation_and_no_other_run_has_a_lineage(rt, tmp_path):
    run_id = failing_loop(rt, tmp_path)
    page = standalone_page(rt.log, run_id)
    section = page.partition('<section id="lineage"')[2].partition("</section>")[0]
    assert "<b>warmly" not in section and "<i>" not in section
    assert "Not verified" in page.partition('<nav class="tabs"')[0]
    for said in ("Generation 1", GOAL, "Be <i>kind</i>.", "not met", "Not now."):
        assert said in unescape(section)
    work = lineage_of(rt.log, run_id).generations[0].execution.run_id
    assert str(work) in section and 'id="lineage"' not in standalone_page(rt.log, work)
