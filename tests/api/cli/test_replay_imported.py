from pathlib import Path

import pytest
from msgspec.structs import replace

from refold import Agent, Tool, audit, open_log
from refold.projections.log import reader_of
from refold.testing import ScriptedModel
from tests.api.cli.driver import refold

AIRLINE = Path(__file__).parents[4] / "shared/data/transcripts/airline.jsonl"


def never(ctx, arguments):
    raise AssertionError("a replay calls no tool")


@pytest.mark.skipif(not AIRLINE.exists(), reason="the real conversations are not in ../shared")
def test_p5_real_conversations_replay_the_same_and_one_changed_word_shows(location):
    refold("import", AIRLINE, "--log", location)
    (summary,) = refold("replay", "--all", "--log", location, "--json").objects
    with open_log(location) as log:
        runs = log.runs()
        assert (summary["runs"], summary["steps"]) == (len(runs), sum(run.steps for run in runs))
        recorded = (
            reader_of(log)
            .loader.definition(log.events(runs[0].run_id)[0].event.definition)
            .definition
        )

    def agent(prompt):
        tools = [Tool.from_schema(t.schema, never, effect=t.effect) for t in recorded.tools]
        return Agent(recorded.name, ScriptedModel([]), prompt, tools, recorded.max_iterations)

    assert audit.replay_all(location, agent=agent(recorded.prompt.text)).failures == []
    other_name = replace(agent(recorded.prompt.text), name="airline")
    assert audit.replay(location, runs[0].run_id, agent=other_name).ok
    changed = audit.replay_all(
        location, agent=agent(recorded.prompt.text.replace("must", "may", 1))
    )
    assert changed.failed == sum(run.steps > 0 for run in runs)
    found = changed.failures[0].divergence
    assert (found.step, found.kind, found.field) == (0, "prompt", "prompt")
    assert "must" in found.recorded and "may" in found.replayed
