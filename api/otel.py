"""OpenTelemetry spans for runs, model calls and tools. Needs the `otel` extra."""

import asyncio
from collections import OrderedDict
from collections.abc import Iterator, Sequence
from contextvars import copy_context
from heapq import merge
from uuid import UUID

from refold.events import run as ev
from refold.events.errors import MissingExtra
from refold.events.ids import RunId
from refold.projections.loading import fold_run
from refold.projections.log import Log, reader_of
from refold.projections.state import RunState

try:
    from opentelemetry import context, trace
except ImportError:
    raise MissingExtra("otel") from None

from refold.actors.spans import Stretch

__all__ = ["Tracing"]

REMEMBERED_RUNS = 16_384
LINGER_SECONDS = 2.0
"""How long a run's spans stay open for a sub-agent that is not running in this process."""

_Record = tuple[int, RunState, list[ev.Event], int]


class Tracing:
    """Give it to `Runtime(observers=[...])`, or `export` runs from a log.

    Prompts, messages, arguments, results and error messages are left out unless `content` is set.
    """

    def __init__(
        self, tracer_provider: trace.TracerProvider | None = None, *, content: bool = False
    ) -> None:
        self._provider, self._content = tracer_provider, content
        self._tracer = trace.get_tracer("refold", tracer_provider=tracer_provider)
        self._stretches: dict[RunId, Stretch] = {}
        self._parked: dict[RunId, asyncio.TimerHandle | None] = {}
        """Runs whose spans stay open while they wait for their sub-agents."""
        self._homes: OrderedDict[RunId, trace.SpanContext] = OrderedDict()
        """What an unfinished run's next span goes under: its call, or its own first span."""

    def export(self, log: Log, run_id: UUID | str) -> None:
        """Make the spans of a run and its sub-agents, with the times that the log recorded."""
        past = Tracing(self._provider, content=self._content)
        for _, state, events, time in _records(log, run_id):
            # Following a run sets the current span, which is not to outlive this call.
            copy_context().run(past.committed, state, events, time)
        for unfinished in reversed(list(past._stretches)):
            past._rest(unfinished)

    # The runtime calls the next three.

    def committed(self, state: RunState, events: Sequence[ev.Event], time: int) -> None:
        run_id, kinds = state.id, set(map(type, events))
        if ev.RunResumed in kinds or (ev.RunStarted in kinds and state.start.parent is None):
            self._take_up(state, time)
        if stretch := self._stretches.get(run_id):
            stretch.record(state, events, time)
            for event in events:
                if type(event) is ev.ChildStarted and event.run_id in stretch.open:
                    self._remember(event.run_id, stretch.open[event.run_id])
            if state.finished:
                self._stretches.pop(run_id).end()
                if stretch.parent is not None and (above := self._stretches.get(stretch.parent)):
                    above.child_finished(run_id, state.status, time)
            elif ev.RunWaiting in kinds and state.waiting_on in ("sub_agent", "awaiting_tasks"):
                self._parked[run_id] = None
            elif not kinds.isdisjoint((ev.RunWaiting, ev.RunPaused)):
                self._rest(run_id)
        if state.finished:
            self._homes.pop(run_id, None)

    def entering(self, run_id: RunId, step: int, call: int | None) -> None:
        if (stretch := self._stretches.get(run_id)) and call in stretch.open:
            _make_current(stretch.open[call])

    def left(self, run_id: RunId) -> None:
        if run_id not in self._parked:
            self._rest(run_id)
        elif self._parked[run_id] is None:
            self._linger(run_id)

    def _take_up(self, state: RunState, time: int) -> None:
        run_id = state.id
        if not self._unpark(run_id):
            if earlier := self._stretches.pop(run_id, None):
                earlier.end()
            home = self._homes.get(run_id)
            parent = trace.set_span_in_context(trace.NonRecordingSpan(home)) if home else None
            self._stretches[run_id] = Stretch(self._tracer, self._content, state, time, parent)
            if home is None:
                self._remember(run_id, self._stretches[run_id].span)
        _make_current(self._stretches[run_id].span)

    def _remember(self, run_id: RunId, span: trace.Span) -> None:
        self._homes[run_id] = span.get_span_context()
        if len(self._homes) > REMEMBERED_RUNS:
            self._homes.popitem(last=False)

    def _rest(self, run_id: RunId) -> None:
        """End a run's spans, and those of the runs that were only waiting for it."""
        self._unpark(run_id)
        if stretch := self._stretches.pop(run_id, None):
            stretch.end()
            if stretch.parent is not None and stretch.parent in self._parked:
                self._stretches[stretch.parent].time = stretch.time
                self._rest(stretch.parent)

    def _unpark(self, run_id: RunId) -> bool:
        parked = run_id in self._parked
        if timer := self._parked.pop(run_id, None):
            timer.cancel()
        return parked

    def _linger(self, run_id: RunId) -> None:
        """Another process may take the sub-agents, and then the run, and say nothing here."""

        def look() -> None:
            if any(part in self._stretches for part in self._stretches[run_id].open):
                self._linger(run_id)
            else:
                self._rest(run_id)

        self._parked[run_id] = asyncio.get_running_loop().call_later(LINGER_SECONDS, look)


def _make_current(span: trace.Span) -> None:
    """For the rest of the present task, whose context variables are its own."""
    context.attach(trace.set_span_in_context(span))


def _records(log: Log, name: UUID | str) -> Iterator[_Record]:
    """The records of a run and its descendants in the log's order, each with the state after it."""
    run_id, timeline = reader_of(log).timeline(name)

    def own() -> Iterator[_Record]:
        state = None
        for record, events in timeline:
            state = fold_run(run_id, [(record, events)], reader_of(log).loader, state)
            yield record.position, state, events, record.time

    children = (e.run_id for _, events in timeline for e in events if type(e) is ev.ChildStarted)
    return merge(own(), *(_records(log, child) for child in children), key=lambda each: each[0])
