"""A damaged log, a full disk, and being a guest in someone else's process."""

import asyncio
import gc
import logging
import os
import resource
import signal
import subprocess
import sys
import textwrap
import threading
from pathlib import Path

import pykka
import pytest

from refold import Agent, RefoldError, Runtime, StoreError, open_log, tool
from refold.actors.base import LoopActor
from refold.actors.decisions import planning
from refold.testing import FunctionModel
from tests.support import Gate, calling, in_child, intercept, result_texts, scripted


def payer(ledger):
    @tool(approval=True)
    def pay(cents: int):
        ledger.add("paid", cents)

    return scripted(calling("pay", cents=100), "Done.", tools=[pay])


def test_p6_a_run_with_an_edited_amount_is_blocked_and_pays_nothing(tmp_path, ledger):
    log, agent = tmp_path / "log", payer(ledger)
    with Runtime(log) as rt:
        item = rt.run(agent, "Go", run_id="run").pending[0]
    with Runtime(log) as without_code:
        without_code.approve(item.id, by="bo")
    data = (log / "data.mdb").read_bytes()
    (log / "data.mdb").write_bytes(data.replace(b'cents\\":100', b'cents\\":  7'))
    with Runtime(log, [agent]) as rt:
        (blocked,) = rt.get("run").wait().pending
    with open_log(log) as reader:
        assert reader.pending() == [blocked]
        assert blocked.kind == "blocked" and "does not match its digest" in blocked.reason
        assert not reader.verify().ok
    assert ledger["paid"] == []

    edited = (log / "data.mdb").read_bytes()
    (log / "data.mdb").write_bytes(edited.replace(b'cents\\":  7', b'cents\\":100'))
    with Runtime(log, [agent]) as rt:
        assert rt.get("run").wait().status == "completed"
    assert ledger["paid"] == [100]


@pytest.mark.parametrize("fault", [SystemExit(1), StoreError("no space")], ids=["exit", "error"])
@pytest.mark.parametrize("committed", [False, True])
def test_p2_a_result_waits_out_a_failing_log_and_waiters_are_told(
    location, ledger, monkeypatch, fault, committed
):
    failing = threading.Event()

    def commit(real, batches):
        outcome = real(batches) if committed or not failing.is_set() else None
        if failing.is_set():
            raise fault
        return outcome

    async def main():
        waiting = asyncio.Event()

        async def pay():
            await waiting.wait()
            ledger.add("paid")
            failing.set()
            return "paid"

        async with Runtime(location) as rt:
            handle = await rt.astart(scripted(calling("pay"), "Done.", tools=[pay]), "Go")
            waiting.set()
            with pytest.raises(StoreError):
                await handle
            failing.clear()
            assert (await handle).output == "Done."
            assert result_texts(rt.log, handle.run_id) == ["paid"]

    intercept(monkeypatch.setattr, commit=commit)
    asyncio.run(main())
    assert len(ledger["paid"]) == 1


def fill_the_disk(log, ledger):
    def pay():
        ledger.add("paid")
        gate.pass_through()
        return os.urandom(500_000).hex()

    async def main():
        async with Runtime(log) as rt:
            handle = await rt.astart(scripted(calling("pay"), "Done.", tools=[pay]), "Go")
            await asyncio.to_thread(gate.wait)
            room = (Path(log) / "data.mdb").stat().st_size + 100_000
            resource.setrlimit(resource.RLIMIT_FSIZE, (room, resource.RLIM_INFINITY))
            with pytest.raises(StoreError):
                await rt.astart(scripted(name="other"), os.urandom(500_000).hex())
            gate.open()
            with pytest.raises(StoreError):
                await handle
            resource.setrlimit(resource.RLIMIT_FSIZE, (resource.RLIM_INFINITY,) * 2)
            await asyncio.to_thread(
                next, (e for e in rt.log.follow() if e.event.tag == "run_finished")
            )

    gate = Gate()
    signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
    asyncio.run(main())


def test_after_a_full_disk_runs_go_on_and_nothing_is_lost(tmp_path, ledger):
    assert not in_child(fill_the_disk, str(tmp_path / "log"), ledger)
    with open_log(tmp_path / "log") as log:
        assert [run.status for run in log.runs()] == ["completed"]
        assert log.verify().ok
    assert len(ledger["paid"]) == 1


def test_a_fault_in_one_actor_is_listed_and_spares_its_neighbours(rt, monkeypatch):
    real = planning.gate
    monkeypatch.setattr(planning, "gate", lambda s: 1 / 0 if s.start.account else real(s))
    agent = scripted(calling("unknown"), "Done.")
    assert "refold failed" in rt.run(agent, "Go", account="unlucky").pending[0].reason
    assert rt.run(agent, "Go").status == "completed"
    assert [(item.kind, item.account) for item in rt.log.pending()] == [("blocked", "unlucky")]


def count_actors():
    gc.collect()
    return sum(isinstance(each, LoopActor) for each in gc.get_objects())


def test_p8_a_waiting_run_holds_no_thread_and_no_actor(rt, ledger):
    agent = payer(ledger)
    rt.run(agent, "Go")
    threads, actors = threading.active_count(), count_actors()
    assert {rt.run(agent, "Go").status for _ in range(50)} == {"waiting"}
    assert threading.active_count() <= threads + 4  # the readers start as they are needed
    assert count_actors() <= actors


def test_p9_a_hosts_stop_all_does_not_reach_our_actors(rt):
    def model(request):
        pykka.ActorRegistry.stop_all()
        return "Done."

    assert rt.run(Agent("agent", FunctionModel(model)), "Go").output == "Done."


def test_p9_it_prints_nothing_configures_nothing_and_does_not_hang_the_exit(location):
    program = """
        import logging, signal, sys, threading
        before = [signal.getsignal(number) for number in (signal.SIGINT, signal.SIGTERM)]
        import refold
        from refold.testing import Call, Reply, ScriptedModel
        stuck = threading.Event()
        def fail():
            raise ValueError
        def hang():
            stuck.set()
            threading.Event().wait()
        model = ScriptedModel([Reply(calls=[Call("fail"), Call("hang")])])
        refold.Runtime(sys.argv[1]).open().start(refold.Agent("a", model, tools=[fail, hang]), "Go")
        stuck.wait()
        assert before == [signal.getsignal(number) for number in (signal.SIGINT, signal.SIGTERM)]
        assert not logging.root.handlers
        extras = {"openai", "anthropic", "mcp", "opentelemetry", "cryptography", "rich", "click"}
        assert not extras & set(sys.modules)
        import structlog
        assert not structlog.is_configured()
    """
    command = [sys.executable, "-c", textwrap.dedent(program), location]
    done = subprocess.run(command, capture_output=True, text=True, timeout=60)
    assert (done.returncode, done.stdout, done.stderr) == (0, "", "")


def test_logging_names_the_run_and_the_step_but_no_content(rt, caplog):
    with caplog.at_level(logging.DEBUG, "refold"):
        result = rt.run(scripted("A secret."), "Another secret.")
    replied = next(record for record in caplog.records if record.msg == "model_replied")
    assert (replied.run_id, len(replied.step_id)) == (str(result.run_id), 36)
    assert "secret" not in str([vars(record) for record in caplog.records])


def fork_workers(location):
    agent = scripted("Done.")
    with Runtime(location) as rt:
        rt.run(agent, "parent")
        if (worker := os.fork()) == 0:
            with pytest.raises(RefoldError, match="before a fork"):
                rt.run(agent, "inherited")
            with Runtime(location) as own:
                os._exit(own.run(agent, "worker").output != "Done.")
        assert os.waitpid(worker, 0)[1] == 0
        rt.run(agent, "parent again")
        assert len(rt.log.runs()) == 3


def test_a_forked_worker_is_refused_the_parents_runtime_and_opens_its_own(location):
    assert not in_child(fork_workers, location)


def test_p3_a_loop_that_ends_without_closing_its_runtime_leaves_the_runs_to_others(location):
    async def hang(request):
        await asyncio.Event().wait()

    async def careless():
        rt = await Runtime(location).aopen()
        await rt.astart(Agent("agent", FunctionModel(hang)), "Go", run_id="run")

    asyncio.run(careless())
    with Runtime(location, [scripted("Done.")]) as rt:
        assert rt.get("run").wait().output == "Done."


def test_a_run_that_waits_for_a_slot_can_be_cancelled(location):
    gate = Gate()
    agent = Agent("agent", FunctionModel(lambda request: gate.pass_through() or "Done."))
    with Runtime(location, max_active=1) as rt:
        first, second = rt.start(agent, "Go"), rt.start(agent, "Go")
        second.cancel()
        assert second.wait().status == "aborted"
        gate.open()
        assert first.wait().output == "Done."


def test_p6_an_approval_is_refused_if_the_index_showed_other_arguments(tmp_path, ledger):
    log, agent = tmp_path / "log", payer(ledger)
    with Runtime(log) as rt:
        rt.run(agent, "Go")
    data = (log / "data.mdb").read_bytes()
    (log / "data.mdb").write_bytes(data.replace(b'{"cents":100}', b'{"cents":  7}'))
    with Runtime(log, [agent]) as rt:
        (item,) = rt.log.pending()
        assert item.arguments == {"cents": 7}
        with pytest.raises(StoreError, match="refold rebuild"):
            rt.approve(item.id, by="bo")
    assert ledger["paid"] == []
