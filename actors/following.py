"""Waiting for a run and streaming it, whichever process drives it.

A consumer pulls from the log at its own pace, so a slow one holds nothing up and buffers nothing.
"""

import asyncio
from collections.abc import AsyncGenerator, Iterator

from msgspec import Struct

from refold.actors.dispatcher import Dispatcher
from refold.actors.watchers import News
from refold.events import run as ev
from refold.events.errors import InvalidInput, RuntimeClosed
from refold.events.ids import RunId, StepId
from refold.events.messages import text_of
from refold.events.requests import Delta, TextDelta
from refold.events.values import clean
from refold.projections.loading import timeline_of
from refold.projections.results import Lookout, RunResult

MAX_PAUSE_SECONDS = 1.0


class _Vigil:
    """Looks at a run whenever there may be something new to see."""

    def __init__(self, dispatcher: Dispatcher, run_id: RunId, agent: str) -> None:
        self.watched = {run_id}
        self._dispatcher, self._run_id, self._agent = dispatcher, run_id, agent
        self._complete = True
        """Whether all that the last look depended on was being watched while it looked."""
        self._queued = False
        self._pause = 0.025

    async def look(self) -> RunResult | None:
        dispatcher, run_id = self._dispatcher, self._run_id
        if dispatcher.closed:
            raise RuntimeClosed("the runtime closed before the run ended")
        if (actor := dispatcher.actors.get(run_id)) is not None and actor.driving:
            self._complete, self._queued = True, False
            return None
        services = dispatcher.services
        lookout = Lookout(services.loader, services.now())
        result = await services.io.run(lookout.look, run_id)
        self._complete, self._queued = lookout.watch <= self.watched, lookout.queued
        self.watched = lookout.watch
        return result

    async def news(self, future: asyncio.Future[News]) -> News:
        if not self._complete:
            return None
        # The death of the only process that has a run's agent leaves no trace in the log.
        if self._queued or self._agent not in self._dispatcher.services.catalog.agents:
            self._pause = min(2 * self._pause, MAX_PAUSE_SECONDS)
            if not (await asyncio.wait([future], timeout=self._pause))[0]:
                return None
        if isinstance(news := await future, BaseException):
            raise news
        return news


async def wait(dispatcher: Dispatcher, run_id: RunId, agent: str) -> RunResult:
    """Until the run has finished or waits for a person."""
    vigil = _Vigil(dispatcher, run_id, agent)
    while True:
        with dispatcher.watchers.watching(vigil.watched) as future:
            news = await vigil.look() or await vigil.news(future)
            if isinstance(news, RunResult) and news.run_id == run_id:
                return news


class Chunk(Struct, frozen=True):
    """A committed event of a run, or a live delta of its model's reply."""

    run_id: RunId
    step_id: StepId
    """The step under way, or the first if none has started."""
    position: str
    """Pass it as `after` to go on from just after this chunk."""
    event: ev.Event | Delta


class _Cursor(Struct):
    seq: int = 0
    """Records given whole."""
    index: int = 0
    """Events given of the next record."""
    step: int = 0
    attempt: int = 0
    text: int = 0
    """Characters given of this attempt's text."""

    @classmethod
    def parse(cls, position: str | None) -> "_Cursor":
        numbers = position.split(".") if isinstance(position, str) else []
        if position and not (
            len(numbers) == 5 and all(n.isdecimal() and len(n) < 16 for n in numbers)
        ):
            raise InvalidInput(f"{position!r} is not the position of a chunk")
        return cls(*map(int, numbers)) if position else cls()


class Reader:
    """Turns a run's records and live deltas into chunks, keeping its place."""

    def __init__(self, run_id: RunId, after: str | None) -> None:
        self.run_id, self.at = run_id, _Cursor.parse(after)
        self._step_id = StepId.of(run_id, self.at.step)
        self._deltas_read = self._text_read = 0

    def _chunk(self, event: ev.Event | Delta) -> Chunk:
        at = self.at
        position = f"{at.seq}.{at.index}.{at.step}.{at.attempt}.{at.text}"
        return Chunk(self.run_id, self._step_id, position, event)

    def committed(self, events: list[ev.Event]) -> Iterator[Chunk]:
        at = self.at
        for event in events[at.index :]:
            if isinstance(event, ev.ModelReplied | ev.ModelFailed):
                # Text that was not seen live comes now, so the deltas always add up to the reply.
                text = text_of(event.parts) if isinstance(event, ev.ModelReplied) else event.partial
                if rest := text[at.text :]:
                    at.text = len(text)
                    yield self._chunk(TextDelta(rest))
                at.attempt = 0
            elif isinstance(event, ev.StepStarted | ev.StepRetried):
                at.step, at.attempt, at.text = event.step, getattr(event, "attempt", 1), 0
                self._step_id = StepId.of(self.run_id, at.step)
                self._deltas_read = self._text_read = 0
            at.index += 1
            if at.index == len(events):
                at.seq, at.index = at.seq + 1, 0
            yield self._chunk(event)

    def live(self, deltas: list[Delta]) -> Iterator[Chunk]:
        at = self.at
        while self._deltas_read < len(deltas):
            delta = deltas[self._deltas_read]
            self._deltas_read += 1
            if type(delta) is TextDelta:
                text = clean(delta.delta)
                rest = text[max(0, at.text - self._text_read) :]
                self._text_read += len(text)
                if rest:
                    at.text = self._text_read
                    yield self._chunk(TextDelta(rest))
            elif self._text_read >= at.text:
                yield self._chunk(delta)


async def stream(
    dispatcher: Dispatcher, agent: str, reader: Reader
) -> AsyncGenerator[list[Chunk], None]:
    """Batches of chunks, until the run has finished or waits for a person."""
    run_id, services = reader.run_id, dispatcher.services
    vigil = _Vigil(dispatcher, run_id, agent)
    if reader.at.seq and reader.at.seq > await services.io.run(services.store.head, run_id.bytes):
        raise InvalidInput(f"that is not the position of a chunk of run {run_id}")
    while True:
        with dispatcher.watchers.watching(vigil.watched, closely=True) as future:
            resting = await vigil.look()
            chunks: list[Chunk] = []
            actor = dispatcher.actors.get(run_id)
            if not (
                actor and actor.holding and actor.journal and actor.journal.seq == reader.at.seq
            ):
                records = await services.io.run(services.store.read, run_id.bytes, reader.at.seq)
                for _, events in timeline_of(records):
                    chunks += reader.committed(events)
            step = actor.step if actor else None
            if step and (step.iteration, step.attempt) == (reader.at.step, reader.at.attempt):
                chunks += reader.live(step.deltas)
            if not (chunks or resting):
                await vigil.news(future)
        if chunks:
            yield chunks
        if resting:
            return
