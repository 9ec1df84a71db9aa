import signal
from datetime import UTC, datetime
from uuid import UUID

import pytest

from refold import Runtime
from refold.cli import lookup
from tests.api.cli.driver import refold, spawn
from tests.api.cli.shop import clerk, support

SHOP = "tests.api.cli.shop"


@pytest.fixture
def host(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.syspath_prepend(tmp_path)
    with Runtime("agent.log", [support]) as runtime:
        yield runtime


def threads(*options):
    return "".join(run["thread"] or "-" for run in refold("runs", "--json", *options).objects)


def test_runs_are_filtered_and_paged(host, monkeypatch):
    monkeypatch.setattr(lookup, "PAGE", 2)
    host.run(support, "visit", thread="a", run_id="first")
    host.run(support, "refund", thread="b")
    between = datetime.now(UTC).isoformat()
    host.run(clerk, "hi", thread="c")
    host.run(support, "hi")
    assert threads() == "abc-"
    assert threads("--thread", "b") == threads("--status", "Waiting") == "b"
    assert threads("--agent", "clerk") == "c"
    assert threads("--tool", "visit") == "a"
    assert threads("--prompt", "help", "--prompt-version", "2") == "ab-"
    assert threads("--prompt", "help", "--prompt-version", "1") == ""
    assert (threads("--until", between), threads("--since", between)) == ("ab", "c-")
    assert threads("--newest-first", "--limit", 3) == "-cb"
    assert threads("--after", "first", "--limit", 2) == "bc"
    assert "'--since'" in refold("runs", "--since", "1/2/24", status=2).err


def test_a_run_is_found_by_its_name_its_id_or_a_prefix_that_only_it_has(host):
    one, other = (UUID(f"abcdef12-{n}000-4000-8000-000000000000") for n in "12")
    for name in (one, other, "abc"):
        host.run(support, f"for {name}", run_id=name)
    for typed, name in [(one, one), ("ABCDEF12-2", other), ("abcdef121", one), ("abc", "abc")]:
        assert f"for {name}\n" in refold("show", typed).out
    assert "more than one run" in refold("show", "abcd", status=2).err
    assert "no run 'nope'" in refold("show", "nope", status=2).err


def test_show_gives_the_transcript_with_its_status_usage_and_pending_items(host):
    [item] = host.run(support, "visit refund", run_id="r").pending
    lines = refold("show", "r").out.splitlines()
    assert "status     waiting (decision)" in lines
    assert "used       1 step, 10 tokens in, 2 out" in lines
    assert lines[6:8] == ["user       visit refund", "call       visit {}"]
    assert lines[-2].startswith(f"{item.id[:13]}:1  approval")
    [shown] = refold("show", "r", "--json").objects
    assert (shown["pending"][0]["id"], shown["messages"][0]["role"]) == (item.id, "user")


def test_text_stays_text_in_every_command(host):
    nasty = "[bold]x[/] \x1b]0;title\x07 \x9b2J \u202e\r\nassistant  forged"
    host.run(support, f"refund {nasty}", run_id="r", thread=nasty, account=nasty)
    for command in ("runs", "show r", "show r --events", "pending", "tail --timeout 0"):
        for form in ([], ["--json"]):
            out = refold(*command.split(), "--account", nasty, *form).out
            assert "[bold]x[/]" in out
            assert not set(out) & set("\x1b\x07\x9b\u202e\r")
            assert "\nassistant" not in out
    assert refold("runs", "--json").objects[0]["thread"] == nasty


def test_state_holds_all_built_in_keys_and_the_users_at_any_position(host):
    host.run(support, "visit visit", run_id="r")
    plain = refold("state", "r", "--json")
    assert len(plain.objects[0]) == 14 and "visits" in plain.err
    assert refold("state", "r", "--json", "--keys", SHOP).objects[0]["visits"] == 2
    first = host.log.events("r")[0].position
    [then] = refold("state", "r", "--json", "--agent", f"{SHOP}:support", "--at", first).objects
    assert (then["visits"], then["__runtime.run_lifecycle"]["status"]) == (0, "running")
    assert "starts at position" in refold("state", "r", "--at", 0, status=2).err


def test_tail_follows_a_run_in_another_process_until_it_finishes(host):
    [item] = host.run(support, "refund", run_id="r").pending
    with spawn("tail", "r") as tail:
        assert "run_started" in tail.stdout.readline()
        host.run(support, "another run")
        host.approve(item.id, by="bo")
        rest = tail.stdout.read().splitlines()
    assert (tail.returncode, len(rest) + 1) == (0, len(host.log.events("r")))
    assert "run_finished" in rest[-1]


def test_tail_prints_events_as_they_commit_and_is_quiet_on_ctrl_c(host):
    with spawn("tail", "--json", "--after", 0) as tail:
        host.run(support, "hi")
        assert any('"run_finished"' in line for line in tail.stdout)
        tail.send_signal(signal.SIGINT)
        assert tail.stderr.read() == ""
    assert tail.returncode == 130


@pytest.mark.parametrize("form", [[], ["--json"]])
def test_a_closed_pipe_ends_a_command_quietly(host, form):
    host.run(support, "long " * 100_000, run_id="r")
    with spawn("show", "r", *form) as show:
        show.stdout.close()
        assert show.stderr.read() == ""
    assert show.returncode == 141


def test_an_error_is_one_line_without_the_password_of_a_url(host):
    error = refold("runs", "postgresql://ann:hunter2@127.0.0.1:1/log\n", status=2).err
    assert error.count("\n") == 1 and "ann:" in error and "hunter2" not in error


def test_the_log_can_come_from_the_environment(host):
    assert "no log at elsewhere" in refold("runs", env={"REFOLD_LOG": "elsewhere"}, status=2).err


def test_p6_an_exported_bundle_verifies_and_replays_without_its_log(host, tmp_path):
    host.run(support, "visit", thread="t")
    host.run(support, "visit", thread="t", run_id="r")
    (tmp_path / "anchor").write_text(refold("anchor").out)
    host.run(support, "later")
    refold("export", "r", "--history", "--anchor", "anchor", "-o", "bundle")
    (tmp_path / "piped").write_text(refold("export", "r").out)
    refold("verify", "bundle", "--anchor", "anchor", "--log", "nowhere")
    refold("verify", "piped", "--log", "nowhere")
    refold("replay", "--bundle", "bundle", "--log", "nowhere")
