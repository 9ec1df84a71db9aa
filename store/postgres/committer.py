"""Commits in one round trip: plan from remembered heads, which the server checks."""

from collections.abc import Callable, Collection, Iterable, Sequence
from typing import Any, TypeVar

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


class Committer:
    """Its state is touched only inside `Session.run`, and so by one thread at a time."""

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
        sent: tuple[int, Plan, _T] | None = None

        def attempt(connection: Connection, load: Collection[bytes]) -> tuple[int, _T] | None:
            nonlocal sent
            live = self._load(connection, load)
            seen = {stream: self._known.get(stream) or (Head(stream), 0) for stream in streams}
            before = {stream: head for stream, (head, _) in seen.items()}
            plan = Plan(0, before, self._session.id, live.__contains__)
            decision = decide(plan)
            self._receipt += 1
            sent = self._receipt, plan, decision
            revisions = [revision for _, revision in seen.values()]
            arrays = list(seen), revisions, *_columns(plan)
            (base,) = one(connection, _COMMIT, self._session.id, self._receipt, *arrays)
            if base is None:
                return None
            for stream, head in plan.heads.items():
                self._known[stream] = replace(head, position=0), seen[stream][1] + 1
            return base, decision

        def work(connection: Connection) -> tuple[int, _T]:
            done = None
            if sent and (base := self._read_back(connection, sent[0])) is not None:
                done = base, sent[2]
            elif guess is not None:
                unsure = [stream for stream in streams if self._is_unsure(stream, guess)]
                done = attempt(connection, unsure) or attempt(connection, streams)
            while done is None:  # under the lock, the first attempt succeeds
                with connection.transaction():
                    connection.execute("SELECT FROM refold.log FOR UPDATE")
                    done = attempt(connection, streams)
            if sent:
                self._note_claims(sent[1].heads.values())
            return done

        def guarded(connection: Connection) -> tuple[int, _T]:
            try:
                return work(connection)
            except BaseException:
                self._known.clear()  # a revision noted here may never have been committed
                raise

        return self._session.run(guarded)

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
                prepare=False,  # a plan made while the table was small would scan it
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
