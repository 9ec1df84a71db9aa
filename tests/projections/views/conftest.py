import pytest

from tests.postgres import postgres_server, postgres_url  # noqa: F401


@pytest.fixture(params=["lmdb", "postgres"])
def anywhere(request, tmp_path):
    """A place for a log, on each back end."""
    if request.param == "lmdb":
        return str(tmp_path / "agent.log")
    return request.getfixturevalue("postgres_url")
