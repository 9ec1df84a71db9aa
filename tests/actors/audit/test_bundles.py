import json
import subprocess
import sys
from contextlib import suppress
from importlib.util import module_from_spec, spec_from_file_location
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

from refold import (
    DamagedLog,
    InvalidInput,
    NotFound,
    Runtime,
    ToolContext,
    audit,
    open_log,
    sender,
    tool,
)
from refold.actors.audit import bundles
from refold.cli.output import json_text
from tests.actors.audit.forging import replacing, rewritten
from tests.actors.audit.shop import Shop, boss_of, parrot
from tests.support import calling, scripted

SCRIPT = Path(__file__).parents[3] / "examples" / "verify_bundle.py"
spec = spec_from_file_location("verify_bundle", SCRIPT)
stranger = module_from_spec(spec)
spec.loader.exec_module(stranger)


@pytest.fixture(scope="module")
def exported(tmp_path_factory):
    """A bundle and its anchor, from a log that has other threads."""
    with Runtime(tmp_path_factory.mktemp("bundles") / "log") as rt:
        rt.run(parrot(), "a secret of another thread", thread="other")
        rt.run(parrot(), "a secret of an earlier turn", thread="t")
        rt.run(Shop().agent, "Refund A7, café", thread="t", run_id="r")
        rt.run(parrot(), "a secret of a later turn", thread="t")
        anchor = audit.anchor(rt.log)
        rt.run(parrot(), "the log goes on")
        return audit.export_bundle(rt.log, "r", anchor=anchor), anchor


def stranger_accepts(bundle, anchor):
    try:
        return bool(stranger.verify(json.loads(bundle), json.loads(anchor)))
    except Exception:
        return False


def test_p6_a_bundle_proves_one_run_and_shows_no_other(exported):
    bundle, anchor = exported
    verdict = audit.verify_bundle(bundle, anchor=anchor)
    assert (verdict.ok, verdict.status, verdict.anchored) == (True, "completed", True)
    assert not audit.verify_bundle(bundle).anchored
    assert b"secret" not in bundle and b"Refund A7" in bundle


def test_the_stand_alone_verifier_needs_only_the_standard_library(exported, tmp_path):
    (tmp_path / "anchor").write_text(exported[1])
    for bundle, status in ((exported[0], 0), (exported[0].replace(b"A7", b"A8"), 1)):
        (tmp_path / "bundle").write_bytes(bundle)
        command = [sys.executable, "-I", "-S", SCRIPT, "bundle", "anchor"]
        done = subprocess.run(command, cwd=tmp_path, capture_output=True)
        assert done.returncode == status and (b"Not checked" in done.stdout) == (status == 0)


def test_both_verifiers_agree_at_every_size_of_tree(rt):
    for _ in range(9):
        rt.run(parrot(), "hello")
        anchor = audit.anchor(rt.log)
        for run in rt.log.runs():
            bundle = audit.export_bundle(rt.log, run.run_id)
            assert audit.verify_bundle(bundle, anchor=anchor).ok and stranger_accepts(
                bundle, anchor
            )


@given(st.data())
def test_p6_any_changed_byte_of_a_bundle_fails(exported, data):
    bundle, anchor = exported
    place = data.draw(st.integers(0, len(bundle) - 2))
    changed = bundle[:place] + bytes([bundle[place] ^ 1]) + bundle[place + 1 :]
    with suppress(InvalidInput):
        assert not audit.verify_bundle(changed, anchor=anchor).ok
    if bundle.index(b'"run_id"') < place < bundle.rindex(b'}],"record":'):
        assert not stranger_accepts(changed, anchor)


@pytest.mark.parametrize(
    ("edit", "problem"),
    [
        (lambda b: b["streams"][0]["records"].pop(), "not in the anchored log"),
        (lambda b: b["streams"][0]["records"].pop(1), "not in the anchored log"),
        (lambda b: b["streams"][0]["records"].reverse(), "not in the anchored log"),
        (lambda b: b["streams"].pop(), "lacks the agent definition"),
        (lambda b: b["streams"].append(b["streams"][0]), "repeats a stream"),
        (lambda b: b["record"].update(phase="failed"), "record.phase does not follow"),
        (lambda b: b["record"]["command_outcomes"][0].update(attempts=True), "does not follow"),
        (lambda b: b.update(size=b["size"] + 1), "exported against this anchor"),
    ],
)
def test_p6_an_edited_bundle_fails_and_says_why(exported, edit, problem):
    edit(bundle := json.loads(exported[0]))
    assert problem in audit.verify_bundle(json.dumps(bundle).encode(), anchor=exported[1]).problem


def test_p6_a_bundle_of_a_rehashed_log_fails_only_against_the_anchor(new_location):
    with Runtime(location := new_location()) as rt:
        rt.run(parrot(), "pay 100", run_id="r")
    anchor = audit.anchor(location)
    forged = rewritten(location, new_location(), replacing(b"100", b"7"))
    bundle = audit.export_bundle(forged, "r")
    assert audit.verify_bundle(bundle).ok
    assert not audit.verify_bundle(bundle, anchor=anchor).ok
    assert not stranger_accepts(bundle, anchor)
    with pytest.raises(DamagedLog, match="not those of the anchor"):
        audit.export_bundle(forged, "r", anchor=anchor)


def test_a_bundle_whose_runs_go_round_in_a_circle_is_refused(new_location):
    with Runtime(location := new_location()) as rt:
        first, second = (str(rt.run(parrot(), "hi", thread="t").run_id) for _ in range(2))
    forged = rewritten(location, new_location(), replacing(first.encode(), second.encode()))
    assert "out of order" in audit.verify_bundle(audit.export_bundle(forged, second)).problem


@pytest.mark.parametrize(
    "data",
    [b"", b"[]", b"\xff\xfe\xfd", b"[" * 100_000, b'{"format":"refold-bundle","version":2}'],
    ids=["empty", "array", "binary", "deep", "newer"],
)
def test_what_is_no_bundle_is_refused(data):
    with pytest.raises(InvalidInput, match="no bundle"):
        audit.verify_bundle(data)


def test_a_bundle_is_bounded_and_unambiguous(exported, monkeypatch):
    bundle = exported[0]
    long_proof = bundle.replace(b'"proof":[', b'"proof":[' + b'"%b",' % (b"0" * 64) * 64)
    huge = bundle.replace(b'"size":', b'"size":' + b"9" * 30, 1)
    for data in (long_proof, huge, b'{"record":{},' + bundle[1:]):
        with pytest.raises(InvalidInput):
            audit.verify_bundle(data)
    with pytest.raises(InvalidInput, match="over the limit"):
        audit.verify_bundle(b"[" + b"{}," * 8_000_000 + b"{}]")
    monkeypatch.setattr(bundles, "MAX_BUNDLE_BYTES", 100)
    with pytest.raises(InvalidInput, match="over the limit"):
        audit.verify_bundle(bundle)


def test_with_its_history_a_bundle_can_be_replayed(rt):
    boss = boss_of(parrot())
    rt.run(parrot(), "an earlier turn", thread="t")
    source = rt.run(boss, "the source", thread="t").run_id
    fork = rt.get(source).fork(0).wait().run_id
    for run_id in (source, fork):
        alone, whole = (audit.export_bundle(rt.log, run_id, history=h) for h in (False, True))
        assert audit.verify_bundle(alone).ok and b"an earlier turn" not in alone
        with pytest.raises(InvalidInput, match="with its history"):
            audit.replay(alone)
        assert audit.replay(whole).status == audit.replay(whole, agent=boss).status == "same"


def test_a_run_that_is_newer_than_the_anchor_or_of_another_account_is_not_exported(rt):
    anchor = audit.anchor(rt.log)
    run_id = rt.run(parrot(), "hi", account="acme").run_id
    with pytest.raises(NotFound, match="first 0 records"):
        audit.export_bundle(rt.log, run_id, anchor=anchor)
    with pytest.raises(NotFound):
        audit.export_bundle(rt.log.for_account("other"), run_id)


def test_a_bundle_has_the_logs_replay_record_and_the_runs_deliveries(location):
    @tool
    def mail(ctx: ToolContext) -> str:
        ctx.enqueue("mail", "a receipt")
        return "queued"

    with Runtime(location, senders=[sender("mail")(lambda delivery: None)]) as rt:
        rt.run(scripted(calling("mail"), "Sent.", tools=[mail]), "go", run_id="r")
    bundle = json.loads(data := audit.export_bundle(location, "r"))
    with open_log(location) as log:
        assert bundle["record"] == json.loads(json_text(log.record("r")))
    assert audit.verify_bundle(data).ok and bundle["record"]["outbox"][0]["status"] == "completed"
    bundle["streams"].pop()
    assert not audit.verify_bundle(json.dumps(bundle).encode()).ok


def test_p6_a_bundle_with_a_stream_of_another_run_fails(rt):
    runs = [rt.run(parrot(), "hello").run_id for _ in range(2)]
    anchor = audit.anchor(rt.log)
    one, other = (json.loads(audit.export_bundle(rt.log, run, anchor=anchor)) for run in runs)
    one["streams"].append(other["streams"][0])
    assert "no part of this run" in audit.verify_bundle(json.dumps(one).encode()).problem
