"""The benchmark harness still runs. Nothing here depends on how fast."""

import json
from xml.etree import ElementTree

import pytest

from bench.__main__ import main
from bench.chart import chart
from bench.figures import Baseline, Figure, Target, at_most, under
from bench.harness import Harness
from bench.report import line
from bench.suites import SUITES
from bench.suites.beside import best_peer


@pytest.mark.parametrize("suite", SUITES)
def test_each_suite_runs_and_gives_figures(suite, tmp_path, capsys):
    file = tmp_path / "figures.json"
    status = main([suite, "--quick", "--no-peers", f"--dir={tmp_path}", f"--json={file}"])
    printed = capsys.readouterr().out
    assert status == 0, printed
    if "skipped: " in printed:
        pytest.skip(printed.partition("skipped: ")[2].splitlines()[0])
    figures = json.loads(file.read_text())["figures"]
    assert figures
    assert all(figure["name"] in printed for figure in figures)


def test_trials_take_turns_and_give_their_medians(tmp_path):
    order, values = [], iter([1, 10, 20, 9, 2, 90])

    def trial(name):
        return lambda: order.append(name) or {"rate": next(values)}

    found = Harness(tmp_path, None, True, 3).medians("race", {"a": trial("a"), "b": trial("b")})
    assert "".join(order) == "abbaab"
    assert found == {"a": {"rate": 2}, "b": {"rate": 20}}


def test_the_best_peer_is_the_best_on_that_measure():
    medians = {"refold default": {"n": 9}, "dbos wal": {"n": 2}, "langgraph delta": {"n": 3}}
    assert best_peer(medians, "n") == Baseline("langgraph delta", 3)
    assert best_peer(medians, "n", lower_is_better=True) == Baseline("dbos wal", 2)


def test_a_figure_is_marked_against_its_floor_and_its_goal():
    peer = Baseline("peer", 10)
    assert "floor >= 2 met  goal >= 4 MISSED" in line(Figure("a", 30, "/s", peer, Target(2, 4)))
    assert "floor <= 1 MISSED" in line(Figure("a", 30, "bytes", peer, at_most(1)))
    assert "floor <= 50 met" in line(Figure("a", 30, "ms", None, under(50)))
    assert "floor" not in line(Figure("a", 30, "/s", None, Target(2, 4)))


def test_the_chart_shows_a_loss_as_well_as_a_win():
    peer = Baseline("peer", 10)
    figures = [Figure("a < b", 30, "/s", peer, charted=True)]
    figures.append(Figure("size", 20, "bytes", peer, at_most(), charted=True))
    texts = set(ElementTree.fromstring(chart(figures, "here")).itertext())
    assert {"a < b", "3.0\N{MULTIPLICATION SIGN}", "0.5\N{MULTIPLICATION SIGN}"} <= texts
