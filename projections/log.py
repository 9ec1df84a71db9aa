"""The log as its readers see it. Nothing here writes, and nothing needs an agent's code."""

import os
import time
from collections.abc import AsyncIterator, Callable, Iterator
from datetime import datetime
from itertools import islice
from math import inf
from typing import Any, Self, TypeVar
from uuid import UUID

from msgspec import Struct
from msgspec.structs import replace

from refold.events import codec
from refold.events.errors import InvalidInput, NotFound
from refold.events.messages import Message
from refold.events.requests import Request
from refold.events.run import CompactionStarted, Event, RunStarted, StepStarted
from refold.projections import queries
from refold.projections.arguments import check_count, check_location, check_subclass, check_type
from refold.projections.builtin import read_key
from refold.projections.cases import Cases, CaseState
from refold.projections.compaction import split, summary_request
from refold.projections.graph import ExecutionGraph, RunTelemetry, graph_of, telemetry_of
from refold.projections.keys import Case, StateKey, value_of
from refold.projections.loading import Given, Loader, Timeline, timeline_of, unfold
from refold.projections.outbox import Delivery, DeliveryStatus, find_deliveries
from refold.projections.reader import Reader, up_to
from refold.projections.reader import RunName as RunName
from refold.projections.record import ReplayRecord, record_of
from refold.projections.request import request_of
from refold.projections.results import stranded
from refold.projections.state import PendingItem, RunSummary, Status, moment
from refold.projections.threads import SLICE_SECONDS, awaitable, in_thread
from refold.projections.transcript import transcript_of
from refold.projections.turns import case_stream
from refold.store.interface import ERASURES, Record, Store
from refold.store.opening import open_store
from refold.store.verify import Verdict, verify

V = TypeVar("V")


class Entry(Struct, frozen=True):
    """An event, with its record's place in the log. Events that committed together share both."""

    position: int
    time: datetime
    stream: UUID
    event: Event


def _entries(records: list[Record]) -> Iterator[Entry]:
    for record in records:
        if record.body and record.stream != ERASURES:
            stream, when = UUID(bytes=record.stream), moment(record.time)
            for event in codec.decode(record.body):
                yield Entry(record.position, when, stream, event)


class Log:
    """Every read reflects all that was acknowledged before it, by any process."""

    def __init__(self, loader: Loader, account: str | None = None) -> None:
        self._reader, self._store = Reader(loader, account), loader.store
        self._owned: Store | None = None

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def close(self) -> None:
        """Close what `open_log` opened. A runtime's log closes with the runtime."""
        if self._owned is not None:
            self._owned.close()

    def for_account(self, account: str) -> "Log":
        """The same log, in which nothing of any other account exists."""
        if not account or self._reader.account not in (None, account):
            raise InvalidInput(f"this log cannot be read as the account {account!r}")
        return Log(self._reader.loader, account)

    def size(self) -> int:
        """The position of the last record."""
        return self._store.size()

    def run(self, run_id: RunName) -> RunSummary:
        return self._explained(self._reader.summary(run_id), {})

    def runs(
        self,
        *,
        thread: str | None = None,
        agent: str | None = None,
        status: Status | None = None,
        tool: str | None = None,
        prompt: str | tuple[str, str] | None = None,
        since: datetime | None = None,
        until: datetime | None = None,
        after: RunName | None = None,
        limit: int | None = None,
        newest_first: bool = False,
    ) -> list[RunSummary]:
        """Runs by the time they started. For the next page, pass the last run's id as `after`."""
        check_count("limit", limit)
        wanted = queries.RunFilter(
            self._reader.account, thread, agent, status, tool, prompt, since, until
        )
        last = None if after is None else self._reader.summary(after)
        found = queries.find_runs(self._store, wanted, last, newest_first)
        served: dict[str, bool] = {}
        return [self._explained(summary, served) for summary in islice(found, limit)]

    def pending(
        self, *, after: PendingItem | None = None, limit: int | None = None
    ) -> list[PendingItem]:
        """What waits for a person, oldest first, with the runs that nothing will drive."""
        check_count("limit", limit)
        check_type("after", after, PendingItem | None, "the last item of the page before")
        lost = stranded(self._reader.loader, time.time_ns() // 1000, queries.MAX_STRANDED)
        return list(
            islice(queries.find_pending(self._store, self._reader.account, lost, after), limit)
        )

    def outbox(
        self,
        *,
        status: DeliveryStatus | None = None,
        destination: str | None = None,
        after: Delivery | None = None,
        limit: int | None = None,
    ) -> list[Delivery]:
        """What tools have enqueued, oldest first."""
        check_count("limit", limit)
        check_type("after", after, Delivery | None, "the last row of the page before")
        check_type("destination", destination, str | None, "a name")
        found = find_deliveries(self._store, self._reader.account, destination, status, after)
        return list(islice(found, limit))

    def events(self, run_id: RunName) -> list[Entry]:
        known, timeline = self._reader.timeline(run_id)
        return [
            Entry(record.position, moment(record.time), known, event)
            for record, events in timeline
            for event in events
        ]

    def messages(self, run_id: RunName) -> list[Message]:
        """The run's own transcript. Compaction takes nothing from it."""
        return transcript_of(*self._reader.timeline(run_id), Given(self._reader.loader))

    def request(self, run_id: RunName, step: int, *, summary: bool = False) -> Request:
        """What the model was given in a step, counted from 0, or for the `summary` before it."""
        known, timeline = self._reader.timeline(run_id)
        for _, event, state in unfold(known, timeline, self._reader.loader):
            if type(event) is RunStarted and event.fork and step in range(event.fork.step):
                return self.request(event.fork.source, step, summary=summary)
            if summary:
                if type(event) is CompactionStarted and event.request and state.steps == step:
                    return summary_request(state, split(state.history, event.keep)[1])
            elif type(event) is StepStarted and event.step == step and state.step is not None:
                request = request_of(state, state.step)
                return replace(request, messages=list(request.messages))
        if summary:
            raise NotFound(f"run {known} has no summary before step {step!r}")
        raise NotFound(f"run {known} has no step {step!r}: it has {state.steps}, counted from 0")

    def graph(self, run_id: RunName) -> ExecutionGraph:
        """The run's steps and calls, as far as it has come."""
        return graph_of(self._reader.trace(run_id))

    def telemetry(self, run_id: RunName) -> RunTelemetry:
        return telemetry_of(self._reader.trace(run_id))

    def record(self, run_id: RunName, *, at: int | None = None) -> ReplayRecord:
        """What explains the run to an auditor: now, or just after the record at a position."""
        # The run and its outbox are several streams, and one position makes them one moment.
        at = self.size() if at is None else at

        def read(delivery: UUID) -> Timeline:
            timeline = timeline_of(self._store.read(delivery.bytes))
            # Its first record comes after the call's result in the log, but in the same commit.
            return timeline[:1] + up_to(timeline[1:], at)

        return record_of(*self._reader.timeline(run_id, at), Given(self._reader.loader), read)

    def state(self, run_id: RunName, key: type[StateKey[V, Any]], *, at: int | None = None) -> V:
        """A key's value now, or just after the record at a position."""
        check_subclass("key", key, StateKey)
        return read_key(self._reader.state(run_id, at), key)

    def case(self, kind: type[Case[V, Any]], case_id: str) -> CaseState[V]:
        check_subclass("kind", kind, Case)
        stream = case_stream(self._reader.account, kind.KEY, case_id)
        revision, trail = Cases(self._reader.loader).read(stream)
        return CaseState(value_of(kind, trail), revision)

    def follow(self, after: int = 0, *, timeout: float | None = None) -> Iterator[Entry]:
        """Every event after a position, as it commits, until `timeout` seconds bring none."""
        patience = self._patience(after, timeout)
        while records := self._records_after(after, patience):
            yield from _entries(records)
            after = records[-1].position

    async def afollow(
        self, after: int = 0, *, timeout: float | None = None
    ) -> AsyncIterator[Entry]:
        left = patience = self._patience(after, timeout)
        while left >= 0:
            began = time.monotonic()
            if records := await in_thread(self._records_after, after, min(left, SLICE_SECONDS)):
                for entry in _entries(records):
                    yield entry
                after, left = records[-1].position, patience
            else:
                left -= time.monotonic() - began

    def verify(self, *, progress: Callable[[int, int], None] | None = None) -> Verdict:
        """Check every record against its hashes, and name the first bad one."""
        self._reader.need_whole_log("verify")
        return verify(self._store, progress=progress)

    asize = awaitable(size)
    arun = awaitable(run)
    aruns = awaitable(runs)
    apending = awaitable(pending)
    aoutbox = awaitable(outbox)
    aevents = awaitable(events)
    amessages = awaitable(messages)
    arequest = awaitable(request)
    agraph = awaitable(graph)
    atelemetry = awaitable(telemetry)
    arecord = awaitable(record)
    astate = awaitable(state)
    acase = awaitable(case)
    averify = awaitable(verify)

    def _patience(self, after: int, timeout: float | None) -> float:
        self._reader.need_whole_log("follow")
        check_count("after", after)
        check_type("timeout", timeout, float | int | None, "seconds")
        return inf if timeout is None else max(timeout, 0)

    def _records_after(self, position: int, patience: float) -> list[Record]:
        deadline = time.monotonic() + patience
        while not (records := self._store.scan(position, 1024)):
            if (left := deadline - time.monotonic()) <= 0:
                break
            self._store.wait(position, min(left, 1.0))
        return records

    def _explained(self, summary: RunSummary, served: dict[str, bool]) -> RunSummary:
        if summary.status != "running":
            return summary
        if summary.agent not in served:
            served[summary.agent] = self._store.served(summary.agent)
        if served[summary.agent]:
            return summary
        return replace(summary, reason=f"blocked: no open runtime has the agent {summary.agent!r}")


def reader_of(log: Log) -> Reader:
    """The way in for refold's own modules. It is not public."""
    return log._reader


def open_log(location: str | os.PathLike[str], *, account: str | None = None) -> Log:
    """Open a log for reading. Given an account, nothing of any other account exists in it."""
    check_location(location)
    if account == "":
        raise InvalidInput("an account's name cannot be empty")
    log = Log(Loader(open_store(location, create=False)), account)
    log._owned = log._store
    return log
