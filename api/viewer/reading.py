"""A run as the pages read it: checked against its hashes, and shown a part at a time."""

from collections.abc import Iterator, Sequence
from typing import Self, TypeVar

from msgspec import Struct

from refold.events.errors import NotFound, RefoldError
from refold.events.ids import RunId
from refold.projections.loading import Given, RunErased, Timeline, timeline_of
from refold.projections.log import Log, reader_of
from refold.projections.state import PendingItem, RunState, RunSummary
from refold.projections.trace import Trace, trace_of

T = TypeVar("T")


class Window(Struct, frozen=True):
    """One page of a long list. Pages count from 1."""

    number: int
    size: int
    total: int

    @classmethod
    def at(cls, number: int | None, size: int, total: int) -> Self:
        """The nearest page that exists; given no number, a page that holds everything."""
        if number is None:
            return cls(1, max(total, 1), total)
        return cls(max(1, min(number, -(-total // size))), size, total)

    @property
    def pages(self) -> int:
        return -(-self.total // self.size)

    @property
    def start(self) -> int:
        return (self.number - 1) * self.size

    @property
    def stop(self) -> int:
        return min(self.start + self.size, self.total)

    def of(self, items: Sequence[T]) -> Sequence[T]:
        return items[self.start : self.stop]


class Run(Struct, frozen=True):
    log: Log
    summary: RunSummary
    timeline: Timeline
    trace: Trace

    @property
    def id(self) -> RunId:
        return self.summary.run_id

    @property
    def state(self) -> RunState:
        return self.trace.state

    @property
    def milliseconds(self) -> float:
        return ((self.trace.ended or self.state.updated_at) - self.state.started_at) / 1000

    @property
    def reason(self) -> str:
        """Why it ended, what it waits on, or why nothing drives it."""
        return str(self.state.reason) if self.state.finished else self.summary.reason

    def relative(self, run_id: RunId) -> "Run | None":
        """Another run, unless it is erased or damaged: its own page says which."""
        try:
            return read_run(self.log, run_id)
        except RefoldError:
            return None

    def pending(self) -> Iterator[PendingItem]:
        """What it and its sub-agents wait for."""
        yield from (item.shown for item in self.state.items.values())
        for child in filter(None, map(self.relative, self.state.live_children)):
            yield from child.pending()


def read_run(log: Log, run_id: RunId) -> Run:
    try:
        summary = log.run(run_id)
    except NotFound:
        if reader_of(log).was_erased(run_id.bytes):
            raise RunErased(f"run {run_id} was erased") from None
        raise
    timeline = timeline_of(reader_of(log).loader.checked(run_id.bytes))
    return Run(log, summary, timeline, trace_of(run_id, timeline, Given(reader_of(log).loader)))


def shared_start(one: Sequence[T], other: Sequence[T]) -> int:
    """How many items two lists have in common before they part."""
    pairs = enumerate(zip(one, other, strict=False))
    return next((index for index, (a, b) in pairs if a != b), min(len(one), len(other)))
