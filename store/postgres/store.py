"""One handle on a log in PostgreSQL."""

import time
from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import closing, contextmanager, nullcontext

from refold.store.guards import check_finished
from refold.store.hashes import broken_chain
from refold.store.interface import ERASURES, Append, Record, Refusal, Snapshot
from refold.store.plan import Plan, queue_bytes
from refold.store.postgres.committer import Committer
from refold.store.postgres.listener import Listener
from refold.store.postgres.liveness import ROLL_CALL, Roll
from refold.store.postgres.reader import RECORD, PinnedReader, Reader
from refold.store.postgres.server import Server
from refold.store.postgres.session import Session

POLL_SECONDS = 1.0
"""How soon `wait` notices a commit whose notification was lost."""

# Streams of the dead, which stay theirs until some writer records the death.
_ORPHANS = "refold_store.heads WHERE owner <> 0 AND owner = ANY (%s::bigint[])"


class PostgresStore(Reader):
    """Implements `Store`, where its methods are described."""

    local = False

    def __init__(self, url: str, *, create: bool) -> None:
        super().__init__(Server(url))
        self._session = Session(self._server)
        self._committer = Committer(self._session)
        self._listener = Listener(self._server)
        try:
            _, copying = self._server.open_log(create=create)
            check_finished(copying, self._server.name)
        except BaseException:
            self.close()
            raise

    def commit(self, batches: Sequence[Sequence[Append]]) -> list[int | Refusal]:
        return self._committer.commit(batches)

    def erase(
        self,
        streams: Mapping[bytes, int],
        time: int,
        rows: Mapping[bytes, bytes | None] | None = None,
        batch: Sequence[Append] = (),
    ) -> int:
        def decide(plan: Plan) -> int:
            plan.erase(streams, time, rows, batch)
            return plan.size

        touched = {*streams, ERASURES, *(append.stream for append in batch)}
        return sum(self._committer.apply(touched, decide))

    def head(self, stream: bytes) -> int:
        found = self._query("SELECT seq FROM refold_store.heads WHERE stream = %s", stream)
        return int(found[0][0]) if found else 0

    def read(self, stream: bytes, after: int = 0) -> list[Record]:
        after = max(after, 0)
        found = self._query(
            f"""SELECT last, {RECORD} FROM
            coalesce((SELECT seq FROM refold_store.heads WHERE stream = %s), 0) last
            LEFT JOIN refold_store.records ON stream = %s AND seq > %s ORDER BY seq""",
            stream,
            stream,
            after,
        )
        records = [Record(*row[1:]) for row in found if row[1] is not None]
        for seq, record in enumerate(records, after + 1):
            if record.seq != seq:
                raise broken_chain(stream, seq)
        if len(records) != max(found[0][0] - after, 0):
            raise broken_chain(stream, after + len(records) + 1)
        return records

    def wait(self, after: int, timeout: float) -> int:
        deadline = time.monotonic() + timeout
        while True:
            heard = self._listener.count
            size, left = self.size(), deadline - time.monotonic()
            if size > after or left <= 0:
                return size
            self._listener.wait(heard, min(left, POLL_SECONDS))

    def row(self, key: bytes) -> bytes | None:
        found = self._query("SELECT value FROM refold_store.rows WHERE key = %s", key)
        return found[0][0] if found else None

    def serve(self, queue: str) -> None:
        self._session.serve(queue_bytes(queue))

    def served(self, queue: str) -> bool:
        return bool(self._roll("%s = ANY (queues)", queue_bytes(queue)).living)

    def busy(self) -> bool:
        holds = "EXISTS (SELECT FROM refold_store.heads WHERE owner <> 0 AND owner = id)"
        return bool(self._roll(f"queues <> '{{}}' OR {holds}").living)

    def queues(self) -> list[str]:
        # From each queue to the next, skipping its streams.
        following = "SELECT queue FROM refold_store.heads WHERE owner = 0 AND wake IS NOT NULL"
        found = self._query(
            f"""WITH RECURSIVE found (name) AS (
                ({following} ORDER BY queue LIMIT 1) UNION ALL
                SELECT ({following} AND queue > name ORDER BY queue LIMIT 1)
                FROM found WHERE name IS NOT NULL
            ) SELECT name FROM found WHERE name IS NOT NULL
            UNION SELECT queue FROM {_ORPHANS} AND wake IS NOT NULL ORDER BY 1""",
            self._dead(),
        )
        return [name.decode(errors="replace") for (name,) in found]

    def due(self, queues: Collection[str], now: int, limit: int) -> list[tuple[str, bytes]]:
        names, now = [queue_bytes(queue) for queue in set(queues)], min(now, 2**63 - 1)
        found = self._query(
            f"""SELECT name, stream FROM (
                SELECT queue AS name, wake, stream FROM {_ORPHANS}
                    AND queue = ANY (%s::bytea[]) AND wake <= %s
                UNION ALL SELECT * FROM unnest(%s::bytea[]) name, LATERAL (
                    SELECT wake, stream FROM refold_store.heads
                    WHERE owner = 0 AND queue = name AND wake <= %s
                    ORDER BY wake, stream LIMIT %s
                ) unheld
            ) due ORDER BY wake, name, stream LIMIT %s""",
            *(self._dead(), names, now),
            *(names, now, limit),
            limit,
        )
        return [(name.decode(), stream) for name, stream in found]

    def poked(self) -> list[bytes]:
        found = self._query(
            "SELECT stream FROM refold_store.heads WHERE owner <> 0 AND owner = %s AND poked",
            self._session.id,
        )
        return [stream for (stream,) in found]

    @contextmanager
    def snapshot(self) -> Iterator[Snapshot]:
        with closing(self._server.patiently(self._server.connect, nullcontext())) as connection:
            yield PinnedReader(self._server, connection)

    def close(self) -> None:
        if not self._server.inherited:  # otherwise it is the parent's to close
            self._server.close()
            self._session.close()
            self._listener.ring()

    def _roll(self, condition: str, *parameters: object) -> Roll:
        return Roll.of(self._query(f"{ROLL_CALL} AND ({condition})", *parameters))

    def _dead(self) -> list[int]:
        return self._roll("id <> %s", self._session.id).dead
