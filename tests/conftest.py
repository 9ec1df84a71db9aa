from itertools import count

import pytest
from hypothesis import HealthCheck, settings

from refold import Runtime
from tests.support import Ledger, killed_at_every_commit

settings.register_profile(
    "seeded", derandomize=True, deadline=None, database=None, suppress_health_check=[*HealthCheck]
)
settings.load_profile("seeded")


@pytest.fixture
def new_location(tmp_path):
    """Each call gives a place where a new log can be opened."""
    numbers = count()
    return lambda: str(tmp_path / f"agent-{next(numbers)}.log")


@pytest.fixture
def location(new_location):
    return new_location()


@pytest.fixture
def rt(location):
    with Runtime(location, close_timeout=2) as runtime:
        yield runtime


@pytest.fixture
def ledger(tmp_path):
    return Ledger(tmp_path / "ledger")


@pytest.fixture
def everywhere(new_location, tmp_path):
    """`everywhere(play)` kills it at every commit: see `killed_at_every_commit`."""
    return lambda play: killed_at_every_commit(play, new_location, tmp_path)
