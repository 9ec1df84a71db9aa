"""From a location to the back end that keeps the log there."""

import os
import re
from importlib.util import find_spec
from pathlib import Path

from refold.events.errors import MissingExtra
from refold.store.interface import Store, StoreError, Target
from refold.store.local.store import LocalStore
from refold.store.local.target import LocalTarget

Location = str | os.PathLike[str]
"""A directory, or a `postgresql://` URL."""

_SCHEME = re.compile(r"\s*([A-Za-z][\w+.-]+)://?")
# A URL in quotes or behind a prefix, one without its scheme, and libpq's or ODBC's keywords.
_NEAR_MISS = re.compile(
    r"""\w\w:/|postgres(ql)?:|:[^/]*@|[?&]password="""
    r"""|(^|[\s;"'])(host|hostaddr|dbname|user|password|pwd|server|service)\s*=""",
    re.IGNORECASE,
)


def open_store(location: Location, *, create: bool) -> Store:
    """Open a log. Unless `create` is set, a missing one is an error and nothing is created."""
    if url := _url(location):
        from refold.store.postgres.store import PostgresStore

        return PostgresStore(url, create=create)
    return LocalStore(Path(location), create=create)


def open_target(location: Location) -> Target:
    """Open a place to copy a log to: new, empty, or holding an unfinished copy."""
    if url := _url(location):
        from refold.store.postgres.target import PostgresTarget

        return PostgresTarget(url)
    return LocalTarget(Path(location))


def printable(location: Location) -> str:
    """A location without a URL's user, password and options, for messages and log lines."""
    text = os.fspath(location)
    if not (match := _SCHEME.match(text)):
        return "..." if _NEAR_MISS.search(text) else text
    rest = text[match.end() :]
    if "?" in rest.rpartition("@")[0]:  # it could be a part of the password, or start the options
        return f"{match[1]}://..."
    return f"{match[1]}://{rest.rpartition('@')[2].partition('?')[0]}"


def _url(location: Location) -> str | None:
    """What looks like any URL is never taken for a directory, whose name would show a password."""
    text = os.fspath(location)
    if not (match := _SCHEME.match(text)):
        if _NEAR_MISS.search(text):
            raise StoreError(
                "the log's location looks like a database's address, but it does not start with"
                " 'postgresql://': write it as such a URL, with no quotes or prefix"
            )
        return None
    if match[1].lower() not in ("postgresql", "postgres") or not match[0].endswith("//"):
        raise StoreError(
            f"a log is a directory or a string that starts with 'postgresql://', not {match[0]!r}"
        )
    if find_spec("psycopg") is None:
        raise MissingExtra("postgres")
    return "postgresql://" + text[match.end() :].strip()
