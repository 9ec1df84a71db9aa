"""What the built-in views should hold for one stream, and which stream a row of theirs is for."""

from uuid import UUID

from refold.events.ids import RunId
from refold.events.outbox import DeliveryQueued, delivery_id
from refold.events.run import RunStarted
from refold.events.shared import TurnEnded, TurnQueued
from refold.projections.index import Rows, run_rows
from refold.projections.loading import Given, Loader, Timeline, fold_run, timeline_of
from refold.projections.outbox import delivery_rows, fold_deliveries, outbox_queue
from refold.projections.results import STUCK
from refold.projections.state import RunState
from refold.projections.turns import turn_rows
from refold.store.interface import Head

TABLES = (b"l", b"p", b"q", b"r", b"t")
_STAMPED = 1 + 8 + 8


class Derived:
    """The rows and the wake that follow from a stream as far as it has been read."""

    def __init__(self, loader: Loader, stream: bytes) -> None:
        self.stream, self.seq = stream, 0
        self.bytes_read = 0
        self.view: str | None = None
        self.rows: Rows = {}
        self.wake: tuple[str, int] | None = None
        self._loader = loader
        self._queue: str | None = None
        self._time = 0
        self._run: RunState | None = None
        self._delivery: Timeline = []

    def read_on(self) -> None:
        if not (records := self._loader.checked(self.stream, self.seq)):
            return
        self.seq, self._time = records[-1].seq, records[-1].time
        self.bytes_read += sum(len(record.body) for record in records)
        if not records[0].body:
            self.rows, self.wake = {}, None
            return
        timeline = timeline_of(records)
        first = timeline[0][1][0]
        if self._run or isinstance(first, RunStarted):
            self._fold_run(timeline)
        elif self._delivery or isinstance(first, DeliveryQueued):
            self._fold_delivery(timeline)
        elif isinstance(first, TurnQueued | TurnEnded):
            self._fold_queue(timeline)

    def misses(self, head: Head, now: int) -> bool:
        """Whether a head's wake is wrong. One that is early or needless, in the stream's own
        queue, is not: guests leave those, and whoever is woken puts them right."""
        if head.wake is None:
            return self.wake is not None
        queue, time = head.wake
        if queue != self._queue:
            return queue != STUCK
        return self.wake is not None and time > max(self.wake[1], self._time, now)

    def _fold_run(self, timeline: Timeline) -> None:
        state = fold_run(RunId(bytes=self.stream), timeline, Given(self._loader), self._run)
        self.view, self._run, self._queue = "runs", state, state.start.agent
        self.rows = run_rows(state)
        self.wake = None if state.wake_time is None else (self._queue, state.wake_time)

    def _fold_delivery(self, timeline: Timeline) -> None:
        self._delivery += timeline
        row = fold_deliveries(self._delivery)
        self.view, self._queue = "outbox", outbox_queue(row.destination)
        self.rows, self.wake = delivery_rows(row), row.wake

    def _fold_queue(self, timeline: Timeline) -> None:
        self.view = "queues"
        for record, events in timeline:
            for event in events:
                if isinstance(event, TurnQueued | TurnEnded):
                    for key, value in turn_rows(self.stream, record.seq, event).items():
                        if value is None:
                            self.rows.pop(key, None)
                        else:
                            self.rows[key] = value


def stream_of(key: bytes) -> bytes:
    """The stream that a row's key names. If it names none, one that does not exist."""
    if key[:1] == b"p":
        try:
            run, _, item = key[_STAMPED:].decode().partition(":")
            numbers = [int(number) for number in item.split(".")]
            return (delivery_id(RunId(run), *numbers[:3]) if numbers[2:] else UUID(run)).bytes
        except ValueError:
            return bytes(16)
    return (key[-16:] if key[:1] == b"l" else key[1:17]).ljust(16, b"\0")
