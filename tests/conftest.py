from itertools import count

import pytest
from hypothesis import HealthCheck, settings

from refold import Runtime
from tests.postgres import postgres_server, postgres_url  # noqa: F401
from tests.support import Ledger, killed_at_every_commit

settings.register_profile(
    "seeded", derandomize=True, deadline=None, database=None, suppress_health_check=[*HealthCheck]
)
settings.load_profile("seeded")


def pytest_generate_tests(metafunc):
    if (
        metafunc.definition.get_closest_marker("both_back_ends")
        and "back_end" in metafunc.fixturenames
    ):
        metafunc.parametrize("back_end", ["lmdb", "postgres"])


@pytest.fixture
def back_end():
    return "lmdb"


@pytest.fixture
def new_location(back_end, request, tmp_path):
    """Each call gives a place where a new log can be opened."""
    if back_end == "postgres":
        return request.getfixturevalue("postgres_server").new_database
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
