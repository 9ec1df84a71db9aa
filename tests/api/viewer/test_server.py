"""What the viewer answers, and to whom."""

import json
import re
import signal
import subprocess
import sys
from http.client import HTTPConnection
from urllib.parse import urlsplit

import pytest

from refold import Compaction, Runtime, ToolContext, audit, open_log, tool
from refold.projections.log import reader_of
from refold.viewer import listing, page
from refold.viewer.page import standalone_page
from refold.viewer.reading import read_run
from refold.viewer.requests import additions
from refold.viewer.verifier import Verifier
from tests.api.cli.driver import refold, spawn
from tests.api.viewer.browsing import viewing
from tests.api.viewer.shop import REQUEST, Refunded, refund_run, support_agent
from tests.support import calling, scripted


def get(address, method="GET", **headers):
    parts = urlsplit(address)
    connection = HTTPConnection(parts.netloc)
    connection.request(method, f"{parts.path}?{parts.query}", headers=headers)
    response = connection.getresponse()
    response.text = response.read().decode()
    connection.close()
    return response


def link(response, label):
    found = re.search(rf'href="\./([^"]*)">{label}<', response.text)
    return found and found[1].replace("&amp;", "&")


def looping(steps, **options):
    def count(ctx: ToolContext, n: int) -> str:
        ctx.update(Refunded, n)
        return "Counted. " * 20

    replies = [calling("count", n=n) for n in range(steps)]
    tools = [tool(count)]
    return scripted(*replies, "Done.", tools=tools, keys=[Refunded], max_iterations=999, **options)


def test_only_the_token_at_a_loopback_name_opens_a_page_and_nothing_writes(rt):
    with viewing(rt.log) as origin:
        root, token, _ = origin.rsplit("/", 2)
        for refused in (f"{root}/", f"{root}/{token[:-1]}/", f"{root}/%C3%A9/", f"{root}/pending"):
            assert get(refused).status == 403
        assert get(origin, Host="rebound.invalid").status == 403
        assert get(origin, "POST").status == 405
        assert get(origin[:-1]).headers["location"] == f"/{token}/"
        response = get(origin)
    assert "no runs yet" in response.text and token not in response.text
    assert response.headers["referrer-policy"] == "no-referrer"
    policy = response.headers["content-security-policy"]
    assert policy.startswith("default-src 'none'") and "unsafe" not in policy


def test_a_bad_address_gets_a_page_that_names_the_cause(rt):
    run_id = refund_run(rt)
    with viewing(rt.log) as origin:
        for address, status, cause in (
            ("?status=odd", 400, "status"),
            ("?since=soon", 400, "since"),
            ("?since=0001-01-01&until=9999-12-31", 200, "support"),
            ("run?id=nobody", 404, "there is no run"),
            (f"run?id={run_id}&tab=odd", 404, "no section"),
            (f"run?id={str(run_id)[:8]}&page=-4", 200, "Step 0"),
            (f"request.json?id={run_id}&step=9", 404, "has no step"),
            ("compare?run=a&run=b&run=c", 400, "choose two"),
            ("odd", 404, "no such page"),
        ):
            response = get(origin + address)
            assert (response.status, cause in response.text) == (status, True), address


@pytest.mark.both_back_ends
def test_p9_an_account_sees_nothing_of_another_on_any_page(rt):
    mine = refund_run(rt, account="a")
    other = rt.run(support_agent(), REQUEST, account="b").run_id
    with viewing(rt.log.for_account("a")) as origin:
        assert str(mine) in get(origin).text
        for address in ("", "pending", "?account=b"):
            assert str(other) not in get(origin + address).text
        for address in (
            "run?id=",
            "record.json?id=",
            "request.json?id=",
            f"compare?run={mine}&run=",
        ):
            assert get(f"{origin}{address}{other}").status == 404
        assert "does not verify" in get(origin + "verification").text


def test_paging_reaches_every_run_pending_item_and_step_once(rt, monkeypatch):
    for module, name in ((listing, "RUNS"), (listing, "ITEMS"), (page, "STEPS")):
        monkeypatch.setattr(module, name, 2)
    results = [rt.run(support_agent(), REQUEST) for _ in range(5)]
    rt.run(looping(4), "Go", run_id="long")

    def walk(address, label, pattern):
        while address:
            response = get(origin + address)
            yield from re.findall(pattern, response.text)
            address = link(response, label)

    with viewing(rt.log) as origin:
        runs = list(walk("?status=waiting", "Older", 'id="open-(.*?)"'))
        items = list(walk("pending", "Newer", "refold approve (.*?) "))
        steps = list(walk("run?id=long", "Next", r'class="cut">Step (\d+)'))
        requests = list(walk("run?id=long&tab=requests", "Next", r"given in step (\d+)"))
    assert runs == [str(result.run_id) for result in reversed(results)]
    assert items == [result.pending[0].id for result in results]
    assert steps == requests == list("01234")


def test_p5_the_requests_of_a_file_and_of_a_served_page_are_those_of_the_log(rt):
    agent = looping(12, compaction=Compaction(tokens=200, keep=2))
    run_id = [rt.run(agent, "Go", thread="t").run_id for _ in range(2)][1]
    assert rt.log.graph(run_id).compactions
    history = []
    for step, added in enumerate(additions(read_run(rt.log, run_id))):
        history[added.kept :] = added.messages
        assert history == rt.log.request(run_id, step).messages
    with viewing(rt.log) as origin:
        served = json.loads(get(f"{origin}request.json?id={run_id}&step=12").text)
        assert "Compaction" in get(f"{origin}run?id={run_id}").text
    assert (served["iteration"], len(served["messages"])) == (12, len(history))


def test_a_file_grows_in_line_with_its_run(rt):
    small, middle, large = (
        len(standalone_page(rt.log, rt.run(looping(steps), "Go").run_id)) for steps in (10, 60, 110)
    )
    assert large - middle < 1.05 * (middle - small)


def test_a_fork_is_compared_with_its_source(rt):
    source = rt.run(looping(2), "Go").run_id
    fork = rt.get(source).fork(1, prompt="Count faster.").wait().run_id
    with viewing(rt.log) as origin:
        text = get(origin + link(get(f"{origin}run?id={fork}"), "Compare…")).text
    assert "Shared with the run" in text and "Count faster." in text and "differs" in text
    assert "Forked before step 1" in standalone_page(rt.log, fork)


def test_p6_failed_erased_and_damaged_runs_say_so(tmp_path):
    with Runtime(location := tmp_path / "log") as rt:
        rt.run(scripted(), "Go", run_id="failed")
        erased = rt.run(scripted("A secret."), "Go").run_id
        audit.erase(rt.log, run_id=erased)
        rt.run(scripted("Paid 100."), "Go", run_id="edited")
    data = location / "data.mdb"
    data.write_bytes(data.read_bytes().replace(b"Paid 100.", b"Paid   7."))
    with open_log(location) as log, viewing(log) as origin:
        for run, said in (
            ("failed", "model_error: the script has 0 replies"),
            (erased, "This run was erased"),
            ("edited", "does not match its digest"),
        ):
            for text in (get(f"{origin}run?id={run}").text, standalone_page(log, run)):
                assert said in text and "Paid" not in text and "secret" not in text


def test_verification_gives_way_to_pages_and_then_reaches_a_verdict(rt):
    refund_run(rt)
    verifier = Verifier(reader_of(rt.log).store)
    with verifier.paused():
        assert verifier.status().verdict is None
    verifier._thread.join()
    assert verifier.status().verdict == rt.log.verify()


def test_the_command_prints_its_token_once_reads_an_agents_keys_and_stops_cleanly(rt, location):
    run_id = refund_run(rt)
    assert "Execution graph" in refold("show", run_id, "--html", "--log", location).out
    with spawn("view", "--log", location, "--agent", "tests.api.viewer.shop:support") as viewer:
        try:
            origin = viewer.stdout.readline().strip()
            text = get(f"{origin}run?id={run_id}&tab=state").text
            taken = refold("view", "--log", location, "--port", urlsplit(origin).port, status=2)
        finally:
            viewer.send_signal(signal.SIGINT)
        out, err = viewer.communicate()
    assert "refunded_cents" in text and "raw updates" not in text
    assert "cannot listen" in taken.err
    assert (viewer.returncode, out, origin.split("/")[3] in err) == (0, "", False)


@pytest.mark.parametrize("package", ["jinja2", "starlette"])
def test_without_the_extra_the_command_names_it(rt, location, package):
    code = f"import sys; sys.modules[{package!r}] = None; from refold.cli import main; main()"
    command = [sys.executable, "-c", code, "view", "--log", location]
    ended = subprocess.run(command, capture_output=True, text=True)
    assert (ended.returncode, "refold[viewer]" in ended.stderr) == (2, True)
