import asyncio

import pytest

from refold import InvalidInput, RefoldError, Runtime, open_log
from refold.views import RunStarted, Subscription, SubscriptionBusy, view_status
from tests.projections.views.support import agent, say
from tests.support import PATIENCE, die, in_child


def starts(location, name="crm", **options):
    return Subscription(location, name, events=[RunStarted], **options)


def texts(notices):
    return [notice.event.input[0].text for notice in notices]


def acknowledge_one_and_die(location):
    with starts(location) as feed:
        feed.ack(feed.poll()[0])
        die()


def test_what_was_not_acknowledged_comes_again_after_a_kill(anywhere):
    say(anywhere, "a", "b", "c")
    assert in_child(acknowledge_one_and_die, anywhere)
    with starts(anywhere) as feed:
        notices = feed.poll(0)
        assert texts(notices) == ["b", "c"]
        feed.ack(notices[1])
        feed.ack(notices[0])
    with starts(anywhere) as feed, starts(anywhere, "other") as other:
        assert feed.poll(0) == []
        assert texts(other.poll(0)) == ["a", "b", "c"]


def test_a_cursor_can_rest_between_the_events_of_one_record(location):
    (run_id,) = say(location, "a")
    with open_log(location) as log:
        expected = [entry.event for entry in log.events(run_id)]
    received, ids = [], set()
    for _ in expected:
        with Subscription(location, "all") as feed:
            notice = next(iter(feed))
            received.append(notice.event)
            ids.add(notice.id)
            feed.ack(notice)
    assert received == expected
    assert len(ids) == len(expected)
    assert view_status(location)[0].lag == 0


def test_a_subscription_has_one_consumer_at_a_time(anywhere):
    say(anywhere, "a")
    with starts(anywhere), pytest.raises(SubscriptionBusy), starts(anywhere):
        pass
    with starts(anywhere) as feed:
        assert texts(feed.poll(0)) == ["a"]
    with pytest.raises(RefoldError, match="not open"):
        feed.poll(0)


def test_a_forgotten_subscription_leaves_no_cursor(location):
    say(location, "a")
    with starts(location) as feed:
        feed.ack(feed.poll()[0])
        feed.forget()
    assert view_status(location) == []
    with starts(location) as feed:
        assert texts(feed.poll(0)) == ["a"]


def test_p9_an_account_has_its_own_events_and_its_own_cursor(location):
    say(location, "ours", account="acme")
    say(location, "theirs", account="globex")
    with starts(location, account="acme") as acme, starts(location, account="globex") as globex:
        (ours,), (theirs,) = acme.poll(0), globex.poll(0)
        assert texts([ours, theirs]) == ["ours", "theirs"]
        with pytest.raises(InvalidInput, match="not handed out"):
            acme.ack(theirs)
        acme.ack(ours)
    assert [(each.account, each.lag > 0) for each in view_status(location)] == [
        ("acme", False), ("globex", True),
    ]  # fmt: skip


def test_a_consumer_that_raises_loses_nothing_and_holds_up_no_run(location):
    with Runtime(location) as rt:
        with pytest.raises(SystemExit), starts(location) as feed:
            rt.run(agent, "a")
            for _ in feed:
                raise SystemExit
        rt.run(agent, "b")
    with starts(location) as feed:
        assert texts(feed.poll(0)) == ["a", "b"]


def test_an_async_consumer_follows_live_and_a_cancelled_poll_loses_nothing(anywhere):
    async def main():
        async with Runtime(anywhere) as rt, starts(anywhere) as feed:
            cancelled = asyncio.create_task(feed.apoll())
            await asyncio.sleep(0)
            cancelled.cancel()
            received = []
            await rt.arun(agent, "a")
            async with asyncio.timeout(PATIENCE):
                async for notice in feed:
                    received.append(notice)
                    await feed.aack(notice)
                    if len(received) == 2:
                        break
                    await rt.astart(agent, "b")
        return texts(received)

    assert asyncio.run(main()) == ["a", "b"]
