import pytest

from refold import Runtime, tool
from refold.actors import stats
from tests.projections.views.support import until
from tests.support import Gate, calling, scripted


@tool(approval=True)
def refund() -> str:
    """Refund."""
    return "done"


asking = scripted(calling("refund"), "done", tools=[refund], name="asking")


def gauges(rt):
    found = rt.stats()
    return found.active, found.queued, found.waiting


def test_stats_count_active_queued_and_waiting_runs(location):
    gate = Gate()

    @tool
    def hold() -> None:
        """Hold."""
        gate.pass_through()

    busy = scripted(calling("hold"), "done", tools=[hold])
    with Runtime(location, max_active=1) as rt:
        assert gauges(rt) == (0, 0, 0)
        rt.run(asking, "go")
        handles = [rt.start(busy, "go") for _ in range(3)]
        gate.wait()
        assert gauges(rt) == (1, 2, 1)
        gate.open()
        for handle in handles:
            handle.wait()
        until(lambda: gauges(rt) == (0, 0, 1))
        assert rt.stats().commit_seconds > 0


def test_after_the_first_reading_only_what_changed_is_read(rt, location, monkeypatch):
    results = [handle.wait() for handle in [rt.start(asking, "go") for _ in range(60)]]
    assert rt.stats().waiting == 60
    monkeypatch.setattr(stats, "walk", lambda *_: pytest.fail("it listed all waiting runs"))
    with Runtime(location) as other:
        other.approve(results[0].pending[0].id, by="bo")
    rt.get(results[0].run_id).wait()
    assert rt.stats().waiting == 59
    rt.run(asking, "go")
    rt.run(asking, "go")
    assert rt.stats().waiting == 61
