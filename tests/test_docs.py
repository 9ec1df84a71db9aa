"""The manual's examples run, its links lead somewhere, and it lists what there is."""

import re
import subprocess
import sys
import tomllib
from pathlib import Path

import pytest

from refold.events.codec import EVENT_TYPES

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


def examples(page):
    return re.findall(r"^```python\n(.*?)^```", page.read_text(), re.M | re.S)


@pytest.mark.parametrize("page", [*filter(examples, PAGES)], ids=lambda page: page.name)
def test_the_examples_of_a_page_run_in_order(page, tmp_path):
    (tmp_path / "page.py").write_text("\n".join(examples(page)))
    done = subprocess.run([sys.executable, "page.py"], cwd=tmp_path, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr


def anchors(page):
    headings = re.findall(r"^#+ (.*)", page.read_text(), re.M)
    return {re.sub(r"[^\w\- ]", "", heading.lower()).replace(" ", "-") for heading in headings}


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere_and_the_readme_leads_here(page):
    prose = re.sub(r"```.*?```|`[^`]*`", "", page.read_text(), flags=re.S)
    for path, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", prose):
        target = page.parent / path if path else page
        assert target.exists()
        assert not anchor or anchor in anchors(target)
    assert page == PAGES[0] or f"(docs/{page.name})" in PAGES[0].read_text()


def test_every_event_is_listed():
    assert set(EVENT_TYPES) <= set(re.findall(r"`(\w+)`", (ROOT / "docs/events.md").read_text()))


def test_every_package_is_in_the_wheel():
    setup = tomllib.loads((ROOT / "pyproject.toml").read_text())["tool"]["setuptools"]
    found = {
        ".".join((name, *init.parent.relative_to(ROOT / folder).parts))
        for name, folder in setup["package-dir"].items()
        for init in (ROOT / folder).rglob("__init__.py")
    }
    assert set(setup["packages"]) == found
