"""The one connection on which a handle writes. Its advisory lock is what makes the owner alive.

So an owner that has lost its lock has lost the means to append as well. To return it must get the
lock back, and by then its old session has ended: a commit in doubt has either happened or never
will, and its receipt says which.
"""

import secrets
import threading
from collections.abc import Callable
from contextlib import suppress
from datetime import timedelta
from typing import TypeVar

from refold.store.interface import StoreError
from refold.store.postgres.server import Connection, Server

FORGOTTEN = -1
"""The receipt of a writer that was away for so long that its last one was dropped."""

_T = TypeVar("_T")


class Session:
    def __init__(self, server: Server) -> None:
        self.id = secrets.randbits(62) + 1
        self._server = server
        self._lock = threading.Lock()
        self._connection: Connection | None = None
        self._queues: set[bytes] = set()
        self._heart: threading.Thread | None = None

    def run(self, work: Callable[[Connection], _T]) -> _T:
        """One caller at a time. If the connection is lost, the work is started again."""
        self._server.check_open()
        with self._lock:
            return self._server.patiently(lambda: self._attempt(work))

    def serve(self, queue: bytes) -> None:
        def work(connection: Connection) -> None:
            self._queues.add(queue)
            connection.execute(
                "UPDATE refold.writers SET queues = %b WHERE id = %s", [list(self._queues), self.id]
            )

        self.run(work)

    def close(self) -> None:
        """The server must have been marked as closed."""
        with self._lock:
            if connection := self._connection:
                # The server takes a moment to notice a closed socket.
                with suppress(StoreError), self._server.explained(connection):
                    connection.execute("SELECT pg_advisory_unlock_all()")
                connection.close()
        if self._heart:
            self._heart.join()

    def _attempt(self, work: Callable[[Connection], _T]) -> _T:
        if self._connection is None or self._connection.closed:
            self._connection = self._connect()
        with self._server.explained(self._connection):
            return work(self._connection)

    def _connect(self) -> Connection:
        connection = self._server.connect(leased=True)
        try:
            with self._server.explained(connection):
                self._register(connection)
        except BaseException:
            connection.close()
            raise
        if self._heart is None:
            self._heart = threading.Thread(target=self._beat, name="refold-lease", daemon=True)
            self._heart.start()
        return connection

    def _register(self, connection: Connection) -> None:
        returning = self._heart is not None
        if returning:  # the server may not have noticed that our last connection is gone
            connection.execute(
                """SELECT pg_terminate_backend(pid) FROM pg_locks
                WHERE locktype = 'advisory' AND mode = 'ExclusiveLock' AND objsubid = 1
                    AND (classid::bigint << 32 | objid::bigint) = %s""",
                [self.id],
            )
        connection.execute("SELECT pg_advisory_lock(%s::bigint)", [self.id])
        connection.execute(
            """INSERT INTO refold.writers (id, lease, server_start, queues, receipt)
            VALUES (%s, %s, pg_postmaster_start_time(), %s::bytea[], %s)
            ON CONFLICT (id) DO UPDATE SET
                server_start = excluded.server_start, queues = excluded.queues,
                found_dead = NULL""",
            [
                self.id,
                timedelta(seconds=self._server.lease),
                list(self._queues),
                FORGOTTEN if returning else 0,
            ],
        )

    def _beat(self) -> None:
        while not self._server.closed.wait(self._server.lease / 5):
            with self._lock, suppress(StoreError):  # the next beat or commit tries again
                self._server.patiently(lambda: self._attempt(lambda c: c.execute("SELECT 1")))
