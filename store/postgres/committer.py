"""Commits in one round trip: plan from remembered heads, which the server checks."""

from collections.abc import Callable, Collection, Iterable, Sequence
from typing import Any, Generic, TypeVar

from msgspec import Struct
from msgspec.structs import replace

from refold.store.interface import Append, Head, Held, Refusal, StoreError
from refold.store.plan import Plan
from refold.store.postgres.liveness import ROLL_CALL, Roll
from refold.store.postgres.reader import HEAD, head_from, head_row
from refold.store.postgres.server import Connection, one
from refold.store.postgres.session import FORGOTTEN, Session

REMEMBERED_HEADS = 20_000

_T = TypeVar("_T")
_COMMIT = """SELECT refold_store.commit(
    writer => %(writer)b, new_receipt => %(receipt)b,
    seen_stream => %(seen_stream)b::bytea[], seen_revision => %(seen_revision)b::int8[],
    r_stream => %(r_stream)b::bytea[], r_seq => %(r_seq)b::int8[], r_time => %(r_time)b::int8[],
    r_codec => %(r_codec)b::int8[], r_digest => %(r_digest)b::bytea[],
    r_salt => %(r_salt)b::bytea[], r_body => %(r_body)b::bytea[],
    r_previous => %(r_previous)b::int8[],
    h_stream => %(h_stream)b::bytea[], h_seq => %(h_seq)b::int8[], h_last => %(h_last)b::int8[],
    h_owner => %(h_owner)b::int8[], h_queue => %(h_queue)b::bytea[], h_wake => %(h_wake)b::int8[],
    h_poked => %(h_poked)b::bool[], h_erased => %(h_erased)b::bool[],
    v_key => %(v_key)b::bytea[], v_value => %(v_value)b::bytea[]
)"""


class _Change(Struct, Generic[_T]):
    """One commit, through all its attempts."""

    streams: Collection[bytes]
    decide: Callable[[Plan], _T]
    sent: "_Sent[_T] | None" = None
    """The last attempt, whose fate is unknown if the connection was lost."""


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
        change = _Change(streams, decide)
        base, results = self._run(change, lambda c: self._hopefully(c, change, new))
        self._held.difference_update(r.stream for r in results if isinstance(r, Held))
        return [base + result if isinstance(result, int) else result for result in results]

    def apply(self, streams: Collection[bytes], decide: Callable[[Plan], _T]) -> tuple[int, _T]:
        """Commit what `decide` plans. Returns the size of the log before it, and the decision.

        The log is locked first, so that what `decide` raises is based on true heads.
        """
        change = _Change(streams, decide)
        return self._run(change, lambda connection: self._locked(connection, change))

    def _run(
        self, change: _Change[_T], way: Callable[[Connection], tuple[int, _Sent[_T]]]
    ) -> tuple[int, _T]:
        def work(connection: Connection) -> tuple[int, _T]:
            try:
                base, sent = self._read_back(connection, change.sent) or way(connection)
            except BaseException:
                self._known.clear()  # it may hold revisions that were never committed
                raise
            self._note_claims(sent.plan.heads.values())
            return base, sent.decision

        return self._session.run(work)

    def _hopefully(
        self, connection: Connection, change: _Change[_T], new: Collection[bytes]
    ) -> tuple[int, _Sent[_T]]:
        """From remembered heads, then from fresh ones, and only then under the lock."""
        unsure = [stream for stream in change.streams if self._is_unsure(stream, new)]
        return (
            self._attempt(connection, change, unsure)
            or self._attempt(connection, change, change.streams)
            or self._locked(connection, change)
        )

    def _locked(self, connection: Connection, change: _Change[_T]) -> tuple[int, _Sent[_T]]:
        while True:  # under the lock, the first attempt succeeds
            with connection.transaction():
                connection.execute("SELECT FROM refold_store.log WHERE one FOR UPDATE")
                if done := self._attempt(connection, change, change.streams):
                    return done

    def _attempt(
        self, connection: Connection, change: _Change[_T], load: Collection[bytes]
    ) -> tuple[int, _Sent[_T]] | None:
        living = self._load(connection, load)
        before = {stream: self._recall(stream)[0] for stream in change.streams}
        plan = Plan(0, before, self._session.id, living.__contains__)
        self._receipt += 1
        change.sent = _Sent(self._receipt, plan, change.decide(plan))
        base = self._send(connection, plan)
        return None if base is None else (base, change.sent)

    def _send(self, connection: Connection, plan: Plan) -> int | None:
        revisions = {stream: self._recall(stream)[1] for stream in plan.before}
        arguments = _columns(plan) | {
            "writer": self._session.id,
            "receipt": self._receipt,
            "seen_stream": list(revisions),
            "seen_revision": list(revisions.values()),
        }
        base: int | None = connection.execute(_COMMIT, arguments, binary=True).fetchall()[0][0]
        if base is not None:
            for stream, head in plan.heads.items():
                self._known[stream] = replace(head, position=0), revisions[stream] + 1
        return base

    def _recall(self, stream: bytes) -> tuple[Head, int]:
        return self._known.get(stream) or (Head(stream), 0)

    def _is_unsure(self, stream: bytes, new: Collection[bytes]) -> bool:
        if known := self._known.get(stream):
            return known[0].owner not in (0, self._session.id)  # that owner may have died
        return stream not in new

    def _load(self, connection: Connection, streams: Collection[bytes]) -> list[int]:
        """Learn the heads of streams. If others hold any, return the writers who are alive."""
        if not streams:
            return []
        query = f"SELECT {HEAD}, revision FROM refold_store.heads WHERE stream = ANY (%b)"
        found = connection.execute(query, [list(streams)], binary=True).fetchall()
        for stream in streams:
            self._known.pop(stream, None)
        contested = False
        for *row, revision in found:
            head = head_from(row)
            self._known[head.stream] = replace(head, position=0), revision
            contested |= head.owner not in (0, self._session.id)
        return Roll.of(connection.execute(ROLL_CALL)).living if contested else []

    def _read_back(
        self, connection: Connection, sent: _Sent[_T] | None
    ) -> tuple[int, _Sent[_T]] | None:
        if sent is None:
            return None
        query = "SELECT receipt, base FROM refold_store.writers WHERE id = %s"
        found, base = one(connection, query, self._session.id)
        if found == FORGOTTEN:
            raise StoreError("the log no longer knows whether a commit that was cut off went in")
        return (base, sent) if found == sent.receipt else None

    def _note_claims(self, heads: Iterable[Head]) -> None:
        if len(self._known) > REMEMBERED_HEADS:
            self._known.clear()
        for head in heads:
            if head.owner == self._session.id:
                self._held.add(head.stream)
            elif not head.owner:
                self._held.discard(head.stream)


def _columns(plan: Plan) -> dict[str, Any]:
    records = [
        (r.stream, r.seq, r.time, r.codec, r.digest, r.salt, r.body, r.previous)
        for r in plan.records
    ]
    heads = [row[:3] + row[4:] for row in map(head_row, plan.heads.values())]  # without the hash
    return {
        **_named("r_stream r_seq r_time r_codec r_digest r_salt r_body r_previous", records),
        **_named("h_stream h_seq h_last h_owner h_queue h_wake h_poked h_erased", heads),
        **_named("v_key v_value", plan.rows.items()),
    }


def _named(columns: str, rows: Collection[Sequence[Any]]) -> dict[str, list[Any]]:
    return {name: [row[index] for row in rows] for index, name in enumerate(columns.split())}
