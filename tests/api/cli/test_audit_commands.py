import json
from pathlib import Path

import pytest
from cryptography.hazmat.primitives import serialization as pem
from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PrivateKey

from refold import RunId, Runtime, audit
from tests.actors.audit.forging import replacing, rewritten
from tests.actors.audit.shop import Shop, parrot
from tests.api.cli.driver import refold, refold_process

CODE = """
from tests.actors.audit.shop import Shop
same, stern = Shop().agent, Shop(prompt="Be stern\\x1b[2J and brief.").agent
"""
ROOT = {"PYTHONPATH": str(Path(__file__).parents[3])}


@pytest.fixture(autouse=True)
def live(tmp_path, monkeypatch):
    """A runtime that has `agent.log` open throughout."""
    monkeypatch.chdir(tmp_path)
    Path("today.py").write_text(CODE)
    with Runtime("agent.log") as rt:
        rt.run(Shop().agent, "Refund A7", run_id="r", thread="ann")
        rt.run(parrot(), "hello", run_id="s")
        yield rt


def new_key(name):
    key, form = Ed25519PrivateKey.generate(), pem.Encoding.PEM
    Path(name).write_bytes(key.private_bytes(form, pem.PrivateFormat.PKCS8, pem.NoEncryption()))
    public = key.public_key().public_bytes(form, pem.PublicFormat.SubjectPublicKeyInfo)
    Path(f"{name}.pub").write_bytes(public)


def test_p6_verify_says_what_it_cannot_prove_and_an_anchor_proves_it(live):
    Path("anchor").write_text(refold("anchor").out)
    size = live.log.size()
    cut = rewritten("agent.log", "cut.log", lambda r: r.body if r.position <= size - 3 else b"")
    forged = rewritten("agent.log", "forged.log", replacing(b"A7", b"A8"))
    for log in (cut, forged):
        assert "cannot prove" in refold("verify", "--log", log).out
        assert "cannot prove" in refold("verify", "--log", log, "--json").objects[0]["note"]
        assert "FAILED" in refold("verify", "--log", log, "--anchor", "anchor", status=1).out
    live.run(parrot(), "more")
    assert "extends the anchor" in refold("verify", "--anchor", "anchor").out


def test_a_signature_counts_only_against_the_verifiers_key():
    new_key("ours"), new_key("theirs")
    Path("plain").write_text(refold("anchor").out)
    Path("signed").write_text(signed := refold("anchor", "--key", "ours").out)
    Path("edited").write_text(json.dumps(json.loads(signed) | {"size": 1}))
    Path("bundle").write_bytes(audit.export_bundle("agent.log", "r"))
    for verify in (["verify"], ["verify", "bundle"]):
        assert "key signed" in refold(*verify, "--anchor", "signed", "--key", "ours.pub").out
        assert "no signature was checked" in refold(*verify, "--anchor", "signed").out
        for anchor, key in (
            ("signed", "theirs.pub"),
            ("plain", "ours.pub"),
            ("edited", "ours.pub"),
        ):
            assert "signed" in refold(*verify, "--anchor", anchor, "--key", key, status=1).out
        assert "give the anchor" in refold(*verify, "--key", "ours.pub", status=2).err
    assert "private key" in refold("anchor", "--key", "ours.pub", status=2).err


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_an_anchor_is_read_as_a_shell_or_an_editor_saved_it(encoding):
    anchor = json.loads(refold("anchor").out)
    text = json.dumps(anchor | {"root": anchor["root"].upper()}, indent=2)
    Path("anchor").write_text(f"\n{text}\n\n", encoding, newline="\r\n")
    refold("verify", "--anchor", "anchor")


def test_a_bundle_is_verified_and_replayed_with_no_log():
    refold("export", "r", "-o", "bundle")
    assert "cannot prove" in refold("verify", "bundle", "--log", "nowhere").out
    assert "the same" in refold("replay", "--bundle", "bundle", "--log", "nowhere").out
    Path("bundle").write_bytes(Path("bundle").read_bytes().replace(b"A7", b"A8"))
    refold("verify", "bundle", status=1)
    refold("replay", "--bundle", "bundle", status=1)
    assert "no bundle" in refold("verify", "today.py", status=2).err


def test_replay_checks_one_run_or_all_and_prints_a_request():
    assert "the same, over 3 steps" in refold("replay", str(RunId.of("r"))[:8]).out
    summary = {"ok": True, "runs": 2, "steps": 4, "erased": 0, "failed": 0}
    assert refold("replay", "--all", "--json").objects == [summary]
    request = json.loads(refold("replay", "r", "--step", 1).out)
    assert (request["prompt"], len(request["messages"])) == ("Be kind and brief.", 3)
    assert refold("replay", "r", "--step", 1, "--json").objects == [request]
    rewritten("agent.log", "forged.log", replacing(b"Refund A7", b"Refund A8"))
    assert (
        "request of step_started" in refold("replay", "--all", "--log", "forged.log", status=1).out
    )
    for arguments in ([], ["r", "--all"], ["--all", "--step", 1], ["r", "--step", 9], ["typo"]):
        refold("replay", *arguments, status=2)


def test_replay_with_an_agent_names_the_step_and_prints_text_as_text():
    refold_process("replay", "--all", "--agent", "today:same", env=ROOT)
    out = refold_process("replay", "r", "--agent", "today:stern", env=ROOT, status=1).out
    assert "step 0 (prompt)" in out and "Be stern\\x1b[2J" in out


def test_a_fork_is_made_and_compared(live):
    arguments = ("fork", "r", "--at", 1, "--prompt", "Be stern.", "--result", "lookup=gone")
    (fork,) = refold(*arguments, "--json").objects
    (item,) = live.get(fork["run_id"]).wait().pending
    assert item.tool == "refund"
    (found,) = refold("diff", "r", fork["run_id"], "--json").objects
    assert [(each["step"], each["field"], each["b"]) for each in found["differences"]] == [
        (0, "results[0]", "gone"),
        (1, "prompt", "Be stern."),
        (1, "results[0]", "(waiting)"),
        (None, "steps", "2"),
        (None, "status", "waiting"),
        (None, "reason", ""),
    ]
    assert "step 1: prompt" in refold("diff", "r", fork["run_id"], "--check", status=1).out
    assert "no difference" in refold("diff", "r", "r", "--check").out
    assert "TOOL=TEXT" in refold("fork", "r", "--at", 1, "--result", "x", status=2).err
    assert "Done." in refold_process("fork", "r", "--at", 2, "--agent", "today:same", env=ROOT).out


def test_erase_needs_a_yes_and_replay_then_says_erased(live):
    assert "would erase 1 thread" in refold("erase", "--thread", "ann", status=2).out
    assert len(live.log.runs()) == 2
    refold_process("erase", "--thread", "ann", "--yes")
    for name in ("r", RunId.of("r"), str(RunId.of("r"))[:8]):
        assert "was erased" in refold("replay", name).out
    assert refold("erase", "--older-than", "1d", "--yes", "--json").objects[0]["runs"] == 0
    assert "such as 90d" in refold("erase", "--older-than", "soon", "--yes", status=2).err
    refold("erase", "--yes", status=2)
    assert refold("erase", "--run", "s", "--yes", "--json").objects[0]["runs"] == 1
    refold("verify")


def test_a_backup_of_a_live_log_verifies_and_overwrites_nothing(live):
    Path("anchor").write_text(refold("anchor").out)
    assert refold("backup", "copy.log", "--json").objects[0]["records"] == live.log.size()
    refold("verify", "--log", "copy.log", "--anchor", "anchor")
    assert "already a log" in refold("backup", "copy.log", status=2).err
