import pytest

from refold import Runtime
from refold.projections.record import ReplayRecord
from refold.testing import Call, Reply
from tests.api.cli.driver import refold
from tests.projections.stories import count, pay
from tests.support import scripted

FORGED = "\x1b[2J\nUnsettled\n  nothing"


@pytest.fixture(scope="module")
def log(tmp_path_factory):
    path = tmp_path_factory.mktemp("record") / "log"
    calls = [Call("count", {"name": "a"}), Call("pay"), Call(FORGED)]
    agent = scripted(Reply(FORGED, calls), tools=[count, pay])
    with Runtime(path) as rt:
        result = rt.run(agent, FORGED, run_id="ticket")
        rt.approve(result.pending[0].id, by="bo", arguments={"name": "a", "by": 2})
        rt.get("ticket").wait()
    return path


def test_a_person_reads_who_decided_what_and_what_is_unsettled(log):
    out = refold("record", "ticket", "--log", log).out
    _, _, counted, paid, *_, unsettled = out.split("\n\n")
    for fact in (
        'proposed    {"name":"a"}',
        "approve by bo",
        'changed to  {"name":"a","by":2}',
        "now 1",
    ):
        assert fact in counted
    assert "outcome unknown" in paid and ":2  unknown outcome u1.a2 pay" in unsettled


def test_text_cannot_pass_for_a_part_of_the_record(log):
    out = refold("record", "ticket", "--log", log).out
    assert out.splitlines().count("Unsettled") == 1 and out.count("\\x1b[2J\\nUnsettled") == 4


def test_json_has_every_field_and_can_be_read_as_of_a_position(log):
    [now] = refold("record", "ticket", "--log", log, "--json").objects
    derived = ("discarded_answers", "pending_reconciliations")
    assert (*now,) == (*ReplayRecord.__struct_fields__, *derived)
    [doubt] = now["pending_reconciliations"]
    assert now["command_outcomes"][1]["outcome"] == {"kind": "outcome_unknown", "attempt_id": doubt}
    [then] = refold("record", "ticket", "--log", log, "--json", "--at", 2).objects
    assert (then["phase"], then["position"], then["command_outcomes"]) == ("received", 2, [])


def test_a_position_before_the_run_is_bad_input(log):
    assert (
        "starts at position 2" in refold("record", "ticket", "--log", log, "--at", 1, status=2).err
    )
