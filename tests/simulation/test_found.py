"""Faults that the simulation has found. Any change to the runtime shifts what a seed plays, so
each is pinned by a setting in which most ranges of seeds run into it."""

import asyncio
import time

import pytest

from refold import Agent, NotFound, Runtime, StoreError, ToolContext, audit, open_log, tool
from refold.projections.turns import case_stream
from refold.store.interface import ANY
from refold.testing import FunctionModel
from tests.simulation.cast import Order
from tests.simulation.world import simulate
from tests.support import calling, intercept, result_texts, scripted, tags

PLAIN = {
    "traits": (False, None, None, False),
    "rates": {},
    "agenda": ["start"],
    "processes": [True],
    "threads": [None],
    "pace": 0.4,
    "max_active": 100,
}
UNCERTAIN = {"uncertain commit": 0.3}
FOUND = {
    "an uncertain release leaves no driver behind": {"rates": UNCERTAIN, "menu": ["burn"]},
    "an uncertain claim orphans no run": {"rates": UNCERTAIN, "menu": ["helper"]},
    "an uncertain claim orphans no delivery": {"rates": UNCERTAIN, "menu": ["post"]},
    "a process that may no longer drive a run releases it": {
        "rates": {"uncertain commit": 0.6},
        "menu": ["look"],
        "traits": (True, None, None, False),
        "processes": [True, False],
        "agenda": ["start", "crash", "cancel"],
        "pace": 1,
    },
    "a deadline that passes during an errand replays": {
        "traits": (True, None, ("seconds", 0.02), False),
        "menu": ["amend"],
        "calls": [3],
    },
    "an aborted run keeps the case of a call that is in doubt": {
        "rates": {"lost answer": 0.6, "tool error": 0.5},
        "menu": ["refund", "amend"],
        "calls": [3],
        "agenda": ["start", "start", "start", "cancel", "cancel"],
        "pace": 0.2,
        "hesitation": 10,
    },
    "a refused commit loses no outcome of an overlapping read": {
        "rates": {"failed commit": 0.4},
        "menu": ["look", "look", "missing"],
        "agenda": ["start", "start", "start", "fill_disk", "start", "fill_disk"],
        "calls": [3],
    },
    "a failed read loses no waiter's news": {
        "rates": {"failed scan": 0.5},
        "menu": ["helper"],
        "processes": [True, True],
        "max_active": 1,
        "agenda": ["start", "start", "start"],
    },
    "no process reconciles a call that still runs in another": {
        "rates": {"slow call": 0.7},
        "menu": ["wire"],
        "processes": [True, True, True],
        "hesitation": 10,
    },
}


def assert_all_hold(count, focus):
    for world in simulate(range(count), **PLAIN | focus):
        assert world.failure is None, "\n".join([*world.lines(), world.problem()])


@pytest.mark.parametrize("name", FOUND)
def test_that(name):
    assert_all_hold(100, FOUND[name])


def test_that_a_fork_that_slips_in_as_its_source_is_erased_is_erased_too():
    racing = {"agenda": ["start", "fork", "erase"], "pace": 0.9, "preemption": 0.3}
    assert_all_hold(400, racing | {"menu": ["look"], "calls": [1], "rates": {"slow call": 0.1}})


def test_that_whoever_waits_on_a_run_learns_of_its_erasure(location):
    @tool(approval=True, approval_seconds=0.2)
    def gated():
        return "done"

    async def hog(request):
        await asyncio.Event().wait()

    async def play():
        async with Runtime(location, max_active=1, close_timeout=0) as rt:
            run = await rt.astart(scripted(calling("gated"), tools=[gated]), "Go")
            (item,) = (await run).pending
            await rt.astart(Agent("hog", FunctionModel(hog)), "Take the only slot")
            await asyncio.sleep(item.expires.timestamp() - time.time() + 0.01)
            waiting = asyncio.ensure_future(run)  # it is due, and will get no further record
            await asyncio.wait([waiting], timeout=0.1)
            await audit.aerase(rt.log, run_id=run.run_id)
            with pytest.raises(NotFound):
                await asyncio.wait_for(waiting, 10)

    asyncio.run(play())


def test_that_a_result_is_recorded_though_its_case_was_erased_meanwhile(rt):
    @tool(case=(Order, "order"))
    def refund(ctx: ToolContext, order: str):
        ctx.case.update(1)
        # As when its account is erased, and this run began just too late to be counted.
        rt.log._store.erase({case_stream(None, Order.KEY, order): ANY}, 0)
        return "refunded"

    result = rt.run(scripted(calling("refund", order="A"), "Done.", tools=[refund]), "Go")
    assert (result.status, result_texts(rt.log, result.run_id)) == ("completed", ["refunded"])


def test_p2_a_missing_tool_is_not_reported_again_after_an_uncertain_commit(location, monkeypatch):
    """A second report could meet a later attempt, and mark that as one that never started."""
    failures = [StoreError("it may have gone in")]

    def commit(real, batches):
        outcome = real(batches)
        if failures and b"code_missing" in batches[0][0].body:
            raise failures.pop()
        return outcome

    with Runtime(location) as rt:
        gated = tool(lambda: "paid", name="pay", approval=True)
        result = rt.run(scripted(calling("pay"), tools=[gated]), "Go")
    intercept(monkeypatch.setattr, commit=commit)
    with Runtime(location, [scripted("Done.")]) as rt:
        rt.approve(result.pending[0].id, by="bo")
    with open_log(location) as log:
        assert not failures
        assert tags(log, result.run_id).count("code_missing") == 1
