"""For testing agents without a provider: scripted models, and assertions about recorded runs."""

from collections.abc import Iterable
from pathlib import Path
from typing import TYPE_CHECKING, Any

from refold.agents.agent import Agent
from refold.events.errors import InvalidInput, MissingExtra
from refold.events.values import plain
from refold.projections.keys import StateKey, Trail, value_of
from refold.projections.log import Log, RunName
from refold.providers.scripted import Call, FunctionModel, Reply, ScriptedModel
from refold.store.opening import Location

if TYPE_CHECKING:
    from hypothesis.strategies import SearchStrategy

__all__ = [
    "Call",
    "FunctionModel",
    "Reply",
    "ScriptedModel",
    "assert_commutes",
    "assert_replays",
    "assert_tool_sequence",
]


def assert_replays(
    agent: Agent, source: Log | Location | bytes, run_id: RunName | None = None, *, deps: Any = None
) -> None:
    """Fail unless today's agent would do what was recorded. No tool or model is called.

    The source is a bundle, as a file or as bytes, or a log. Without a run, all of a log's runs of
    this agent are replayed.
    """
    from refold import audit

    __tracebackhide__ = True
    if not isinstance(source, Log | bytes) and Path(source).is_file():
        source = Path(source).read_bytes()
    if run_id is None and not isinstance(source, bytes):
        replays = audit.replay_all(source, agent=agent, deps=deps)
        if not replays.ok:
            counted = f"{replays.failed} of {replays.runs} runs differ. The first:"
            raise AssertionError(f"{counted}\n{replays.failures[0]}")
    elif (replay := audit.replay(source, run_id, agent=agent, deps=deps)).status != "same":
        raise AssertionError(str(replay))


def assert_tool_sequence(log: Log, run_id: RunName, expected: Iterable[str]) -> None:
    """Fail unless the run's model asked for exactly these tools, in this order."""
    __tracebackhide__ = True
    difference = log.graph(run_id).diff_against(expected)
    if not difference.is_exact_match():
        raise AssertionError(f"the tools differ {difference}; called: {list(difference.actual)}")


def assert_commutes(
    key: type[StateKey[Any, Any]], updates: "SearchStrategy[Any] | None" = None
) -> None:
    """Search, with Hypothesis, for two updates whose order changes a key's value.

    Updates are drawn from the key's update type, unless a strategy is given.
    """
    try:
        from hypothesis import HealthCheck, given, reject, settings
        from hypothesis import strategies as st
    except ImportError:
        raise MissingExtra("testing") from None

    def value_after(sequence: list[Any]) -> Any:
        trail = None
        try:
            for update in sequence:
                trail = Trail(trail, plain(update))
            return value_of(key, trail)
        except InvalidInput:  # the runtime would not record such a sequence
            reject()

    drawn = st.from_type(key._types[1]) if updates is None else updates

    @settings(derandomize=True, database=None, deadline=None, suppress_health_check=[*HealthCheck])
    @given(st.lists(drawn, max_size=4), drawn, drawn)
    def commutes(earlier: list[Any], a: Any, b: Any) -> None:
        one, other = value_after([*earlier, a, b]), value_after([*earlier, b, a])
        if one != other:
            raise AssertionError(
                f"{key.KEY!r} does not commute: after {earlier!r}, {a!r} then {b!r} gives {one!r},"
                f" and the other order gives {other!r}"
            )

    commutes()
