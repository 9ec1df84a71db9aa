"""Connections to the server: made from a URL, lent out, remade when lost, and kept from forks."""

import os
import re
import threading
import time
import weakref
from collections.abc import Callable, Generator, Iterator
from contextlib import AbstractContextManager, contextmanager, suppress
from importlib.resources import files
from typing import Any, NamedTuple, TypeVar

import psycopg
from psycopg.conninfo import make_conninfo

from refold.events.masking import masking
from refold.store.guards import check_usable, check_version
from refold.store.interface import FORMAT_VERSION, DamagedLog, StoreError
from refold.store.postgres.url import parse

PATIENCE_SECONDS = 60.0
"""For how long calls wait for a server that has gone away or fallen silent."""
CLOSING_SECONDS = 1.0
"""The same, once the log is closed."""
READING_CONNECTIONS = 4

_T = TypeVar("_T")
# Plans are kept for the session, and must suit the tables when they are no longer small.
_SESSION = """
SET enable_seqscan = off; SET enable_hashjoin = off; SET enable_mergejoin = off; SET jit = off;
SET default_transaction_isolation = 'read committed';
SELECT set_config('synchronous_commit', 'on', false)
WHERE current_setting('synchronous_commit') = 'off'
"""
# libpq gives no code for a failure to connect.
_REFUSED_LOGIN = re.compile(
    "authentication failed|no password supplied|pg_hba.conf|not permitted to log in"
    '|permission denied for database|(role|database) ".*" does not exist|no such (user|database)'
)
_connections: "weakref.WeakSet[Connection]" = weakref.WeakSet()


class Unreachable(StoreError):
    """The connection was lost, or none could be made."""


class Connection(psycopg.Connection[tuple[Any, ...]]):
    """Gives up on a silent server. A frozen one still answers TCP's keepalives."""

    log_closed: threading.Event

    def wait(self, gen: Generator[Any, Any, _T], *args: Any, **kwargs: Any) -> _T:
        try:
            return super().wait(self._limited(gen), *args, **kwargs)
        except TimeoutError:
            self.close()
            raise psycopg.OperationalError("the server does not answer") from None

    def _limited(self, steps: Generator[Any, Any, _T]) -> Generator[Any, Any, _T]:
        heard, ready = time.monotonic(), None
        while True:
            try:
                awaited = steps.send(ready)
            except StopIteration as end:
                result: _T = end.value
                return result
            ready = yield awaited  # psycopg comes back several times a second, ready or not
            limit = CLOSING_SECONDS if self.log_closed.is_set() else PATIENCE_SECONDS
            if ready:
                heard = time.monotonic()
            elif time.monotonic() - heard > limit:
                raise TimeoutError


class _Outage(NamedTuple):
    began: float
    confirmed: float
    cause: str

    @property
    def is_too_long(self) -> bool:
        return self.confirmed - self.began > PATIENCE_SECONDS


class Server:
    def __init__(self, url: str) -> None:
        settings, self.lease = parse(url)
        self._mask = masking(settings.get(key, "") for key in ("password", "sslpassword"))
        place = ":".join(settings[key] for key in ("host", "port") if key in settings)
        self.name = f"postgresql://{place}/{settings.get('dbname', '')}"
        self._conninfo = make_conninfo("", **settings)
        self.closed = threading.Event()
        self._process = os.getpid()
        self._idle: list[Connection] = []
        self.reading = threading.Semaphore(READING_CONNECTIONS)
        self._outage: _Outage | None = None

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
            schema, log = one(
                connection,
                "SELECT to_regnamespace('refold_store')::oid, to_regclass('refold_store.log')::oid",
            )
            if log is None:
                if not create:
                    raise StoreError(f"there is no log at {self.name}")
                if schema is None:  # even with IF NOT EXISTS, it takes a right on the database
                    connection.execute("CREATE SCHEMA refold_store")
                connection.execute(files(__package__).joinpath("schema.sql").read_bytes())
                connection.execute(
                    "INSERT INTO refold_store.log (version, copying) VALUES (%s, %s)",
                    [FORMAT_VERSION, copying],
                )
            check_version(one(connection, "SELECT version FROM refold_store.log")[0], self.name)
            size, copying = one(connection, "SELECT size, copying FROM refold_store.log")
            return size, copying

    def connect(self, *, leased: bool = False) -> Connection:
        """The server ends a leased connection that stays silent, as that of a frozen host does."""
        self.check_open()
        with self.explained(None):
            connection = Connection.connect(self._conninfo, autocommit=True)
        connection.log_closed = self.closed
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
            self._close_idle()

    def patiently(self, attempt: Callable[[], _T], turn: AbstractContextManager[object]) -> _T:
        """Wait for a turn, then try until the server is back or has been away for too long.

        All calls share that deadline, so their waits do not add up. Past it, each tries once.
        """
        self.check_open()
        called, pause = time.monotonic(), 0.0
        with turn:
            outage = self._outage
            while not (outage and outage.is_too_long and outage.confirmed > called):
                self.check_open()
                try:
                    result = attempt()
                except Unreachable as error:
                    outage = self._note_outage(called, str(error))
                else:
                    self._outage = None
                    return result
                self.closed.wait(pause)
                pause = min(2 * pause + 0.01, 0.25)
        raise Unreachable(outage.cause)

    def _note_outage(self, began: float, cause: str) -> _Outage:
        self._close_idle()  # they are probably lost too
        known = self._outage
        if known and began - known.confirmed < PATIENCE_SECONDS:  # an older one may have ended
            began = min(began, known.began)
        self._outage = outage = _Outage(began, time.monotonic(), cause)
        return outage

    @contextmanager
    def explained(self, connection: Connection | None) -> Iterator[None]:
        """psycopg's errors carry their connection and its password, so none is let out."""
        try:
            yield
        except psycopg.Error as error:
            problem = " ".join(self._mask(str(error.diag.message_primary or error)).split())
            lost = connection.closed if connection else not _REFUSED_LOGIN.search(str(error))
            kind = Unreachable if lost else StoreError
            raise kind(f"cannot use the log at {self.name}: {problem}") from None

    def close(self) -> None:
        self.closed.set()
        self._close_idle()

    def _close_idle(self) -> None:
        with suppress(IndexError):
            while True:
                self._idle.pop().close()


def one(connection: Connection, query: str, *parameters: object) -> tuple[Any, ...]:
    """The row of a query that finds one in any sound log."""
    row = connection.execute(query, parameters, binary=True).fetchone()
    if row is None:
        raise DamagedLog("the log has lost its state")
    return row


def _after_fork() -> None:
    """A socket left open in the child would keep the parent's session, and so its locks, alive."""
    for connection in _connections:
        with suppress(psycopg.Error, OSError), open(os.devnull, "rb") as nothing:  # noqa: PTH123
            os.dup2(nothing.fileno(), connection.fileno(), inheritable=False)
    _connections.clear()


os.register_at_fork(after_in_child=_after_fork)
