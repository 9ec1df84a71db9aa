import asyncio
import threading

import pytest

from refold.store import writer as writing
from refold.store.interface import Conflict, StoreError
from refold.store.writer import Writer
from tests.store.support import A, B, guest


class Watched:
    """A real store whose commits are counted, and can be held up or made to fail."""

    def __init__(self, store):
        self.store, self.groups, self.failure = store, [], None
        self.entered, self.proceed = threading.Event(), threading.Event()
        self.proceed.set()

    def commit(self, batches):
        self.groups.append(len(batches))
        self.entered.set()
        self.proceed.wait()
        if self.failure:
            raise self.failure
        return self.store.commit(batches)


@pytest.fixture
def watched(path, opened):
    return Watched(opened(path))


def run(watched, scenario):
    writer = Writer(watched)
    try:
        asyncio.run(scenario(writer))
    finally:
        watched.proceed.set()
        writer.close()


def test_the_appends_of_one_pass_of_the_loop_share_a_commit(watched):
    async def scenario(writer):
        async def one(expected):
            return await writer.append([guest(A, expected)])

        first, second, third = await asyncio.gather(one(0), one(0), one(1), return_exceptions=True)
        assert (first, type(second), third, watched.groups) == (1, Conflict, 2, [3])
        assert writer.latency > 0

    run(watched, scenario)


def test_p1_the_loop_goes_on_during_a_commit_and_nothing_resolves_before_it_ends(watched):
    async def scenario(writer):
        watched.proceed.clear()
        futures = [writer.append([guest(A)])]
        await asyncio.to_thread(watched.entered.wait)
        for _ in range(3):
            futures.append(writer.append([guest(A)]))
            await asyncio.sleep(0)
        assert not any(future.done() for future in futures)
        futures.pop(1).cancel()
        watched.proceed.set()
        assert (await asyncio.gather(*futures), watched.groups) == ([1, 3, 4], [1, 3])

    run(watched, scenario)


def test_a_commit_is_bounded_in_bytes(watched, monkeypatch):
    monkeypatch.setattr(writing, "GROUP_BYTES", 10_000)

    async def scenario(writer):
        batch = [guest(A, body=b"x" * 3000, rows={b"k": b"v" * 3000})]
        assert await asyncio.gather(*(writer.append(batch) for _ in range(5))) == [1, 2, 3, 4, 5]
        assert watched.groups == [2, 2, 1]

    run(watched, scenario)


@pytest.mark.parametrize("failure", [SystemExit(3), MemoryError(), StoreError("disk full")])
def test_waiters_hear_of_a_failure_and_the_writer_goes_on(watched, failure):
    async def scenario(writer):
        watched.failure = failure
        for future in [writer.append([guest(A)]), writer.append([guest(B)])]:
            with pytest.raises(StoreError) as raised:
                await future
            assert raised.value.__cause__ is failure
        watched.failure = None
        assert await writer.append([guest(A, 0)]) == 1

    run(watched, scenario)


def test_closing_commits_what_was_appended_and_refuses_more(watched):
    async def scenario(writer):
        pending = writer.append([guest(A)])
        writer.close()
        assert watched.store.size() == await pending == 1
        with pytest.raises(StoreError, match="closed"):
            await writer.append([guest(A)])

    run(watched, scenario)


def test_closing_does_not_wait_for_a_commit_that_hangs(watched, monkeypatch):
    monkeypatch.setattr(writing, "CLOSE_SECONDS", 0.01)

    async def scenario(writer):
        watched.proceed.clear()
        appended = writer.append([guest(A)])
        await asyncio.wait_for(asyncio.to_thread(writer.close), 10)
        watched.store.close()
        watched.proceed.set()
        with pytest.raises(StoreError, match="closed"):
            await appended

    run(watched, scenario)
