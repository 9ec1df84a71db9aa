"""Reading records, heads and rows of a log in PostgreSQL."""

from collections.abc import Collection, Sequence
from itertools import takewhile
from typing import Any

from refold.store.interface import SCAN_BYTES, DamagedLog, Head, Link, Record
from refold.store.paging import missing
from refold.store.postgres.server import Connection, Server

RECORD = "position, stream, seq, time, codec, digest, hash, salt, body, previous"
HEAD = "stream, seq, position, hash, owner, queue, wake, poked, erased"

Row = tuple[Any, ...]


class Reader:
    """Implements `Snapshot`, though each call reads the log as it then is."""

    def __init__(self, server: Server) -> None:
        self._server = server

    def size(self) -> int:
        return int(self._state()[0])

    def restored_at(self) -> int | None:
        restored_at: int | None = self._state()[1]
        return restored_at

    def scan(self, after: int, limit: int) -> list[Record]:
        found = self._query(
            f"""SELECT size, {RECORD} FROM refold_store.log LEFT JOIN LATERAL (
                SELECT *, sum(length(body)) OVER (ORDER BY position) - length(body) AS passed
                FROM refold_store.records WHERE position > %s AND position <= least(%s, size)
            ) r ON passed < {SCAN_BYTES} ORDER BY position""",
            after,
            after + limit,
        )
        in_place = takewhile(lambda pair: pair[0] == pair[1][1], enumerate(found, after + 1))
        records = [Record(*row[1:]) for _, row in in_place]
        if not records and limit > 0 and (not found or found[0][0] > after):
            raise missing(after + 1)
        return records

    def links(self, positions: Collection[int]) -> dict[int, Link]:
        if not positions:
            return {}
        found = self._query(
            "SELECT position, stream, seq, hash FROM refold_store.records"
            " WHERE position = ANY (%b::bigint[])",
            list(positions),
        )
        links = {row[0]: Link(*row) for row in found}
        if absent := set(positions) - links.keys():
            raise missing(min(absent))
        return links

    def heads(self, after: bytes, limit: int) -> list[Head]:
        found = self._query(
            f"""SELECT {HEAD} FROM refold_store.heads
            WHERE stream > %s AND (seq <> 0 OR owner <> 0 OR wake IS NOT NULL OR erased)
            ORDER BY stream LIMIT %s""",
            after,
            limit,
        )
        return [head_from(row) for row in found]

    def rows(
        self, start: bytes, stop: bytes, limit: int, *, reverse: bool = False
    ) -> list[tuple[bytes, bytes]]:
        return self._query(
            "SELECT key, value FROM refold_store.rows WHERE key >= %s AND key < %s"
            f" ORDER BY key {'DESC' if reverse else 'ASC'} LIMIT %s",
            start,
            stop,
            limit,
        )

    def _state(self) -> Row:
        for row in self._query("SELECT size, restored_at FROM refold_store.log"):
            return row
        raise DamagedLog("the log has lost its state")

    def _query(self, query: str, *parameters: object) -> list[Row]:
        """It is repeated if the connection is lost."""

        def attempt() -> list[Row]:
            with self._server.borrowed() as connection:
                return connection.execute(query, parameters, binary=True).fetchall()

        return self._server.patiently(attempt, self._server.reading)


class PinnedReader(Reader):
    def __init__(self, server: Server, connection: Connection) -> None:
        super().__init__(server)
        self._connection = connection
        with server.explained(connection):
            connection.execute("BEGIN ISOLATION LEVEL REPEATABLE READ READ ONLY; SELECT 1")

    def _query(self, query: str, *parameters: object) -> list[Row]:
        with self._server.explained(self._connection):
            return self._connection.execute(query, parameters, binary=True).fetchall()


def head_from(row: Sequence[Any]) -> Head:
    stream, seq, position, last_hash, owner, queue, time, poked, erased = row
    wake = None if queue is None else (queue.decode(errors="replace"), time)
    return Head(stream, seq, position, last_hash, owner, wake, poked, erased)


def head_row(head: Head) -> Row:
    queue, time = (head.wake[0].encode(), head.wake[1]) if head.wake else (None, None)
    return (
        head.stream, head.seq, head.position, head.hash, head.owner,
        queue, time, head.poked, head.erased,
    )  # fmt: skip
