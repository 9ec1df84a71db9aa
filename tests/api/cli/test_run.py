import shutil
from pathlib import Path

import pytest

from tests.api.cli.driver import refold, refold_process, spawn

SUPPORT = "tests.api.cli.shop:support"
HALTING = """
import asyncio, sys
from refold import Agent, Text, TextDelta
from refold.events.requests import Completion

class Halting:
    name = "halting"

    async def stream(self, request):
        yield TextDelta("first\\n")
        await asyncio.to_thread(sys.stdin.read)
        yield Completion((Text("first\\nsecond"),))

agent = Agent("halting", Halting())
"""


@pytest.fixture(autouse=True)
def _in_an_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.syspath_prepend(tmp_path)


@pytest.mark.parametrize("target", ["shop:support", "./shop.py:support"])
def test_an_agent_of_the_current_directory_answers_on_stdout_alone(target):
    shutil.copy(Path(__file__).with_name("shop.py"), ".")
    ran = refold_process("run", target, "visit")
    assert ran.out == "Heard: visited\n"
    assert "→ visit {}\n← visited\n" in ran.err and "completed: 2 steps" in ran.err


def test_text_is_printed_while_the_model_is_still_writing():
    Path("halting.py").write_text(HALTING)
    with spawn("run", "halting:agent", "Go", stdin=-1) as run:
        assert run.stdout.readline() == "first\n"
        run.stdin.close()
        assert run.stdout.read() == "second\n"


def test_a_run_waits_is_approved_and_is_gone_on_with_by_its_name():
    scope = ("--run-id", "ticket", "--account", "acme")
    [waiting] = refold("run", SUPPORT, "-", *scope, "--thread=t", "--json", input="refund").objects
    assert (waiting["status"], waiting["pending"][0]["tool"]) == ("waiting", "refund")
    refold("approve", "ticket", "--account", "acme")
    assert refold("run", SUPPORT, *scope).out == "Heard: paid 100\n"
    [run] = refold("runs", "--json").objects
    assert (run["run_id"], run["thread"], run["account"]) == (waiting["run_id"], "t", "acme")


def test_a_failed_run_exits_with_1_and_says_why():
    assert "refold: model_error: out of credit" in refold("run", SUPPORT, "fail", status=1).err


@pytest.mark.parametrize(
    ("target", "cause"),
    [
        ("shop", "as MODULE:AGENT"),
        ("nowhere:agent", "No module named 'nowhere'"),
        ("tests.api.cli.shop:refund", "it has: teller, clerk, support"),
        ("broken:agent", "ZeroDivisionError"),
    ],
)
def test_an_agent_that_cannot_be_loaded_is_one_line_and_no_log(target, cause):
    Path("broken.py").write_text("1 / 0")
    error = refold("run", target, "hi", status=2).err
    assert cause in error and error.count("\n") == 1
    assert not Path("agent.log").exists()
