"""One run's stream: its state, and the events that are folded into it but not yet on disk."""

from msgspec.structs import replace

from refold.actors import companions
from refold.actors.decisions import Errand, accept, plan
from refold.actors.logs import log_events
from refold.actors.services import Services
from refold.events import codec
from refold.events import run as ev
from refold.events.ids import RunId
from refold.projections.fold import begin, fold
from refold.projections.index import Rows, changed_rows, item_rows, run_rows
from refold.projections.loading import fold_run, timeline_of
from refold.projections.state import RunState, RunSummary
from refold.projections.turns import read_queue, thread_stream
from refold.store.interface import ANY, Append, Claim, DamagedLog, Erased


class Journal:
    """After a failed `save` the state is ahead of the log: throw the journal away."""

    def __init__(self, services: Services, state: RunState, seq: int) -> None:
        self.state, self.seq = state, seq
        self.staged: list[ev.Event] = []
        self.beside: list[Append] = []
        """Appends to other streams that commit with the staged events."""
        self._services = services
        self._stream = state.id.bytes
        self._leaving: list[companions.Leaving] = []
        self._time = state.updated_at
        self._listed: RunSummary | None = state.summary if seq else None
        self._rows: Rows = run_rows(state) if seq else {}

    @classmethod
    def load(cls, services: Services, run_id: RunId) -> "Journal | None":
        """Blocks."""
        state, seq = services.shelf.take(run_id)
        records = services.loader.checked(run_id.bytes, seq)
        if state is None and not records:
            return None
        state = fold_run(run_id, timeline_of(records), services.shelf, state)
        _check_shown(services, state)
        return cls(services, state, seq + len(records))

    @classmethod
    def new(cls, services: Services, run_id: RunId, start: ev.RunStarted, time: int) -> "Journal":
        journal = cls(services, begin(run_id, start, time, services.shelf), 0)
        journal.staged.append(start)
        return journal

    @classmethod
    async def start(cls, services: Services, run_id: RunId, start: ev.RunStarted) -> "Journal":
        time = services.now()
        if start.thread is not None:
            return await services.io.run(cls._new_turn, services, run_id, start, start.thread, time)
        if start.fork is not None:
            return await services.io.run(cls.new, services, run_id, start, time)
        return cls.new(services, run_id, start, time)

    @classmethod
    def _new_turn(
        cls, services: Services, run_id: RunId, start: ev.RunStarted, thread: str, time: int
    ) -> "Journal":
        """Blocks. A new run with its place in its thread's queue."""
        queue = read_queue(services.store, thread_stream(start.account, thread))
        journal = cls.new(services, run_id, replace(start, ticket=queue.seq + 1), time)
        journal.beside.append(companions.join_queue(queue, journal.state, time))
        if start.fork is not None:  # writes nothing, but is refused if the source was erased
            journal.beside.append(Append(start.fork.source.bytes, ANY, time, b""))
        if queue.holder is None:
            journal.record(ev.TurnBegan(queue.last))
        return journal

    def now(self) -> int:
        """A record has one time, so the clock stands still while events are staged."""
        if not self.staged:
            self._time = max(self._services.now(), self._time)
        return self._time

    def submit(self, event: ev.Input) -> None:
        if (accepted := accept(self.state, event, self.now())) is not None:
            self.record(accepted)

    def advance(self) -> Errand | None:
        """Stage decisions until the run needs an errand or an input."""
        state, now = self.state, self.now()
        while isinstance(following := plan(state, now), ev.Decision):
            self.record(following)
        return following

    def record(self, event: ev.Event) -> None:
        state, time = self.state, self._time
        turn, granted = state.case_turn, state.case_granted
        if type(event) is ev.Decided or (type(event) is ev.ToolFinished and event.changes):
            self.beside += companions.effects(state, event, time)
        fold(state, event, time, self._services.shelf)
        self.staged.append(event)
        if turn is not None and state.case_turn is None:
            self._leaving.append(companions.leaving_case(state, turn, granted))
        if type(event) is ev.RunEnding and state.children:
            self.beside += companions.cancel_children(state, time)
        elif type(event) is ev.RunFinished:
            if leaving := companions.leaving_thread(state):
                self._leaving.append(leaving)
            if parent := state.start.parent:
                self.beside.append(companions.report_to_parent(state, parent, event.status, time))

    def append(self, claim: Claim) -> Append:
        """The staged events, with the index rows that they change."""
        state, rows = self.state, None
        if state.summary is not self._listed:
            self._listed, before, self._rows = state.summary, self._rows, run_rows(state)
            rows = changed_rows(before, self._rows)
        time = state.started_at if claim is Claim.HOLD else state.wake_time
        wake = None if time is None else (state.start.agent, time)
        body = codec.encode(self.staged) if self.staged else b""
        return Append(self._stream, self.seq, self._time, body, rows, claim, wake)

    async def save(self, claim: Claim) -> bool:
        """Commit all that is staged, and say whether that woke another stream."""
        services = self._services
        for leaving in self._leaving:
            self.beside += await services.io.run(
                companions.leave_queue, services.store, leaving, self._time
            )
        if services.stragglers.running:
            self.beside += services.stragglers.claims(self.state.id)
        await self._commit(self.append(claim))
        woke = any(append.wake for append in self.beside)
        self.seq += bool(self.staged)
        log_events(self.state, self.staged)
        if services.observers and self.staged:
            services.observe(lambda each: each.committed(self.state, self.staged, self._time))
        self.staged, self.beside, self._leaving = [], [], []
        return woke

    async def _commit(self, own: Append) -> None:
        """What was meant for an erased stream is dropped. A guard, which has no body, refuses."""
        while True:
            try:
                await self._services.writer.append([own, *self.beside])
                return
            except Erased as gone:
                kept = [a for a in self.beside if a.stream != gone.stream or not a.body]
                if len(kept) == len(self.beside):
                    raise
                self.beside = kept


def _check_shown(services: Services, state: RunState) -> None:
    """People decide by the index, which has no hashes, so it must show what the records hold."""
    for item in state.items.values():
        for key, row in item_rows(item.shown).items():
            if services.store.row(key) not in (None, row):
                raise DamagedLog(f"the index shows {item.shown.id} wrongly: run `refold rebuild`")
