"""A log in PostgreSQL that is being filled by a copy."""

from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager

from msgspec.structs import astuple

from refold.store.guards import check_continues, check_target
from refold.store.interface import Head, Record
from refold.store.postgres.reader import HEAD, RECORD, Reader, Row, head_row
from refold.store.postgres.server import Connection, Server, one


class PostgresTarget(Reader):
    """Implements `Target`, where its methods are described."""

    def __init__(self, url: str) -> None:
        super().__init__(Server(url))
        try:
            check_target(*self._server.open_log(create=True, copying=True), self._server.name)
            with self._transaction() as connection:
                connection.execute("UPDATE refold_store.log SET copying = true")
        except BaseException:
            self.close()
            raise

    def add_records(self, records: Sequence[Record]) -> None:
        with self._transaction() as connection:
            check_continues(
                one(connection, "SELECT size FROM refold_store.log FOR UPDATE")[0], records
            )
            types = "int8 bytea int8 int8 int2 bytea bytea bytea bytea int8"
            _load(connection, f"records ({RECORD})", types, map(astuple, records))
            connection.execute("UPDATE refold_store.log SET size = %s", [records[-1].position])

    def clear(self) -> None:
        with self._transaction() as connection:
            connection.execute("TRUNCATE refold_store.heads, refold_store.rows")

    def add_heads(self, heads: Sequence[Head]) -> None:
        with self._transaction() as connection:
            types = "bytea int8 int8 bytea int8 bytea int8 bool bool"
            _load(connection, f"heads ({HEAD})", types, map(head_row, heads))
            connection.execute(
                "UPDATE refold_store.records SET salt = '', body = ''"
                " WHERE stream = ANY (%s::bytea[]) AND body <> ''",
                [[head.stream for head in heads if head.erased]],
            )

    def add_rows(self, rows: Sequence[tuple[bytes, bytes]]) -> None:
        with self._transaction() as connection:
            _load(connection, "rows", "bytea bytea", rows)

    def finish(self, restored_at: int | None) -> None:
        with self._transaction() as connection:
            connection.execute(
                "ANALYZE refold_store.records, refold_store.heads, refold_store.rows"
            )
            connection.execute(
                "UPDATE refold_store.log SET copying = false, restored_at = %s", [restored_at]
            )

    def close(self) -> None:
        self._server.close()

    @contextmanager
    def _transaction(self) -> Iterator[Connection]:
        with self._server.borrowed() as connection, connection.transaction():
            yield connection


def _load(connection: Connection, table: str, types: str, rows: Iterable[Row]) -> None:
    with connection.cursor().copy(f"COPY refold_store.{table} FROM STDIN (FORMAT binary)") as copy:
        copy.set_types(types.split())
        for row in rows:
            copy.write_row(row)
