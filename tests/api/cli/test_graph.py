import html
import re

import pytest

from refold import Agent, Runtime, tool
from refold.testing import Call, Reply, ScriptedModel
from tests.api.cli.driver import refold

AWKWARD = '"]\nclick n0 <b>*x*</b> `y` #35; $$z$$ fa:fa-car direction LR %% \x1b[31m [red]'


@tool(effect="read")
def lookup(fail: bool = False) -> str:
    if fail:
        raise ValueError(AWKWARD)
    return "found"


@pytest.fixture(scope="module")
def log(tmp_path_factory):
    path = tmp_path_factory.mktemp("graph") / "log"
    helper = Agent("helper", ScriptedModel([Reply(calls=[Call("lookup")]), "Found."]), "", [lookup])
    calls = [Call("helper", {"prompt": "Look"}), Call("lookup", {"fail": True})]
    model = ScriptedModel([Reply(calls=calls), "Done."])
    with Runtime(path) as rt:
        rt.run(Agent("desk", model, "", [helper.as_tool(), lookup]), "Go", run_id="ticket")
    return path


def test_the_tree_nests_a_sub_agent_under_its_call(log):
    out = refold("graph", "ticket", "--log", log).out
    assert [re.match(r"\W*\w+( \d)?", line)[0] for line in out.splitlines()] == [
        "desk",
        "├─ step 0",
        "│  ├─ helper",
        "│  │  └─ helper",
        "│  │     ├─ step 0",
        "│  │     │  └─ lookup",
        "│  │     ├─ step 1",
        "│  │     └─ completed",
        "│  └─ lookup",
        "├─ step 1",
        "└─ completed",
    ]
    assert "\\x1b[31m [red]" in out


def test_json_has_a_line_for_the_run_and_one_for_each_sub_agent(log):
    desk, helper = refold("graph", "ticket", "--log", log, "--json").objects
    assert (desk["tool_sequence"], helper["tool_sequence"]) == (["helper", "lookup"], ["lookup"])
    assert desk["steps"][0]["tool_calls"][0]["sub_run"] == helper["run_id"]


def test_text_in_a_flowchart_stays_text(log):
    out = refold("graph", "ticket", "--log", log, "--mermaid").out
    assert out == refold("graph", "ticket", "--log", log, "--format", "mermaid").out
    first, *lines = out.splitlines()
    box = r'  (n\d+ -\.?-> )?n\d+\(?\["([-\w., ]|#\d+;|<br/>)+"\]\)?'
    assert first == "flowchart TD" and "direction LR" not in out
    assert all(re.fullmatch(box, line) for line in lines if not line.startswith("  style "))
    shown = html.unescape(re.sub(r"#(\d+);", r"&#\1;", out))
    assert AWKWARD.replace("\n", "\\n").replace("\x1b", "\\x1b") in shown


def test_two_formats_or_a_run_that_does_not_exist_are_bad_usage(log):
    assert "one format" in refold("graph", "x", "--log", log, "--json", "--mermaid", status=2).err
    assert "no run" in refold("graph", "nothing", "--log", log, status=2).err
