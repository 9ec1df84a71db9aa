"""Compaction, pins, bound reasoning and typed output."""

from dataclasses import dataclass

import pydantic
import pytest

from refold import (
    Agent,
    Compaction,
    Message,
    Middleware,
    ModelError,
    Runtime,
    Text,
    Usage,
    keys,
    tool,
)
from refold.events.messages import Reasoning, ToolCall
from refold.events.requests import Completion
from refold.testing import FunctionModel, Reply
from tests.actors.test_keys import Basket, Cart, add
from tests.support import assert_sendable, calling, intercept, scripted, tags, texts, watched


class Thinking:
    """Thinks, then makes two calls, for `rounds` steps of each run."""

    name = "thinking"

    def __init__(self, rounds):
        self.rounds, self.requests = rounds, []

    async def stream(self, request):
        self.requests.append(list(request.messages))
        thought = Reasoning(f"thought {len(self.requests)}", "us", "signature", bound=True)
        calls = [
            ToolCall(name, name, "{}")
            for name in ("look", "rules")[: 1 + (len(self.requests) == 2)]
        ]
        yield Completion(
            (thought, *calls) if request.iteration < self.rounds else (thought, Text("Done."))
        )


TOOLS = [
    tool(lambda: "x" * 100, name="look", effect="read"),
    tool(lambda: "the rules", name="rules", effect="read", pin=True),
]


def thoughts(messages):
    return [part.text for m in messages for part in m.parts if isinstance(part, Reasoning)]


@pytest.mark.parametrize("keep", [1, 2, 5])
def test_p7_whatever_the_limit_groups_stay_or_go_whole_and_the_log_keeps_all(rt, keep):
    for limit in range(1, 420, 35):
        model = Thinking(rounds=3)
        agent = Agent("agent", model, tools=TOOLS, compaction=Compaction(tokens=limit, keep=keep))
        pinned = Message("user", (Text("I am Ann."),), pinned=True)
        runs = [rt.run(agent, turn, thread=str(limit)) for turn in (pinned, "two", "three")]
        for number, request in enumerate(model.requests):
            assert_sendable(request)
            assert request[0] == pinned
            assert number < 2 or "the rules" in texts(request)
            assert ["I am Ann.", "two", "three"][number // 4] in texts(request)
        assert [len(rt.log.messages(run.run_id)) for run in runs] == [9, 8, 8]
        assert limit > 200 or len(model.requests[-1]) < 24


class Nagging(Middleware):
    def before_model(self, ctx):
        if ctx.iteration == 2:
            ctx.add_context(keys.ContextMessage("nag", "Hurry."))


def test_p7_requests_grow_only_at_the_end_or_else_bound_reasoning_is_dropped_for_good(rt):
    model = Thinking(rounds=5)
    run = rt.run(Agent("agent", model, tools=TOOLS, middleware=[Nagging()]), "Go").run_id
    # The message changes the opening of one request, and its going changes that of the next.
    assert list(map(thoughts, model.requests)) == [
        [], ["thought 1"], [], [], ["thought 4"], ["thought 4", "thought 5"],
    ]  # fmt: skip
    steps = [entry.event for entry in rt.log.events(run) if entry.event.tag == "step_started"]
    assert [step.step for step in steps if step.rebased] == [2, 3]
    assert len(thoughts(rt.log.messages(run))) == 6


def test_p4_a_turn_in_a_fresh_process_is_the_same_and_reads_only_what_compaction_kept(
    new_location, monkeypatch
):
    def talk(location, turns):
        replies = calling("add", key="cart", by="tea"), "Noted. " * 10
        agent, requests = watched(
            *replies, tools=[add], keys=[Cart], compaction=Compaction(tokens=900)
        )
        with Runtime(location) as rt:
            runs = [rt.run(agent, f"turn {turn}", run_id=str(turn), thread="ann") for turn in turns]
            reads = len(streams)
            return list(requests[-1].messages), rt.log.state(runs[-1].run_id, Cart), reads

    streams = set()
    intercept(
        monkeypatch.setattr, read=lambda real, stream, *a: streams.add(stream) or real(stream, *a)
    )
    warm, cart, _ = talk(new_location(), range(120))
    talk(location := new_location(), range(119))
    streams.clear()
    cold, same_cart, reads = talk(location, [119])
    assert (cold, same_cart, cart) == (warm, cart, Basket(["tea"] * 120))
    assert reads < 12


def test_a_summary_is_counted_and_one_that_fails_loses_nothing(rt):
    asked = []
    summaries = [ModelError("down"), Reply("They talked.", usage=Usage(50, 5))]

    def model(request):
        if request.prompt:
            asked.append(request)
            if isinstance(summary := summaries.pop(0), Exception):
                raise summary
            assert "user: one" in request.messages[0].text
            return summary
        return " ".join(texts(request.messages)) + " " * 200

    agent = Agent(
        "agent",
        FunctionModel(model),
        compaction=Compaction(tokens=50, keep=1, strategy="summarize"),
    )
    _, second, third = (rt.run(agent, turn, thread="ann") for turn in ("one", "two", "three"))
    assert "compaction_failed" in tags(rt.log, second.run_id) and second.output.startswith(
        "one one"
    )
    assert third.output.strip() == "[Summary of prior conversation]\nThey talked. three"
    assert third.usage == Usage(50, 5)
    assert [rt.log.request(run.run_id, 0, summary=True) for run in (second, third)] == asked


@dataclass
class Verdict:
    cents: int


class Ruling(pydantic.BaseModel):
    cents: int = pydantic.Field(gt=0)


@pytest.mark.parametrize(
    ("kind", "bad", "good", "value"),
    [
        (Verdict, '{"cents": "lots"}', '```json\n{"cents": 5}\n```', Verdict(5)),
        (Ruling, '{"cents": -1}', '{"cents": 5}', Ruling(cents=5)),
        (list[int], "Sure!", '{"result": [5]}', [5]),
    ],
)
def test_typed_output_is_repaired_in_recorded_rounds(rt, kind, bad, good, value):
    agent, requests = watched(bad, good, output=kind)
    result = rt.run(agent, "Go")
    assert result.output == rt.get(result.run_id).wait().output == value
    assert requests[0].output_schema["type"] == "object"
    assert requests[1].messages[-1].text.startswith("That answer does not fit the schema")
    assert tags(rt.log, result.run_id).count("output_checked") == 2


@pytest.mark.parametrize(("effort", "steps"), [("low", 1), ("medium", 3), ("high", 5)])
def test_output_that_is_never_right_fails_after_the_rounds_that_effort_allows(rt, effort, steps):
    result = rt.run(scripted(*["No."] * 9, output=Verdict), "Go", effort=effort)
    assert (result.status, result.reason.code, result.steps) == ("failed", "invalid_output", steps)
