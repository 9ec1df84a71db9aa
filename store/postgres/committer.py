"""Commits in one round trip: plan from remembered heads, which the server checks."""

from collections.abc import Callable, Collection, Iterable, Sequence
from typing import Any, Generic, TypeVar

from msgspec import Struct
from msgspec.structs import replace

from refold.store.interface import Append, Head, Held, Refusal, StoreError
from refold.store.plan import Plan
from refold.store.postgres.reader import HEAD, head_from, head_row
from refold.store.postgres.server import Connection, one
from refold.store.postgres.session import FORGOTTEN, Session

REMEMBERED_HEADS = 20_000

_T = TypeVar("_T")
_COMMIT = """SELECT refold.commit(
    %b, %b, %b::bytea[], %b::int8[],
    %b::bytea[], %b::int8[], %b::int8[], %b::int8[],
    %b::bytea[], %b::bytea[], %b::bytea[], %b::int8[],
    %b::bytea[], %b::int8[], %b::int8[], %b::int8[],
    %b::bytea[], %b::int8[], %b::bool[], %b::bool[],
    %b::bytea[], %b::bytea[]
)"""


class _Sent(Struct, Generic[_T]):
    receipt: int
    plan: Plan
    decision: _T


class Committer:
    def __init__(self, session: Session) -> None:
        self._session = session
        self._receipt = 0
        self._known: dict[bytes, tuple[Head, int]] = {}
        """Heads and their revisions. Positions are left out: a plan counts its own from 1."""
        self._held: set[bytes] = set()

    def commit(self, batches: Sequence[Sequence[Append]]) -> list[int | Refusal]:
        def decide(plan: Plan) -> list[int | Refusal]:
            owner = self._session.id
            plan.lost = {s for s in streams & self._held if plan.before[s].owner != owner}
            return plan.add(batches)

        streams = {append.stream for batch in batches for append in batch}
        new = {append.stream for batch in batches for append in batch if append.expected == 0}
        base, results = self.apply(streams, decide, guess=new)
        self._held.difference_update(r.stream for r in results if isinstance(r, Held))
        return [base + result if isinstance(result, int) else result for result in results]

    def apply(
        self,
        streams: Collection[bytes],
        decide: Callable[[Plan], _T],
        guess: Collection[bytes] | None = None,
    ) -> tuple[int, _T]:
        """Commit what `decide` plans. Returns the size of the log before it, and the decision.

        Unless `guess` names the streams that are probably new, this locks the log first, so that
        what `decide` raises is based on true heads.
        """
        sent: list[_Sent[_T]] = []

        def work(connection: Connection) -> tuple[int, _T]:
            try:
                base = self._read_back(connection, sent[-1].receipt) if sent else None
                if base is None and guess is not None:
                    base = attempt(connection, [s for s in streams if self._is_unsure(s, guess)])
                    if base is None:
                        base = attempt(connection, streams)
                while base is None:  # under the lock, the first attempt succeeds
                    with connection.transaction():
                        connection.execute("SELECT FROM refold.log WHERE one FOR UPDATE")
                        base = attempt(connection, streams)
            except BaseException:
                self._known.clear()  # it may hold revisions that were never committed
                raise
            self._note_claims(sent[-1].plan.heads.values())
            return base, sent[-1].decision

        def attempt(connection: Connection, load: Collection[bytes]) -> int | None:
            live = self._load(connection, load)
            before = {stream: self._recall(stream)[0] for stream in streams}
            plan = Plan(0, before, self._session.id, live.__contains__)
            self._receipt += 1
            sent[:] = [_Sent(self._receipt, plan, decide(plan))]
            return self._send(connection, plan)

        return self._session.run(work)

    def _send(self, connection: Connection, plan: Plan) -> int | None:
        revisions = {stream: self._recall(stream)[1] for stream in plan.before}
        arrays = list(revisions), list(revisions.values()), *_columns(plan)
        base: int | None = one(connection, _COMMIT, self._session.id, self._receipt, *arrays)[0]
        if base is not None:
            for stream, head in plan.heads.items():
                self._known[stream] = replace(head, position=0), revisions[stream] + 1
        return base

    def _recall(self, stream: bytes) -> tuple[Head, int]:
        return self._known.get(stream) or (Head(stream), 0)

    def _is_unsure(self, stream: bytes, guess: Collection[bytes]) -> bool:
        if known := self._known.get(stream):
            return known[0].owner not in (0, self._session.id)  # that owner may have died
        return stream not in guess

    def _load(self, connection: Connection, streams: Collection[bytes]) -> set[int]:
        """Learn the heads of streams, and return those of their owners who are alive."""
        live = set()
        if streams:
            found = connection.execute(
                f"""SELECT {HEAD}, revision,
                    (SELECT refold.alive(w) FROM refold.writers w WHERE id = owner)
                FROM refold.heads WHERE stream = ANY (%b)""",
                [list(streams)],
                binary=True,
            )
            for stream in streams:
                self._known.pop(stream, None)
            for *row, revision, alive in found.fetchall():
                head = head_from(row)
                self._known[head.stream] = replace(head, position=0), revision
                if alive:
                    live.add(head.owner)
        return live

    def _read_back(self, connection: Connection, receipt: int) -> int | None:
        query = "SELECT receipt, base FROM refold.writers WHERE id = %s"
        found, base = one(connection, query, self._session.id)
        if found == FORGOTTEN:
            raise StoreError("the log no longer knows whether a commit that was cut off went in")
        return int(base) if found == receipt else None

    def _note_claims(self, heads: Iterable[Head]) -> None:
        if len(self._known) > REMEMBERED_HEADS:
            self._known.clear()
        for head in heads:
            if head.owner == self._session.id:
                self._held.add(head.stream)
            elif not head.owner:
                self._held.discard(head.stream)


def _columns(plan: Plan) -> list[list[Any]]:
    records = [
        (r.stream, r.seq, r.time, r.codec, r.digest, r.salt, r.body, r.previous)
        for r in plan.records
    ]
    heads = [row[:3] + row[4:] for row in map(head_row, plan.heads.values())]  # without the hash
    return [
        *_transposed(records, 8),
        *_transposed(heads, 8),
        list(plan.rows),
        list(plan.rows.values()),
    ]


def _transposed(rows: Sequence[Sequence[Any]], width: int) -> list[list[Any]]:
    return [[row[column] for row in rows] for column in range(width)]
