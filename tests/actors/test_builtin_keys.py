"""Each built-in key has its effect on a run, wherever the run's process is killed.

Every scenario ends with a pass in which nothing is killed.
"""

import asyncio

from refold import (
    Agent,
    Compaction,
    Middleware,
    Runtime,
    Settings,
    Stop,
    ToolContext,
    Usage,
    keys,
    open_log,
    tool,
)
from refold.projections.builtin import BUILTIN_KEYS
from refold.testing import Call, FunctionModel, Reply
from tests.support import calling, result_texts, scripted, texts


def noting(ledger, *replies, name="agent", model="first"):
    """A model that notes what it was given at each step."""

    async def answer(request):
        seen = {
            "model": model,
            "prompt": request.prompt,
            "messages": texts(request.messages),
            "tools": [schema.name for schema in request.tools],
            "temperature": request.settings.temperature,
        }
        ledger.add(f"{name} {request.iteration}", seen)
        return replies[request.iteration]

    return FunctionModel(answer, model)


def given(ledger, field, steps, name="agent"):
    """One field of each step's request. A step that was asked twice was asked the same."""
    asked = [ledger[f"{name} {step}"] for step in range(steps)]
    assert all(attempt == attempts[0] for attempts in asked for attempt in attempts)
    return [attempts[0][field] for attempts in asked]


def run(location, agent, *turns):
    with Runtime(location, [agent]) as rt:
        return [rt.run(agent, turn, run_id=turn, thread="ann") for turn in turns or ["go"]][-1]


def history_of(location, key, name="go"):
    """The values that a key took, in order."""
    values = []
    with open_log(location) as log:
        for position in sorted({entry.position for entry in log.events(name)}):
            if (value := log.state(name, key, at=position)) not in values[-1:]:
                values.append(value)
    return values


@tool(effect="read")
def look():
    return "ok"


LOOKING = [calling("look")] * 3 + ["Done."]


def test_there_are_fourteen():
    assert len(BUILTIN_KEYS) == 14
    assert all(getattr(keys, key.__name__) is key for key in BUILTIN_KEYS.values())


class Reminders(Middleware):
    def on_run_start(self, ctx):
        ctx.add_context(keys.ContextMessage("b", "always", persistent=True, priority=2))
        ctx.add_context(keys.ContextMessage("a", "once", priority=1))

    def before_model(self, ctx):
        ctx.add_context(keys.ContextMessage("z", "nag", target="suffix_system", cooldown_turns=2))
        if ctx.iteration == 3:
            ctx.update(keys.ContextMessageStore, keys.Remove("b"))


def play_context(location, ledger):
    return run(
        location, Agent("agent", noting(ledger, *LOOKING), tools=[look], middleware=[Reminders()])
    )


def test_context_messages_and_their_throttle_shape_requests_but_not_history(everywhere):
    for location, ledger, _ in everywhere(play_context):
        notes = [[t for t in each if t not in ("", "ok")] for each in given(ledger, "messages", 4)]
        assert notes == [
            ["once", "always", "go", "nag"],
            ["always", "go"],
            ["always", "go", "nag"],
            ["go"],
        ]
        with open_log(location) as log:
            assert "always" not in texts(log.messages("go"))
            assert log.state("go", keys.ContextThrottleState).entries["z"].last_step == 3


def play_override(location, ledger):
    @tool(effect="read")
    def escalate(ctx: ToolContext):
        ctx.update(keys.InferenceOverrideState, keys.Override(model="second", prompt="Think."))
        ctx.update(keys.InferenceOverrideState, keys.Override(settings=Settings(temperature=1)))

    replies = calling("escalate"), calling("look"), "Done."
    first, second = noting(ledger, *replies), noting(ledger, *replies, model="second")
    options = {"fallbacks": [second], "settings": Settings(temperature=0), "prompt": "Help."}
    return run(location, Agent("agent", first, tools=[escalate, look], **options))


def test_an_inference_override_holds_for_one_step(everywhere):
    for _, ledger, _ in everywhere(play_override):
        assert given(ledger, "model", 3) == ["first", "second", "first"]
        assert given(ledger, "temperature", 3) == [0, 1, 0]
        assert given(ledger, "prompt", 3) == ["Help.", "Think.", "Help."]


def play_filter(location, ledger):
    @tool(effect="read")
    def unlock(ctx: ToolContext):
        ctx.activate("secret")
        ctx.update(keys.ToolFilterState, keys.IncludeOnly(("look", "unlock")))
        ctx.update(keys.ToolFilterState, keys.IncludeOnly(("secret",)))
        ctx.update(keys.ToolFilterState, keys.Exclude("look"))
        return "unlocked"

    secret = tool(lambda: "found", name="secret", effect="read", active=False)
    replies = (
        Reply(calls=[Call("secret"), Call("unlock")]),
        Reply(calls=[Call("look"), Call("secret")]),
        "Done.",
    )
    spare = tool(lambda: None, name="spare")
    return run(
        location, Agent("agent", noting(ledger, *replies), tools=[look, unlock, secret, spare])
    )


def test_the_tool_filter_decides_what_is_offered_and_what_can_run(everywhere):
    for location, ledger, _ in everywhere(play_filter):
        assert given(ledger, "tools", 3) == [
            ["look", "unlock", "spare"],
            ["unlock", "secret"],
            ["look", "unlock", "secret", "spare"],
        ]
        with open_log(location) as log:
            starts = [text[:7] for text in result_texts(log, "go")]
            assert starts == ["Unknown", "unlocke", "Unknown", "found"]


def play_approval(location, ledger):
    pay = tool(lambda: "paid", name="pay", effect="idempotent", approval=True)
    agent = scripted(Reply(calls=[Call("pay", id="a"), Call("pay", id="b")]), "Done.", tools=[pay])
    with Runtime(location, [agent]) as rt:
        for item in rt.run(agent, "go", run_id="go").pending[::-1]:
            (rt.approve if item.id.endswith(":1") else rt.reject)(item.id, by="bo")
        return rt.get("go").wait()


def test_lifecycle_and_call_states_hold_a_run_until_its_calls_are_decided(everywhere):
    for location, _, result in everywhere(play_approval):
        assert result.output == "Done."
        lives = [(v.status, v.status_reason) for v in history_of(location, keys.RunLifecycle)]
        assert ("waiting", "decision") in lives and lives[-1] == ("done", "end_turn")
        states = [
            [c.status for c in v.calls.values()] for v in history_of(location, keys.ToolCallStates)
        ]
        assert ["suspended", "suspended"] in states
        assert any(each[:1] == ["running"] for each in states)


def play_background(location, ledger):
    with Runtime(location) as rt:

        async def research(request):
            def parent_waits():
                events = (entry.event for entry in rt.log.follow())
                return next(e for e in events if getattr(e, "on", None) == "awaiting_tasks")

            await asyncio.to_thread(parent_waits)
            return "42"

        helper = Agent("helper", FunctionModel(research)).as_tool(background=True)
        model = noting(ledger, calling("helper", prompt="dig"), "Working on it.", "It is 42.")
        return rt.run(Agent("agent", model, tools=[helper]), "go", run_id="go")


def test_pending_work_keeps_a_run_open_until_its_background_task_reports(everywhere):
    for location, ledger, result in everywhere(play_background):
        assert result.output == "It is 42."
        assert given(ledger, "messages", 3)[2][-1].endswith("completed]\n42")
        assert [v.has_pending for v in history_of(location, keys.PendingWorkKey)] == [
            False,
            True,
            False,
        ]
        views = history_of(location, keys.BackgroundTaskViewKey)
        tasks = [(t.task_type, t.description, t.status) for v in views for t in v.tasks.values()]
        assert tasks == [("helper", "dig", "running"), ("helper", "dig", "completed")]


def play_compaction(location, ledger):
    steps = noting(ledger, calling("dump"), calling("dump"), "Done.")

    class Summarizing:
        name = "first"

        def stream(self, request):
            return (steps if request.tools else FunctionModel(lambda _: "a dump")).stream(request)

    dump = tool(lambda: "x" * 400, name="dump", effect="read")
    rule = Compaction(tokens=150, keep=1, strategy="summarize")
    return run(location, Agent("agent", Summarizing(), tools=[dump], compaction=rule))


def test_compaction_replaces_old_history_with_a_summary(everywhere):
    for location, ledger, _ in everywhere(play_compaction):
        summary = "[Summary of prior conversation]\na dump"
        assert given(ledger, "messages", 3)[2] == ["go", summary, "", "x" * 400]
        values = history_of(location, keys.CompactionStateKey)
        assert [(v.total_compactions, v.in_flight) for v in values] == [
            (0, False),
            (0, True),
            (1, False),
        ]
        assert values[-1].boundaries[0].post_tokens < values[-1].boundaries[0].pre_tokens


def play_handoff(location, ledger):
    billing = Agent(
        "billing", noting(ledger, "Still billing.", "Billing here.", name="billing"), "Bill."
    )
    triage = Agent("agent", noting(ledger, calling("transfer_to_billing")), handoffs=[billing])
    return run(location, triage, "go", "again")


def test_a_handoff_lasts_for_the_thread(everywhere):
    for location, ledger, result in everywhere(play_handoff):
        assert (result.agent, result.output) == ("billing", "Still billing.")
        assert given(ledger, "prompt", 2, "billing") == ["Bill.", "Bill."]
        assert given(ledger, "messages", 1, "billing")[0][-2:] == ["Billing here.", "again"]
        assert history_of(location, keys.ActiveAgentIdKey) == [None, "billing"]
        assert history_of(location, keys.ActiveAgentKey, "again")[-1].active_agent == "billing"


def play_budget(location, ledger):
    reply = Reply(calls=[Call("look")], usage=Usage(30, 10))
    return run(
        location, Agent("agent", noting(ledger, *[reply] * 9), tools=[look], stop=Stop(tokens=100))
    )


def test_stop_statistics_end_a_run_before_it_overspends(everywhere):
    for location, ledger, result in everywhere(play_budget):
        assert (result.reason.code, result.steps, ledger["agent 3"]) == ("token_budget", 3, [])
        stats = history_of(location, keys.StopConditionStatsKey)[-1]
        assert (stats.step_count, stats.total_input_tokens, stats.total_output_tokens) == (
            3,
            90,
            30,
        )


class Planner(Middleware):
    @property
    def actions(self):
        return {"remind": self.remind, "break": lambda ctx, payload: self.remind(ctx, payload) / 0}

    def remind(self, ctx, payload):
        ctx.add_context(keys.ContextMessage(payload, payload))


def play_actions(location, ledger):
    @tool(effect="read")
    def plan(ctx: ToolContext):
        ctx.schedule("break", "never")
        ctx.schedule("remind", "soon", "after_tool")
        ctx.schedule("remind", "later", "after_model")
        ctx.schedule("nobody's")

    model = noting(ledger, calling("plan"), calling("look"), "Done.")
    return run(location, Agent("agent", model, tools=[plan, look], middleware=[Planner()]))


def test_scheduled_actions_run_in_their_phase_and_failures_are_set_aside(everywhere):
    for location, ledger, result in everywhere(play_actions):
        assert result.output == "Done."
        assert [each[0] for each in given(ledger, "messages", 3)] == ["go", "soon", "later"]
        pending = history_of(location, keys.PendingScheduledActions)
        assert [[action.payload for action in each] for each in pending][-2:] == [["later"], []]
        broken, unknown = history_of(location, keys.FailedScheduledActions)[-1]
        assert "unsupported operand" in broken.error and "no middleware handles" in unknown.error
