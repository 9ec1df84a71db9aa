"""The one connection on which a handle writes. It holds the writer's advisory lock.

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
from refold.store.postgres.liveness import ROLL_CALL, Roll, make_mark, remove_mark, unlink_mark
from refold.store.postgres.server import CLOSING_SECONDS, Connection, Server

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
        self._mark: str | None = None

    def run(self, work: Callable[[Connection], _T]) -> _T:
        """One caller at a time. If the connection is lost, the work is started again."""
        return self._server.patiently(lambda: self._attempt(work), self._lock)

    def serve(self, queue: bytes) -> None:
        def work(connection: Connection) -> None:
            self._queues.add(queue)
            connection.execute(
                "UPDATE refold_store.writers SET queues = %b WHERE id = %s",
                [list(self._queues), self.id],
            )

        self.run(work)

    def close(self) -> None:
        """The server must have been marked as closed. If it is away, the lease ends this writer."""
        if self._lock.acquire(timeout=CLOSING_SECONDS):
            try:
                self._end()
            finally:
                self._lock.release()
            if self._heart:
                self._heart.join(CLOSING_SECONDS)

    def _end(self) -> None:
        if connection := self._connection:
            with suppress(StoreError), self._server.explained(connection):
                connection.execute("SELECT refold_store.end_writers(%s::bigint[])", [[self.id]])
            connection.close()
        remove_mark(self.id)

    def _attempt(self, work: Callable[[Connection], _T]) -> _T:
        try:
            if self._connection is None or self._connection.closed:
                self._connection = self._connect()
            with self._server.explained(self._connection):
                return work(self._connection)
        finally:
            if self._server.closed.is_set():  # `close` may have stopped waiting for us
                self._end()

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
        if returning:
            # What kept us away may have kept the others away, so their leases start again.
            connection.execute(
                """UPDATE refold_store.writers SET heard = now() WHERE id IN (
                    SELECT id FROM refold_store.writers WHERE ended IS NULL
                        AND heard + lease > (SELECT heard FROM refold_store.writers WHERE id = %s)
                    FOR UPDATE SKIP LOCKED
                )""",
                [self.id],
            )
        self._mark = self._mark or make_mark(self.id)
        connection.execute(
            """INSERT INTO refold_store.writers (id, lease, mark, queues, receipt)
            VALUES (%s, %s, %s, %s::bytea[], %s)
            ON CONFLICT (id) DO UPDATE SET heard = now(), queues = excluded.queues, ended = NULL""",
            [
                self.id,
                timedelta(seconds=self._server.lease),
                self._mark,
                list(self._queues),
                FORGOTTEN if returning else 0,
            ],
        )

    def _beat(self) -> None:
        while not self._server.closed.wait(self._server.lease / 5):
            with suppress(StoreError):  # the next beat or commit tries again
                self.run(self._renew)

    def _renew(self, connection: Connection) -> None:
        connection.execute("UPDATE refold_store.writers SET heard = now() WHERE id = %s", [self.id])
        roll = Roll.of(connection.execute(ROLL_CALL))
        if dead := [writer for writer in roll.dead if writer != self.id]:
            connection.execute("SELECT refold_store.end_writers(%s::bigint[])", [dead])
            for writer in dead:
                unlink_mark(writer)
