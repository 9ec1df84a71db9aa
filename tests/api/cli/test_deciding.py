import getpass

import pytest

from refold import Runtime, open_log, tool
from tests.api.cli.driver import refold, refold_process
from tests.api.cli.shop import Order, support, teller
from tests.support import calling, scripted


@pytest.fixture
def host(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with Runtime("agent.log", [support]) as runtime:
        yield runtime


def decisions(host, run_id):
    return [each.event for each in host.log.events(run_id) if each.event.tag == "decided"]


@pytest.mark.parametrize(
    ("prompt", "command", "heard"),
    [
        ("refund", ["approve"], "paid 100"),
        ("refund", ["approve", "--arguments", '{"cents": 7}'], "paid 7"),
        ("refund", ["reject", "--reason", "too late"], "too late"),
        ("clerk", ["approve"], "paid 100"),
        ("ask", ["answer", "blue"], "blue"),
        ("doubt", ["settle", "--result", "it went through"], "it went through"),
        ("doubt", ["settle", "--error", "it bounced"], "it bounced"),
        ("doubt", ["settle", "--retry"], "second try"),
    ],
)
def test_a_decision_on_a_run_with_one_item_resumes_it_in_its_host(host, prompt, command, heard):
    run_id = host.run(support, prompt).run_id
    refold(command[0], str(run_id)[:8], *command[1:])
    assert heard in host.get(run_id).wait(30).output


def test_a_decision_from_another_process_names_the_os_user_and_can_be_repeated(host):
    [item] = host.run(support, "refund").pending
    refold_process("approve", item.id)
    assert host.get(item.run_id).wait(30).status == "completed"
    refold("approve", item.id, "--by", "bo")
    assert [each.by for each in decisions(host, item.run_id)] == [getpass.getuser()]
    assert "already decided" in refold("reject", item.id, status=2).err


def test_a_run_with_several_items_needs_one_named(host):
    run_id = host.run(support, "refund refund", run_id="ticket:1").run_id
    assert "has 2 items, so name one" in refold("approve", "ticket:1", status=2).err
    [done] = refold("reject", f"{str(run_id)[:5]}:2", "--by", "bo", "--json").objects
    assert (done["id"], done["by"]) == (f"{run_id}:2", "bo")
    assert [(each.item, each.choice) for each in decisions(host, run_id)] == [(2, "reject")]


@pytest.mark.parametrize(
    ("command", "cause"),
    [
        (["approve", "r", "--arguments", "[1]"], "a JSON object"),
        (["approve", "r:9"], "no pending item"),
        (["approve", "r:x"], "no pending item"),
        (["approve", "r", "--by", ""], "who decides"),
        (["answer", "r", "yes"], "takes approve or reject"),
        (["settle", "r"], "exactly one of --result"),
    ],
)
def test_a_bad_decision_is_refused_and_records_nothing(host, command, cause):
    host.run(support, "refund", run_id="r")
    before = host.log.size()
    assert cause in refold(*command, status=2).err
    assert host.log.size() == before


def test_p9_an_account_neither_sees_nor_decides_what_is_anothers(host):
    [item] = host.run(support, "refund", account="acme").pending
    prefix = item.id[:8]
    for command in (["approve", item.id], ["cancel", prefix], ["show", prefix], ["tail", prefix]):
        assert "there is no run" in refold(*command, "--account", "other", status=2).err
    for command in (["pending"], ["runs"], ["tail", "--timeout", 0]):
        assert refold(*command, "--json", "--account", "other").objects == []
        assert refold(*command, "--json", "--account", "acme").objects != []


@pytest.mark.parametrize("command", ["approve", "reject", "cancel"])
def test_a_decision_never_creates_a_log(tmp_path, command):
    assert "there is no log" in refold(command, "r", "--log", tmp_path / "typo", status=2).err
    assert not (tmp_path / "typo").exists()


def test_with_no_host_a_decision_says_that_it_waits_and_a_cancel_ends_the_run(host):
    host.run(support, "refund", run_id="a")
    host.run(support, "refund", run_id="b")
    host.close()
    assert "when a runtime opens with the agent support" in refold("approve", "a").out
    assert refold("cancel", "b", "--reason", "spam", "--by", "bo", "--json").objects
    [run] = refold("runs", "--status", "aborted", "--json").objects
    assert run["reason"] == "cancelled: spam, by bo"
    assert "had already ended: aborted" in refold("cancel", "b").out


def test_pending_shows_all_that_a_decision_binds_to_and_pages(host):
    items = [host.run(support, prompt).pending[0] for prompt in ("refund", "ask", "doubt")]
    text = refold("pending").out
    assert all(fact in text for fact in ("refund {}", "one of: red, blue", "the line went dead"))
    page = refold("pending", "--json", "--after", items[0].id, "--limit", 1).objects
    assert [(each["id"], each["kind"]) for each in page] == [(items[1].id, "question")]


@pytest.mark.parametrize("nested", [False, True])
def test_p2_a_repeated_approval_does_not_approve_the_next_call_unseen(host, nested):
    paid = []

    @tool(approval=True)
    def pay(cents: int) -> None:
        paid.append(cents)

    first = scripted(calling("pay", cents=5), "ok", name="first", tools=[pay])
    opening = calling("first", prompt="go") if nested else calling("pay", cents=5)
    agent = scripted(opening, calling("pay", cents=999), "ok", tools=[pay, first.as_tool()])
    host.run(agent, "go", run_id="r")
    assert 'approved by bo: pay {"cents":5}' in refold("approve", "r", "--by", "bo").out
    [item] = host.get("r").wait(30).pending
    refusal = refold("approve", "r", status=2).err
    assert 'pay {"cents":999}' in refusal and "had other items" in refusal and paid == [5]
    [done] = refold("approve", item.id, "--arguments", '{"cents": 7}', "--json").objects
    assert (done["tool"], done["arguments"]) == ("pay", {"cents": 7})


def test_settling_a_call_updates_its_case_or_warns_that_it_did_not(host):
    host.run(teller, "wire", run_id="a")
    assert "case order A7 does not show" in refold("settle", "a", "--result", "paid").err
    host.get("a").wait(30)
    host.run(teller, "wire", run_id="b")
    host.close()
    settle = ["settle", "b", "--result", "paid", "--case-update"]
    code = ["--agent", "tests.api.cli.shop:teller"]
    assert "go together" in refold(*settle, 60, status=2).err
    assert "takes JSON" in refold(*settle, "{", *code, status=2).err
    assert "more than was paid" in refold(*settle, 101, *code, status=2).err
    done = refold(*settle, 60, *code)
    assert not done.err and "when a runtime opens" in done.out  # the command itself ran nothing
    with open_log("agent.log") as log:
        assert log.case(Order, "A7").value == 60
