"""Reading streams from a store and folding them into states."""

import re
from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from itertools import pairwise

from refold.events import codec
from refold.events.errors import InvalidInput, NotFound
from refold.events.ids import RunId
from refold.events.run import Compacted, Event, RunStarted, StepStarted, TurnBegan
from refold.events.shared import AgentDefined
from refold.projections.fold import Sources, begin, fold
from refold.projections.history import History
from refold.projections.keys import Trail
from refold.projections.state import Recorded, RunState
from refold.store.hashes import check_stream, describe, flaw
from refold.store.interface import DamagedLog, Record, Store

Heritage = tuple[History, dict[str, Trail]]
Timeline = list[tuple[Record, list[Event]]]


class RunErased(NotFound):
    """The run was in this log, and its content has been erased."""


def timeline_of(records: Sequence[Record]) -> Timeline:
    if records and not records[0].body:
        raise RunErased(f"run {RunId(bytes=records[0].stream)} was erased")
    return [(record, codec.decode(record.body)) for record in records]


def is_erased(store: Store, stream: bytes) -> bool:
    return any(not record.body for record in store.read(stream, max(store.head(stream) - 1, 0)))


def unfold(
    run_id: RunId, timeline: Timeline, sources: Sources, state: RunState | None = None
) -> Iterator[tuple[Record, Event, RunState]]:
    """Each event with the state just after it. It is one state, changing in place."""
    for record, events in timeline:
        for event in events:
            if state is not None:
                fold(state, event, record.time, sources)
            elif type(event) is RunStarted:
                state = begin(run_id, event, record.time, sources)
            else:
                raise NotFound(f"there is no run {run_id}")
            yield record, event, state


def fold_run(
    run_id: RunId, timeline: Timeline, sources: Sources, state: RunState | None = None
) -> RunState:
    for _, _, after in unfold(run_id, timeline, sources, state):
        state = after
    if state is None:
        raise NotFound(f"there is no run {run_id}")
    return state


def bequest(state: RunState) -> Heritage:
    """What a finished run leaves to the next run of its thread."""
    return state.history, {key: trail for key, trail in state.trails.items() if trail.thread}


class Given:
    """Sources with the heritage at hand; without one, a run is folded as if it came first."""

    def __init__(self, loader: Sources, heritage: Heritage | None = None) -> None:
        self.definition, self.prefix = loader.definition, loader.prefix
        self._heritage = heritage

    def heritage(self, previous: RunId) -> Heritage:
        return self._heritage or (History(), {})


class Streams(ABC):
    """Sources that are folded from streams, wherever those are kept."""

    def __init__(self) -> None:
        self._definitions: dict[str, Recorded] = {}

    @abstractmethod
    def checked(self, stream: bytes) -> list[Record]:
        """A stream's records, known to match their hashes."""

    def know(self, recorded: Recorded) -> None:
        self._definitions.setdefault(recorded.digest, recorded)

    def definition(self, digest: str) -> Recorded:
        if (known := self._definitions.get(digest)) is None:
            named = re.fullmatch("[0-9a-f]{64}", digest)
            match named and timeline_of(self.checked(codec.definition_stream(digest))):
                case [(_, [AgentDefined(definition)])] if codec.digest_of(definition) == digest:
                    known = self._definitions[digest] = Recorded(definition, digest)
                case _:
                    raise DamagedLog(f"the log lacks the agent definition {digest[:64]!r}")
        return known

    def heritage(self, previous: RunId) -> Heritage:
        heritage = None
        for run_id, timeline in reversed(self._lineage(previous).items()):
            heritage = bequest(fold_run(run_id, timeline, Given(self, heritage)))
        return heritage or (History(), {})

    def prefix(self, run_id: RunId, step: int) -> RunState | None:
        return before_step(self, run_id, step)

    def _lineage(self, latest: RunId) -> dict[RunId, Timeline]:
        """A thread's runs from the latest back, as far as its last compaction reaches."""
        lineage: dict[RunId, Timeline] = {}
        needed: int | None = None
        run_id: RunId | None = latest
        while run_id is not None and (needed is None or needed > 0):
            if run_id in lineage:
                raise DamagedLog(f"run {run_id} is among its own predecessors")
            timeline = lineage[run_id] = timeline_of(self.checked(run_id.bytes))
            events = [event for _, batch in timeline for event in batch]
            if needed is not None:
                needed -= len(fold_run(run_id, timeline, Given(self)).messages)
            elif any(type(event) is Compacted for event in events):
                needed = fold_run(run_id, timeline, Given(self)).reach
            run_id = next((e.previous for e in events if type(e) is TurnBegan), None)
        return lineage


class Loader(Streams):
    """Sources that read a store. Whatever a run will act on is checked against its hashes."""

    def __init__(self, store: Store) -> None:
        super().__init__()
        self.store = store

    def checked(self, stream: bytes, after: int = 0) -> list[Record]:
        """A stream's records, or those that follow the ones already read."""
        if after == 0:
            records = self.store.read(stream)
            check_stream(records)
            return records
        records = self.store.read(stream, after - 1)
        if records and not records[0].body:
            return records  # so that whoever remembers the earlier ones learns of their erasure
        for earlier, record in pairwise(records):
            if problem := flaw(record, earlier.hash):
                raise DamagedLog(f"{describe(record)} is damaged: {problem}", record.position)
        return records[1:]


def before_step(loader: Streams, run_id: RunId, step: int) -> RunState:
    """The state just before a step started, of the run that made it: a fork shares its first."""
    if type(step) is not int:
        raise InvalidInput(f"a step is a whole number, counted from 0, not {step!r}")
    before: Timeline = []
    steps = 0
    for record, events in timeline_of(loader.checked(run_id.bytes)):
        for index, event in enumerate(events):
            if type(event) is RunStarted and event.fork and 0 <= step < event.fork.step:
                return before_step(loader, event.fork.source, step)
            if type(event) is StepStarted:
                if event.step == step:
                    return fold_run(run_id, [*before, (record, events[:index])], loader)
                steps = event.step + 1
        before.append((record, events))
    if not before:
        raise NotFound(f"there is no run {run_id}")
    raise NotFound(f"run {run_id} has no step {step}: it has {steps}, counted from 0")
