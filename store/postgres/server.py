"""Connections to the server: made from a URL, lent out, remade when lost, and kept from forks."""

import os
import re
import threading
import time
import weakref
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from importlib.resources import files
from typing import Any, TypeVar
from urllib.parse import quote

import psycopg
from psycopg.conninfo import conninfo_to_dict, make_conninfo

from refold.store.guards import check_usable, check_version
from refold.store.interface import FORMAT_VERSION, DamagedLog, StoreError

LEASE_SECONDS = 10.0
"""For how long an owner may be silent before the server ends its session."""
PATIENCE_SECONDS = 60.0
"""For how long a call waits for a server that has gone away."""
READING_CONNECTIONS = 4

Connection = psycopg.Connection[tuple[Any, ...]]
_T = TypeVar("_T")
# Plans are kept for the session, and must suit the tables when they are no longer small.
_SESSION = """
SET enable_seqscan = off; SET enable_hashjoin = off; SET enable_mergejoin = off; SET jit = off;
SET default_transaction_isolation = 'read committed';
SELECT set_config('synchronous_commit', 'on', false)
WHERE current_setting('synchronous_commit') = 'off'
"""
_connections: "weakref.WeakSet[Connection]" = weakref.WeakSet()


class Unreachable(StoreError):
    """The connection was lost, or none could be made."""


class Server:
    def __init__(self, url: str) -> None:
        settings, self.lease = _parse(url)
        self._secrets = [settings[key] for key in ("password", "sslpassword") if settings.get(key)]
        place = ":".join(settings[key] for key in ("host", "port") if key in settings)
        self.name = f"postgresql://{place}/{settings.get('dbname', '')}"
        defaults = {
            "fallback_application_name": "refold",
            "connect_timeout": "10",
            "keepalives_idle": "5",
            "keepalives_interval": "2",
            "keepalives_count": "5",
            "tcp_user_timeout": "15000",
        }
        self._conninfo = make_conninfo("", **(defaults | settings))
        self.closed = threading.Event()
        self._process = os.getpid()
        self._idle: list[Connection] = []
        self._slots = threading.Semaphore(READING_CONNECTIONS)

    @property
    def inherited(self) -> bool:
        return self._process != os.getpid()

    def check_open(self) -> None:
        check_usable(self.name, inherited=self.inherited, closed=self.closed.is_set())

    def open_log(self, *, create: bool, copying: bool = False) -> tuple[int, bool]:
        """The size of the log, and whether it is an unfinished copy."""
        with self.borrowed() as connection, connection.transaction():
            if create:
                connection.execute("SELECT pg_advisory_xact_lock(hashtext('refold'), 0)")
            tables = "SELECT tablename FROM pg_tables WHERE schemaname = 'refold'"
            if not connection.execute(tables).fetchall():
                if not create:
                    raise StoreError(f"there is no log at {self.name}")
                connection.execute(files(__package__).joinpath("schema.sql").read_bytes())
                connection.execute(
                    "INSERT INTO refold.log (version, copying) VALUES (%s, %s)",
                    [FORMAT_VERSION, copying],
                )
            check_version(one(connection, "SELECT version FROM refold.log")[0], self.name)
            size, copying = one(connection, "SELECT size, copying FROM refold.log")
            return size, copying

    def connect(self, *, leased: bool = False) -> Connection:
        """The server ends a leased connection that stays silent, as that of a frozen host does."""
        self.check_open()
        with self.explained(None):
            connection = psycopg.connect(self._conninfo, autocommit=True)
        _connections.add(connection)
        try:
            with self.explained(connection):
                connection.execute(_SESSION)
                if leased:
                    lease = round(self.lease * 1000)
                    connection.execute(
                        f"SET idle_session_timeout = {lease}; SET tcp_user_timeout = {lease};"
                        f" SET idle_in_transaction_session_timeout = {lease}"
                    )
        except BaseException:
            connection.close()
            raise
        return connection

    @contextmanager
    def borrowed(self) -> Iterator[Connection]:
        self.check_open()
        with self._slots:
            try:
                connection = self._idle.pop()
            except IndexError:
                connection = self.connect()
            try:
                with self.explained(connection):
                    yield connection
            except BaseException:
                connection.close()
                raise
            self._idle.append(connection)
            if self.closed.is_set():
                self.close()

    def patiently(self, attempt: Callable[[], _T]) -> _T:
        """Try until the server is back, or has been away for too long."""
        deadline, pause = None, 0.0
        while True:
            self.check_open()
            try:
                return attempt()
            except Unreachable:
                deadline = deadline or time.monotonic() + PATIENCE_SECONDS
                if time.monotonic() > deadline:
                    raise
            self.closed.wait(pause)
            pause = min(2 * pause + 0.01, 0.25)

    @contextmanager
    def explained(self, connection: Connection | None) -> Iterator[None]:
        """psycopg's errors carry their connection and its password, so none is let out."""
        try:
            yield
        except psycopg.Error as error:
            problem = " ".join(str(error.diag.message_primary or error).split())
            for secret in self._secrets:
                problem = problem.replace(secret, "***").replace(quote(secret, safe=""), "***")
            kind = Unreachable if connection is None or connection.closed else StoreError
            raise kind(f"cannot use the log at {self.name}: {problem}") from None

    def close(self) -> None:
        self.closed.set()
        with suppress(IndexError):
            while True:
                self._idle.pop().close()


def one(connection: Connection, query: str, *parameters: object) -> tuple[Any, ...]:
    """The row of a query that finds one in any sound log."""
    row = connection.execute(query, parameters, binary=True).fetchone()
    if row is None:
        raise DamagedLog("the log has lost its state")
    return row


def _parse(url: str) -> tuple[dict[str, str], float]:
    """libpq's settings, and the lease. No error here quotes the URL, which may hold a password."""
    address, _, query = url.partition("?")
    options = [option for option in query.split("&") if option]
    leases = [option.removeprefix("lease=") for option in options if option.startswith("lease=")]
    others = "&".join(option for option in options if not option.startswith("lease="))
    try:
        lease = float(leases[-1]) if leases else LEASE_SECONDS
    except ValueError:
        lease = 0.0
    if not 0.1 <= lease <= 3600:
        raise StoreError("the lease in the log's URL must be from 0.1 to 3600 seconds")
    # With a stray "@" or "/", libpq would take a part of the password for the host, and print it.
    if "@" not in re.sub(r"^\w+://[^@/?]*@", "", url):
        with suppress(psycopg.Error, ValueError):
            settings = conninfo_to_dict(f"{address}?{others}")
            return {key: str(value) for key, value in settings.items()}, lease
    raise StoreError(
        "the log's URL is not a valid PostgreSQL URL: check the names of its options, and"
        " percent-encode any of @ / ? % in its user name and password"
    )


def _after_fork() -> None:
    """A socket left open in the child would keep the parent's session, and so its locks, alive."""
    for connection in _connections:
        with suppress(psycopg.Error, OSError), open(os.devnull, "rb") as nothing:  # noqa: PTH123
            os.dup2(nothing.fileno(), connection.fileno(), inheritable=False)
    _connections.clear()


os.register_at_fork(after_in_child=_after_fork)
