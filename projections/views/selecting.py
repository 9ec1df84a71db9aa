"""Picking the wanted events out of records, each with the run that it belongs to."""

from collections.abc import Callable, Iterable, Iterator
from datetime import datetime
from functools import lru_cache, reduce
from operator import or_
from typing import Any

import msgspec
from msgspec import Struct

from refold.events.codec import EVENT_TYPES
from refold.events.errors import InvalidInput
from refold.events.ids import RunId
from refold.events.run import Event
from refold.events.shared import AgentDefined, CaseChanged, TurnEnded, TurnQueued
from refold.events.values import to_foreign
from refold.projections.index import decode_summary, summary_key
from refold.projections.openings import opening_of, unreadable
from refold.projections.state import micros, moment
from refold.store.interface import ERASURES, Record, Store

REMEMBERED_RUNS = 20_000

_NAME_THEIR_RUN = (TurnQueued, TurnEnded, CaseChanged)


class Origin(Struct, frozen=True, gc=False):
    """Where an event comes from."""

    run_id: RunId
    thread: str | None
    account: str | None
    agent: str
    """The agent that the run was started with."""
    position: int
    """Of its record in the log. Events that committed together share it."""
    _micros: int

    @property
    def time(self) -> datetime:
        return moment(self._micros)


class Run(Struct):
    id: RunId
    thread: str | None
    account: str | None
    agent: str
    started_at: int
    position: int = 0
    """Of its first record, if the selector came past that."""
    wanted: bool = True
    partition: bytes = b""
    """For the use of whoever is asked whether the run is wanted."""


def event_types(kinds: Iterable[type[Event]]) -> frozenset[type[Event]]:
    listed = list(kinds) if isinstance(kinds, Iterable) else []
    if not listed:
        raise InvalidInput("`events` takes a list of event types, such as [ModelReplied]")
    for kind in listed:
        if kind is AgentDefined or kind not in EVENT_TYPES.values():
            raise InvalidInput(f"{kind!r} is not one of the event types in refold.views")
    return frozenset(listed)


@lru_cache(maxsize=64)
def _decoder(kinds: frozenset[type[Event]]) -> Callable[[bytes], list[Any]]:
    """It passes over other events and builds nothing of what they hold, which is as fast as
    searching a body for one tag."""
    members = [
        kind if kind in kinds else msgspec.defstruct(tag, [], tag=tag, gc=False)
        for tag, kind in EVENT_TYPES.items()
    ]
    union = reduce(or_, members)
    return msgspec.json.Decoder(list[union], dec_hook=to_foreign).decode  # type: ignore[valid-type]


class Selector:
    def __init__(
        self, store: Store, kinds: frozenset[type[Event]], wanted: Callable[[Run], bool]
    ) -> None:
        self._store, self._kinds, self._wanted = store, kinds, wanted
        self._decode = _decoder(kinds)
        self._runs: dict[bytes, Run] = {}
        self._older_runs: dict[bytes, Run] = {}

    def select(self, records: list[Record]) -> Iterator[tuple[Run, Record, Event, int]]:
        """Each wanted event of each wanted run, with its record and its index there."""
        if len(self._runs) > REMEMBERED_RUNS:
            self._older_runs, self._runs = self._runs, {}
        known, kinds, decode = self._runs.get, self._kinds, self._decode
        for record in records:
            stream, body = record.stream, record.body
            run = known(stream)
            if run is None:
                if not body or stream == ERASURES:
                    continue
                if record.seq == 1 and b'"run_started"' in body[:32]:
                    run = self._meet(record)
            if run is not None and not (run.wanted and body):
                continue
            try:
                events = decode(body)
            except (ValueError, RecursionError) as error:
                raise unreadable(record, error) from None
            for index, event in enumerate(events):
                if type(event) in kinds:
                    owner = run or self._find(
                        event.run_id.bytes if type(event) in _NAME_THEIR_RUN else stream
                    )
                    if owner is not None and owner.wanted:
                        yield owner, record, event, index

    def _find(self, stream: bytes) -> Run | None:
        """None if the run has been erased."""
        if run := self._runs.get(stream) or self._older_runs.get(stream):
            self._runs[stream] = run
            return run
        if (row := self._store.row(summary_key(RunId(bytes=stream)))) is not None:
            s = decode_summary(row)
            return self._keep(Run(s.run_id, s.thread, s.account, s.agent, micros(s.started_at)))
        records = self._store.read(stream)
        return self._meet(records[0]) if records and records[0].body else None

    def _meet(self, first: Record) -> Run | None:
        opening = opening_of(first)
        if opening.type == "run_started":
            names = opening.thread, opening.account, opening.agent
            return self._keep(Run(RunId(bytes=first.stream), *names, first.time, first.position))
        if (
            opening.type == "delivery_queued"
            and opening.run_id
            and (run := self._find(opening.run_id.bytes))
        ):
            self._runs[first.stream] = run
            return run
        return None

    def _keep(self, run: Run) -> Run:
        run.wanted = self._wanted(run)
        self._runs[run.id.bytes] = run
        return run
