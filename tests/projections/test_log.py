import asyncio
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

from refold import InvalidInput, NotFound, audit, views
from refold.keys import ActiveAgentKey
from refold.projections import threads
from refold.projections.log import reader_of
from tests.support import PATIENCE, scripted


@views.projection("starts", events=[views.RunStarted], value=int)
def starts(view, event, at):
    view["all"] = view.get("all", 0) + 1


BAD_CALLS = {
    "limit": lambda log: log.runs(limit=-1),
    "since": lambda log: log.runs(since="2020"),
    "prompt": lambda log: log.runs(prompt=3),
    "agent": lambda log: log.runs(agent=scripted()),
    "key": lambda log: log.state("r", "spent"),
    "kind": lambda log: log.case("order", "A"),
    "at": lambda log: log.state("r", ActiveAgentKey, at="3"),
    "at, in record": lambda log: log.record("r", at="x"),
    "after": lambda log: log.pending(after="r:1"),
    "after, in outbox": lambda log: log.outbox(after="x"),
    "after, in scan": lambda log: views.View(log, starts).scan(after="x"),
    "bundle": lambda log: audit.verify_bundle("{}"),
    "anchor": lambda log: audit.verify(log, anchor={"a": 1}),
    "log, in view_status": views.view_status,
    "log, in check": lambda log: views.check(log, "runs"),
    "log, in rebuild": lambda log: views.rebuild(log, starts),
    "log, in Subscription": lambda log: views.Subscription(log, "crm"),
}


def test_an_argument_of_the_wrong_type_is_refused_by_name(rt):
    rt.run(scripted("Hi."), "Go", run_id="r")
    for name, call in BAD_CALLS.items():
        with pytest.raises(InvalidInput, match=f"`{name.partition(',')[0]}`"):
            call(rt.log)


def test_p9_reads_that_hang_leave_the_hosts_executor_free(rt, monkeypatch):
    store, outage, readers = reader_of(rt.log).store, threading.Event(), set()
    rt.run(scripted("Hi."), "Go")

    def size(real=store.size):
        readers.add(threading.current_thread())
        assert outage.wait(PATIENCE)
        return real()

    async def host():
        asyncio.get_running_loop().set_default_executor(ThreadPoolExecutor(1))
        view = views.View(rt.log, starts)
        reads = asyncio.gather(
            view.aget("all"), audit.aanchor(rt.log), *(rt.log.asize() for _ in range(200))
        )
        await asyncio.sleep(0)
        await asyncio.wait_for(asyncio.to_thread(outage.set), PATIENCE / 2)
        return await reads

    monkeypatch.setattr(store, "size", size)
    count, _, *sizes = asyncio.run(host())
    assert count == 1 and set(sizes) == {rt.log.size()}
    ours = [each for each in readers if each.name == "refold reader"]
    assert 0 < len(ours) <= threads.MAX_THREADS and all(each.daemon for each in ours)


def test_the_awaitable_twins_do_what_the_blocking_forms_do(rt, location):
    rt.run(scripted("Hi."), "Go")

    async def host():
        for timeout in (0, 0.15):
            entries = [entry async for entry in rt.log.afollow(1, timeout=timeout)]
            assert entries and entries == list(rt.log.follow(1, timeout=0))
        await views.arebuild(location, starts, workers=1)
        assert not (await views.acheck(location, starts, workers=1)).differences
        async with views.Subscription(location, "crm") as feed:
            assert [s.name for s in await views.aview_status(location)] == ["starts", "crm"]
            await feed.aforget()
        await views.adrop(location, "starts")
        assert await views.aview_status(location) == []
        with pytest.raises(NotFound):
            await views.adrop(location, "starts")

    asyncio.run(host())
