from refold import open_log
from tests.api.cli.driver import refold, refold_process
from tests.providers.server import Server, chat_stream


def test_p2_the_demo_pays_once_across_a_kill_and_leaves_nothing_behind(tmp_path):
    env = {"TMPDIR": str(tmp_path), "REFOLD_LOG": str(tmp_path / "production")}
    out = refold_process("demo", cwd=tmp_path, env=env).out
    for fact in ("scripted", "SIGKILL", "1 payment of $42.00", "└─ refund", "match their hashes"):
        assert fact in out
    assert list(tmp_path.iterdir()) == []


def test_the_demo_keeps_a_log_in_which_a_reconciler_settled_the_payment(tmp_path):
    for _ in range(2):
        [demo] = refold("demo", "--log", tmp_path / "log", "--json").objects
        assert (demo["status"], demo["payments"], demo["verified"]) == ("completed", 1, True)
    with open_log(tmp_path / "log") as log:
        events = [entry.event for entry in log.events(demo["run_id"])]
    assert [event.by for event in events if event.tag == "decided"] == ["demo", "reconciler"]


def test_the_demo_refuses_a_model_that_does_not_exist():
    assert "does not name a model" in refold("demo", "--model", "gpt", status=2).err


def test_the_demo_takes_a_real_model(monkeypatch):
    refund = ("refund", '{"order": "A7", "cents": 4200}')
    with Server(chat_stream(calls=[refund, refund]), chat_stream("Refunded.")) as server:
        server.point(monkeypatch)
        out = refold("demo", "--model", "openai:any").out
    assert "1 payment" in out and "Refunded." in out and "scripted" not in out


def test_the_demo_says_so_if_a_real_model_asks_for_no_refund(monkeypatch):
    with Server(chat_stream("No.")) as server:
        server.point(monkeypatch)
        assert "no refund: No." in refold("demo", "--model", "openai:any", status=1).err
