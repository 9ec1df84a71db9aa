import itertools

import pytest

from refold import InvalidInput, NotFound, Prompt, Runtime, open_log, tool
from refold.projections import index
from tests.support import calling, scripted


@pytest.fixture(scope="module")
def log(tmp_path_factory):
    path = tmp_path_factory.mktemp("queries") / "log"
    tools = [tool(lambda: 1, name="look"), tool(lambda: 1, name="pay", approval=True)]
    with Runtime(path) as rt:
        for n in range(60):
            replies = [calling("look")] * (n % 2) + [calling("pay")] * (n % 5 == 0)
            prompt = Prompt("Help.", "support", str(n % 4))
            agent = scripted(*replies, "Done.", name=f"agent{n % 3}", tools=tools, prompt=prompt)
            thread = None if n % 5 == 0 else f"t{n % 7}"
            rt.run(
                agent, "Go", run_id=str(n), thread=thread, account=["acme", "zenith", None][n // 20]
            )
    with open_log(path) as log:
        yield log


FILTERS = {
    "thread": ("t1", lambda run: run.thread == "t1"),
    "agent": ("agent0", lambda run: run.agent == "agent0"),
    "status": ("waiting", lambda run: run.status == "waiting"),
    "tool": ("look", lambda run: "look" in run.tools),
    "prompt": (("support", "1"), lambda run: ("support", "1") in run.prompts),
}


@pytest.mark.parametrize("account", [None, "acme"])
@pytest.mark.parametrize("newest_first", [False, True])
def test_any_mix_of_filters_pages_through_exactly_the_matching_runs(
    log, account, newest_first, monkeypatch
):
    monkeypatch.setattr(index, "PAGE", 3)
    everything = log.runs(newest_first=newest_first)
    scoped = log.for_account(account) if account else log
    assert len(everything) == 60
    for count in range(4):
        for names in itertools.combinations(FILTERS, count):
            options = {name: FILTERS[name][0] for name in names} | {"newest_first": newest_first}
            found, last = [], None
            while page := scoped.runs(**options, after=last, limit=4):
                found, last = found + page, page[-1].run_id
            wanted = [r for r in everything if all(FILTERS[name][1](r) for name in names)]
            assert found == [run for run in wanted if account in (None, run.account)]


def test_runs_are_found_by_time_and_by_the_name_of_their_prompt(log):
    runs = log.runs()
    assert log.runs(since=runs[10].started_at, until=runs[13].started_at) == runs[10:13]
    assert log.runs(prompt="support") == runs


def test_pending_items_are_paged_and_kept_to_their_account(log):
    items = log.pending()
    assert (len(items), log.pending(after=items[4], limit=3)) == (12, items[5:8])
    assert log.for_account("zenith").pending() == items[4:8]


def test_bad_queries_are_refused(log):
    with pytest.raises(InvalidInput, match="a status is one of"):
        log.runs(status="done")
    with pytest.raises(NotFound):
        log.for_account("zenith").runs(after=log.runs()[0].run_id)
    with pytest.raises(InvalidInput, match="cannot be read as"):
        log.for_account("zenith").for_account("acme")
    with pytest.raises(InvalidInput, match="whole log"):
        next(log.for_account("zenith").follow())
