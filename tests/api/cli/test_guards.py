from pathlib import Path

import pytest

from refold import Runtime
from tests.api.cli.driver import refold
from tests.support import scripted


@pytest.fixture(autouse=True)
def log(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with Runtime("agent.log") as rt:
        rt.run(scripted("Paid 100."), "Go", run_id="r")


def test_nothing_is_written_inside_the_folder_of_a_log():
    Path("link").symlink_to("agent.log")
    for command in (
        ["export", "r", "-o", "agent.log/format"],
        ["export", "--format", "openai", "-o", "link/data.mdb"],
        ["backup", "agent.log/in/here"],
        ["copy", "agent.log", "agent.log/in"],
    ):
        assert "is inside the log" in refold(*command, status=2).err
    assert refold("verify").out.startswith("ok") and not Path("agent.log/in").exists()


def test_show_prints_a_page_and_exits_with_1_if_the_run_is_damaged():
    page = refold("show", "r", "--html").out
    assert "<html" in page and "Paid 100." in page
    data = Path("agent.log/data.mdb")
    data.write_bytes(data.read_bytes().replace(b"Paid 100.", b"Paid   7."))
    damaged = refold("show", "r", "--html", status=1)
    assert "does not match its digest" in damaged.out and "damaged" in damaged.err


def test_an_import_that_is_cut_off_inside_a_character_names_the_cause():
    Path("chats").write_bytes('{"id": "a", "messages": []}'.encode("utf-16")[:-1])
    assert "is not all utf-16" in refold("import", "chats", status=2).err


def test_the_manual_lists_every_command():
    manual = (Path(__file__).parents[3] / "docs" / "cli.md").read_text()
    listed = refold("--help").out.partition("Commands:")[2].strip().splitlines()
    names = [line.split()[0] for line in listed]
    assert (
        names and [n for n in names if f"`{n}" not in manual and f"refold {n}" not in manual] == []
    )
