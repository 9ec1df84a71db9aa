"""The log as its readers see it. Nothing here writes, and nothing needs an agent's code."""

import asyncio
import os
import time
from collections.abc import Awaitable, Callable, Iterator
from datetime import datetime
from itertools import islice
from typing import Any, Concatenate, ParamSpec, Self, TypeVar
from uuid import UUID

from msgspec import Struct
from msgspec.structs import replace

from refold.events import codec
from refold.events.errors import InvalidInput, NotFound
from refold.events.ids import RunId
from refold.events.messages import Message
from refold.events.requests import Request
from refold.events.run import CompactionStarted, Event, RunStarted, StepStarted
from refold.projections import queries
from refold.projections.builtin import read_key
from refold.projections.cases import Cases, CaseState
from refold.projections.compaction import split, summary_request
from refold.projections.graph import ExecutionGraph, RunTelemetry, graph_of, telemetry_of
from refold.projections.keys import Case, StateKey, value_of
from refold.projections.loading import Given, Loader, Timeline, fold_run, timeline_of, unfold
from refold.projections.outbox import Delivery, DeliveryStatus, find_deliveries
from refold.projections.record import ReplayRecord, record_of
from refold.projections.request import request_of
from refold.projections.results import read_summary, stranded
from refold.projections.state import PendingItem, RunState, RunSummary, Status, moment
from refold.projections.trace import Trace, trace_of
from refold.projections.transcript import transcript_of
from refold.projections.turns import case_stream
from refold.store.interface import ERASURES, Store
from refold.store.opening import open_store
from refold.store.verify import Verdict, verify

V = TypeVar("V")
P = ParamSpec("P")
RunName = UUID | str


class Entry(Struct, frozen=True):
    """An event, with its record's place in the log. Events that committed together share both."""

    position: int
    time: datetime
    stream: UUID
    event: Event


def awaitable(
    method: Callable[Concatenate["Log", P], V],
) -> Callable[Concatenate["Log", P], Awaitable[V]]:
    async def in_thread(log: "Log", /, *args: P.args, **kwargs: P.kwargs) -> V:
        return await asyncio.to_thread(method, log, *args, **kwargs)

    in_thread.__doc__ = method.__doc__
    return in_thread


def _up_to(timeline: Timeline, position: int) -> Timeline:
    return [entry for entry in timeline if entry[0].position <= position]


class Log:
    """Every read reflects all that was acknowledged before it, by any process."""

    def __init__(self, loader: Loader, account: str | None = None) -> None:
        self._loader, self._store, self._account = loader, loader.store, account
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
        if not account or self._account not in (None, account):
            raise InvalidInput(f"this log cannot be read as the account {account!r}")
        return Log(self._loader, account)

    def size(self) -> int:
        """The position of the last record."""
        return self._store.size()

    def run(self, run_id: RunName) -> RunSummary:
        return self._explained(self._summary(run_id), {})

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
        wanted = queries.RunFilter(self._account, thread, agent, status, tool, prompt, since, until)
        last = None if after is None else self._summary(after)
        found = queries.find_runs(self._store, wanted, last, newest_first)
        served: dict[str, bool] = {}
        return [self._explained(summary, served) for summary in islice(found, limit)]

    def pending(
        self, *, after: PendingItem | None = None, limit: int | None = None
    ) -> list[PendingItem]:
        """What waits for a person, oldest first, with the runs that nothing will drive."""
        lost = stranded(self._loader, time.time_ns() // 1000, queries.MAX_STRANDED)
        return list(islice(queries.find_pending(self._store, self._account, lost, after), limit))

    def outbox(
        self,
        *,
        status: DeliveryStatus | None = None,
        destination: str | None = None,
        after: Delivery | None = None,
        limit: int | None = None,
    ) -> list[Delivery]:
        """What tools have enqueued, oldest first."""
        found = find_deliveries(self._store, self._account, destination, status, after)
        return list(islice(found, limit))

    def events(self, run_id: RunName) -> list[Entry]:
        known, timeline = self._timeline(run_id)
        return [
            Entry(record.position, moment(record.time), known, event)
            for record, events in timeline
            for event in events
        ]

    def messages(self, run_id: RunName) -> list[Message]:
        """The run's own transcript. Compaction takes nothing from it."""
        return transcript_of(*self._timeline(run_id), Given(self._loader))

    def request(self, run_id: RunName, step: int, *, summary: bool = False) -> Request:
        """What the model was given in a step, counted from 0, or for the `summary` before it."""
        known, timeline = self._timeline(run_id)
        for _, event, state in unfold(known, timeline, self._loader):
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
        return graph_of(self._trace(run_id))

    def telemetry(self, run_id: RunName) -> RunTelemetry:
        return telemetry_of(self._trace(run_id))

    def record(self, run_id: RunName, *, at: int | None = None) -> ReplayRecord:
        """What explains the run to an auditor: now, or just after the record at a position."""
        # The run and its outbox are several streams, and one position makes them one moment.
        at = self.size() if at is None else at

        def read(delivery: UUID) -> Timeline:
            timeline = timeline_of(self._store.read(delivery.bytes))
            # Its first record comes after the call's result in the log, but in the same commit.
            return timeline[:1] + _up_to(timeline[1:], at)

        return record_of(*self._timeline(run_id, at), Given(self._loader), read)

    def state(self, run_id: RunName, key: type[StateKey[V, Any]], *, at: int | None = None) -> V:
        """A key's value now, or just after the record at a position."""
        return read_key(self._state(run_id, self._loader, at), key)

    def case(self, kind: type[Case[V, Any]], case_id: str) -> CaseState[V]:
        stream = case_stream(self._account, kind.KEY, case_id)
        revision, trail = Cases(self._loader).read(stream)
        return CaseState(value_of(kind, trail), revision)

    def follow(self, after: int = 0, *, timeout: float | None = None) -> Iterator[Entry]:
        """Every event after a position, as it commits, until `timeout` seconds bring none."""
        self._need_whole_log("follow")
        quiet_since = time.monotonic()
        while True:
            while records := self._store.scan(after, 1024):
                for record in records:
                    if record.body and record.stream != ERASURES:
                        stream, when = UUID(bytes=record.stream), moment(record.time)
                        for event in codec.decode(record.body):
                            yield Entry(record.position, when, stream, event)
                after, quiet_since = records[-1].position, time.monotonic()
            left = 1.0 if timeout is None else quiet_since + timeout - time.monotonic()
            if left <= 0:
                return
            self._store.wait(after, left)

    def verify(self, *, progress: Callable[[int, int], None] | None = None) -> Verdict:
        """Check every record against its hashes, and name the first bad one."""
        self._need_whole_log("verify")
        return verify(self._store, progress=progress)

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

    def _need_whole_log(self, action: str) -> None:
        if self._account is not None:
            raise InvalidInput(f"{action} covers all accounts, so it needs the whole log")

    def _summary(self, run_id: RunName) -> RunSummary:
        return read_summary(self._store, RunId.of(run_id, self._account), self._account)

    def _explained(self, summary: RunSummary, served: dict[str, bool]) -> RunSummary:
        if summary.status != "running":
            return summary
        if summary.agent not in served:
            served[summary.agent] = self._store.served(summary.agent)
        if served[summary.agent]:
            return summary
        return replace(summary, reason=f"blocked: no open runtime has the agent {summary.agent!r}")

    def _timeline(self, run_id: RunName, at: int | None = None) -> tuple[RunId, Timeline]:
        known = RunId.of(run_id, self._account)
        if self._account is not None:
            self._summary(known)
        timeline = timeline_of(self._store.read(known.bytes))
        if not timeline or timeline[0][1][0].tag != "run_started":
            raise NotFound(f"there is no run {known}")
        if at is not None:
            if at < timeline[0][0].position:
                raise NotFound(f"run {known} starts at position {timeline[0][0].position}")
            timeline = _up_to(timeline, at)
        return known, timeline

    def _trace(self, run_id: RunName) -> Trace:
        return trace_of(*self._timeline(run_id), Given(self._loader))

    def _state(self, run_id: RunName, sources: Given | Loader, at: int | None = None) -> RunState:
        return fold_run(*self._timeline(run_id, at), sources)


def open_log(location: str | os.PathLike[str], *, account: str | None = None) -> Log:
    """Open a log for reading. Given an account, nothing of any other account exists in it."""
    if account == "":
        raise InvalidInput("an account's name cannot be empty")
    log = Log(Loader(open_store(location, create=False)), account)
    log._owned = log._store
    return log
