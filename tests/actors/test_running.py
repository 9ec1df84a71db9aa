import asyncio
import contextvars
import threading
from uuid import UUID, uuid4

import pytest

from refold import (
    Agent,
    AlreadyDecided,
    Image,
    InvalidInput,
    Message,
    NotFound,
    RunId,
    Runtime,
    RuntimeClosed,
    Text,
    ToolContext,
    open_log,
    tool,
)
from refold.events.messages import ToolCall
from refold.testing import Call, FunctionModel, Reply
from tests.support import (
    PATIENCE,
    Gate,
    assert_sendable,
    calling,
    intercept,
    result_texts,
    results,
    scripted,
    tags,
    texts,
    watched,
)

pytestmark = pytest.mark.both_back_ends


@tool(effect="read")
def lookup(order: str) -> dict[str, int]:
    return {"cents": 100}


def test_a_run_calls_its_tool_and_completes(rt, location):
    agent, requests = watched(
        calling("lookup", order="A7"), "Done.", tools=[lookup], prompt="Help."
    )
    result = rt.run(agent, "Find A7")
    assert (result.status, result.output, result.steps) == ("completed", "Done.", 2)
    assert [request.prompt for request in requests] == ["Help.", "Help."]
    assert texts(requests[0].messages) == ["Find A7"]
    assert texts(requests[1].messages) == ["Find A7", "", '{"cents":100}']
    assert requests[0].step_id != requests[1].step_id
    with open_log(location) as log:
        assert texts(log.messages(result.run_id)) == ["Find A7", "", '{"cents":100}', "Done."]
        assert log.verify().ok


def test_p1_a_model_or_a_tool_starts_only_after_its_intent_is_on_disk(rt):
    seen = []

    def model(request):
        seen.append(tags(rt.log, request.run_id)[-1])
        return [calling("pay"), "Done."][request.iteration]

    def pay(ctx: ToolContext):
        seen.append(tags(rt.log, ctx.run_id)[-1])

    rt.run(Agent("agent", FunctionModel(model), tools=[pay]), "Go")
    assert seen == ["step_started", "tool_started", "step_started"]


def test_a_step_takes_two_commits(location, monkeypatch):
    commits = []
    intercept(monkeypatch.setattr, commit=lambda real, batches: commits.append(1) or real(batches))
    with Runtime(location) as rt:
        rt.run(scripted(*[calling("lookup", order="A")] * 10, "Done.", tools=[lookup]), "Go")
    definition, final_step = 1, 2
    assert len(commits) == definition + 2 * 10 + final_step


def test_bad_calls_and_exceptions_become_error_results(rt):
    def broken():
        raise ValueError("no such order")

    def quits():
        raise SystemExit(3)

    async def quits_too():
        raise SystemExit("bye")

    def odd():
        return object()

    calls = [
        Call("lookup", {"order": 7}),
        Call("lookup", '{"order": "A'),
        Call("lookup", {"order": "A7", "extra": 1}),
        Call("lookup", "[" * 5000),
        Call("nope"),
        *map(Call, ("broken", "quits", "quits_too", "odd")),
    ]
    agent = scripted(Reply(calls=calls), "Sorry.", tools=[lookup, broken, quits, quits_too, odd])
    result = rt.run(agent, "Go")
    found = results(rt.log, result.run_id)
    assert result.output == "Sorry."
    assert all(each.is_error for each in found)
    assert all(each.text.startswith("Invalid args: ") for each in found[:4])
    assert (
        found[4].text == "Unknown tool 'nope'. Active tools: lookup, broken, quits, quits_too, odd"
    )
    assert [each.text for each in found[5:8]] == ["no such order", "3", "bye"]
    assert found[8].text.startswith("Failed to serialize tool output: ")


def test_p7_missing_and_repeated_call_ids_are_told_apart(rt):
    calls = [Call("lookup", {"order": "A"}, id) for id in ("", "x", "x", "", "x_0_2")]
    result = rt.run(scripted(Reply(calls=calls), "Done.", tools=[lookup]), "Go")
    assert_sendable(rt.log.messages(result.run_id))


def test_reads_overlap_and_other_calls_run_alone_in_the_models_order(rt):
    together, order = threading.Barrier(2, timeout=PATIENCE), []

    @tool(effect="read")
    def read(name: str):
        together.wait()
        order.append("read")
        return name

    def write(name: str):
        order.append(name)
        return name

    kinds = ["read", "read", "write", "write", "read", "read"]
    calls = [Call(kind, {"name": str(number)}) for number, kind in enumerate(kinds)]
    result = rt.run(scripted(Reply(calls=calls), "Done.", tools=[read, write]), "Go")
    assert order == ["read", "read", "2", "3", "read", "read"]
    assert result_texts(rt.log, result.run_id) == list("012345")


def test_submitting_a_run_id_again_joins_the_run(rt):
    agent, requests = watched("Done.")
    first = rt.run(agent, "Go", run_id="ticket-42")
    size = rt.log.size()
    assert rt.run(agent, "Go", run_id="ticket-42") == first
    assert (len(requests), rt.log.size()) == (1, size)
    with pytest.raises(AlreadyDecided, match="different input"):
        rt.run(agent, "Stop", run_id="ticket-42")


def test_many_submitting_one_id_at_once_get_one_run(location):
    agent, requests = watched("Done.")

    async def main():
        async with Runtime(location) as one, Runtime(location) as other:
            runs = [rt.arun(agent, "Go", run_id="same", thread="t") for rt in [one, other] * 10]
            return await asyncio.gather(*runs)

    assert {result.output for result in asyncio.run(main())} == {"Done."}
    assert len(requests) == 1


def test_a_run_id_is_a_uuid_or_its_text_or_derives_from_a_name(rt):
    agent, given = scripted("Done."), uuid4()
    assert rt.run(agent, "Go", run_id=given).run_id == given
    assert rt.get(str(given).upper()).wait().run_id == given
    named = rt.run(agent, "Go", run_id="ticket-42").run_id
    assert isinstance(named, RunId) and isinstance(named, UUID)
    assert rt.log.run("ticket-42").run_id == named
    with pytest.raises(NotFound):
        rt.get("ticket-43")


def test_p9_one_account_never_sees_anothers_data(rt):
    agent, requests = watched("Done.")
    ours = rt.run(agent, "Ours", run_id="t", thread="ann", account="acme")
    theirs = rt.run(agent, "Theirs", run_id="t", thread="ann", account="zenith")
    assert texts(requests[1].messages) == ["Theirs"]
    acme = rt.log.for_account("acme")
    assert [run.run_id for run in acme.runs(thread="ann")] == [ours.run_id]
    assert acme.run("t").run_id == ours.run_id
    for read in (acme.run, acme.events, acme.messages, lambda run: rt.get(run, account="acme")):
        with pytest.raises(NotFound, match=f"^there is no run {theirs.run_id}$"):
            read(theirs.run_id)
    with pytest.raises(AlreadyDecided, match=r"in use$"):
        rt.run(agent, "Theirs", run_id=theirs.run_id, thread="ann", account="acme")


def test_a_threads_history_passes_from_run_to_run_and_process_to_process(location):
    agent, requests = watched("Noted.")
    for turns in (["one", "two"], ["three"]):
        with Runtime(location) as rt:
            for text in turns:
                rt.run(agent, text, thread="ann")
    assert texts(requests[2].messages) == ["one", "Noted.", "two", "Noted.", "three"]
    assert texts(requests[0].messages) == ["one"]


def test_runs_of_a_thread_take_turns_in_the_order_they_came(rt):
    gate = Gate()

    def model(request):
        gate.pass_through()
        return str(len(request.messages))

    agent = Agent("agent", FunctionModel(model))
    handles = [rt.start(agent, str(number), thread="ann") for number in range(6)]
    handles[2].cancel()
    assert handles[2].wait().status == "aborted"
    gate.open()
    assert [handle.wait().output for handle in handles] == ["1", "3", None, "5", "7", "9"]


def test_a_run_behind_a_waiting_run_shows_what_holds_it_up(rt):
    agent = scripted(calling("pay"), "Done.", tools=[tool(lambda: 1, name="pay", approval=True)])
    first = rt.run(agent, "one", thread="ann")
    second = rt.run(scripted("Hello.", name="other"), "two", thread="ann")
    assert (second.status, second.pending) == ("waiting", first.pending)
    rt.approve(first.pending[0].id, by="bo")
    assert rt.get(second.run_id).wait().output == "Hello."


def test_no_more_runs_are_active_than_the_bound(location):
    active, peak = set(), []

    async def model(request):
        active.add(request.run_id)
        peak.append(len(active))
        await asyncio.sleep(0)
        if request.iteration == 0:
            return calling("lookup", order="A")
        active.remove(request.run_id)
        return "Done."

    async def main():
        agent = Agent("agent", FunctionModel(model), tools=[lookup])
        async with Runtime(location, max_active=3) as rt:
            return await asyncio.gather(*(rt.arun(agent, "Go") for _ in range(40)))

    assert {result.status for result in asyncio.run(main())} == {"completed"}
    assert max(peak) == 3


def test_closing_lets_started_and_queued_runs_finish(location):
    agent = scripted(calling("lookup", order="A"), "Done.", tools=[lookup])
    with Runtime(location, max_active=2) as rt:
        for number in range(20):
            rt.start(agent, "Go", thread=str(number % 3))
    with open_log(location) as log:
        assert [run.status for run in log.runs()] == ["completed"] * 20
    with pytest.raises(RuntimeClosed):
        rt.run(agent, "Go")


def test_closing_on_an_error_records_what_is_in_flight_and_starts_nothing_more(location, ledger):
    gate = Gate()

    def pay(n: int):
        gate.pass_through()
        ledger.add("paid", n)

    agent = scripted(
        Reply(calls=[Call("pay", {"n": 1}), Call("pay", {"n": 2})]), "Done.", tools=[pay]
    )

    async def main():
        with pytest.raises(KeyError):
            async with Runtime(location) as rt:
                await rt.astart(agent, "Go", run_id="run")
                await asyncio.to_thread(gate.wait)
                asyncio.get_running_loop().call_soon(gate.open)
                raise KeyError

    asyncio.run(main())
    assert ledger["paid"] == [1]
    with Runtime(location, [agent]) as rt:
        assert rt.get("run").wait().status == "completed"
    assert ledger["paid"] == [1, 2]


def test_a_call_that_outlasts_closing_has_an_unknown_outcome(location):
    gate = Gate()
    agent = scripted(calling("pay"), tools=[tool(gate.pass_through, name="pay")])
    with Runtime(location, close_timeout=0.05) as rt:
        rt.start(agent, "Go", run_id="run")
        gate.wait()
    with Runtime(location, [agent]) as rt:
        assert [item.kind for item in rt.get("run").wait().pending] == ["unknown_outcome"]
    gate.open()


def test_async_code_runs_on_the_hosts_loop_with_the_callers_context(location):
    tenant, seen = contextvars.ContextVar("tenant"), []

    async def on_loop():
        seen.append((tenant.get(), asyncio.get_running_loop()))

    @tool(approval=True)
    def in_thread():
        seen.append((tenant.get(), threading.current_thread() is threading.main_thread()))

    agent = scripted(calling("on_loop"), calling("in_thread"), "Done.", tools=[on_loop, in_thread])

    async def main():
        async with Runtime(location) as rt:
            tenant.set("caller")
            result = await rt.arun(agent, "Go")
            tenant.set("approver")
            await rt.aapprove(result.pending[0].id, by="bo")
            await (await rt.aget(result.run_id))
            with pytest.raises(Exception, match="would block"):
                rt.run(agent, "Go")
            assert (
                await asyncio.to_thread(rt.run, scripted("Hi.", name="b"), "Go")
            ).output == "Hi."
        assert seen == [("caller", asyncio.get_running_loop()), ("caller", False)]

    asyncio.run(main())


def test_a_sync_runtime_can_be_awaited_from_another_loop(rt):
    assert asyncio.run(rt.arun(scripted("Done."), "Go")).output == "Done."


def test_a_run_keeps_the_agent_it_was_given_when_two_share_a_name(rt):
    outputs = [rt.run(scripted(text), "Go").output for text in ("one", "two")]
    assert outputs == ["one", "two"]


def test_input_may_be_text_media_and_messages(rt):
    agent, requests = watched("Done.")
    picture = Image("https://example.com/a.png")
    rt.run(agent, [Message("assistant", (Text("Hello."),)), "What is this?", picture])
    assert requests[0].messages[-1] == Message("user", (Text("What is this?"), picture))


@pytest.mark.parametrize(
    ("given", "options", "cause"),
    [
        (None, {}, "not NoneType"),
        (["a", None], {}, "not NoneType"),
        ({"role": "user"}, {}, "not dict"),
        (Message("assistant", (ToolCall("1", "pay", "{}"),)), {}, "cannot hold tool calls"),
        (Message("robot", ()), {}, "Invalid enum value"),
        ("x" * (33 * 2**20), {}, "over the limit"),
        ("Go", {"thread": ""}, "a thread must be"),
        ("Go", {"account": "\ud800"}, "lone surrogate"),
        ("Go", {"run_id": 7}, "a run id is"),
        ("Go", {"effort": "max"}, "effort"),
        ("Go", {"threads": "x"}, "no option 'threads'"),
    ],
    ids=range(11),
)
def test_bad_input_is_refused_with_its_cause_and_writes_nothing(rt, given, options, cause):
    with pytest.raises(InvalidInput, match=cause):
        rt.run(scripted("Done."), given, **options)
    assert rt.log.size() == 0


def test_p9_a_tool_reads_the_log_as_its_account(rt):
    def count(ctx: ToolContext):
        return len(ctx.log.runs())

    agent = scripted(calling("count"), "Done.", tools=[count])
    runs = [rt.run(agent, "Go", account=name).run_id for name in ("acme", "zenith", "acme")]
    assert [result_texts(rt.log, run) for run in runs] == [["1"], ["1"], ["2"]]
