"""The dispatcher gives runs their actors: for a caller's input, or because the log says so."""

import asyncio
from collections import OrderedDict
from contextlib import nullcontext, suppress
from contextvars import Context, copy_context
from weakref import WeakValueDictionary

from refold.actors.courier import Courier
from refold.actors.logs import log_failure
from refold.actors.mailbox import Command
from refold.actors.recovery import retry_blocked, retry_stuck, set_aside
from refold.actors.restoring import note_restore
from refold.actors.run import RunActor
from refold.actors.services import Services
from refold.actors.watchers import News, Watchers
from refold.agents.agent import Agent
from refold.agents.sender import Sender
from refold.events import run as ev
from refold.events.errors import RefoldError, RuntimeClosed
from refold.events.ids import RunId
from refold.projections.results import result_of
from refold.projections.state import RunState
from refold.store.interface import ERASURES

POLL_SECONDS = 0.05
REMEMBERED_CONTEXTS = 16_384


class Dispatcher:
    def __init__(self, services: Services, max_active: int, senders: dict[str, Sender]) -> None:
        self.services = services
        self.courier = Courier(services, senders, self.nudge)
        self.watchers = Watchers()
        self.actors: dict[RunId, RunActor] = {}
        self.draining = self.pausing = self.cutting_off = self.closed = False
        self._max_active = max_active
        self._slots: set[RunActor] = set()
        self._backlog = False
        """Whether runs are due that had no slot. New runs then queue behind them."""
        self._contexts: OrderedDict[RunId, Context] = OrderedDict()
        self._host_context = copy_context()
        self._thread_locks: WeakValueDictionary[object, asyncio.Lock] = WeakValueDictionary()
        self._suspects: dict[RunActor, None] = {}
        self._nudged = asyncio.Event()
        self._polling = asyncio.Lock()
        self._poller: asyncio.Task[None] | None = None
        self._seen = 0

    @property
    def active(self) -> int:
        return len(self._slots)

    async def open(self, agents: list[Agent]) -> None:
        await self.services.io.run(note_restore, self.services)
        self._seen = await self.services.io.run(self.services.store.size)
        for agent in agents:
            await self.services.admit(agent)
        await retry_stuck(self.services)
        await retry_blocked(self)
        await self._poll_safely()
        self._poller = self.services.loop.create_task(self._keep_polling())

    # Callers' inputs

    async def start(self, run_id: RunId, agent: Agent, start: ev.RunStarted) -> None:
        services = self.services
        if await services.admit(agent):
            await retry_blocked(self)
            self.nudge()
        await services.define(agent.recorded)
        # Starts on one thread keep their order, and do not race each other for its queue.
        turn = (start.account, start.thread)
        lock = start.thread and self._thread_locks.setdefault(turn, asyncio.Lock())
        async with lock or nullcontext():
            known = run_id in self._contexts
            if not known:
                self.remember(run_id, agent)
            try:
                await self.send(run_id, start)
            except RefoldError:
                if not known:
                    self._forget(run_id)
                raise

    def send(
        self, run_id: RunId, event: ev.Input, account: str | None = None
    ) -> asyncio.Future[None]:
        """The future is done once the input is on disk. It need not be awaited."""
        done: asyncio.Future[None] = self.services.loop.create_future()
        done.add_done_callback(lambda _: done.cancelled() or done.exception())
        if self.cutting_off:
            done.set_exception(RuntimeClosed("the runtime is closed"))
        else:
            actor = self.actors.get(run_id) or self._spawn(run_id)
            actor.actor_ref.tell(Command(event, account, done))
        return done

    def remember(self, run_id: RunId, agent: Agent) -> None:
        """Keep a run's agent and the caller's context variables, for whenever it is driven."""
        self.services.catalog.bind(run_id, agent)
        self._keep(run_id, copy_context())

    def _keep(self, run_id: RunId, context: Context) -> None:
        self._contexts[run_id] = context
        if len(self._contexts) > REMEMBERED_CONTEXTS:
            self._contexts.popitem(last=False)

    def _forget(self, run_id: RunId) -> None:
        self._contexts.pop(run_id, None)
        self.services.catalog.unbind(run_id)

    def _spawn(self, run_id: RunId, *, summoned: bool = False) -> RunActor:
        context = self._contexts.get(run_id, self._host_context).copy()
        actor = self.actors[run_id] = RunActor(self, run_id, context, summoned)
        return actor

    # What actors ask and report

    async def may_drive(self, actor: RunActor, state: RunState) -> bool:
        """Whether a run wants a driver and this runtime can be it. If so, it has a slot."""
        services, agent, ends = self.services, state.start.agent, state.stop or state.ending
        if self.pausing or not state.wants_driver(services.now()):
            return False
        # Ending needs no code, so a run whose agent is gone for good can still be cancelled.
        if agent not in services.catalog.agents and (
            not ends or await services.io.run(services.store.served, agent)
        ):
            return False
        if actor not in self._slots:
            if not ends and (self._backlog or len(self._slots) >= self._max_active):
                self._backlog = True
                return False
            self._slots.add(actor)
        return True

    def admit_suspect(self, actor: RunActor) -> bool:
        """Runs that were there when two processes died go on one at a time, until each has made
        progress. The one that kills is then the only one to be blamed."""
        self._suspects.setdefault(actor)
        return next(iter(self._suspects)) is actor

    def _clear(self, actor: RunActor) -> None:
        if actor in self._suspects:
            del self._suspects[actor]
            if following := next(iter(self._suspects), None):
                following.actor_ref.tell(None)

    def saved(self, actor: RunActor, state: RunState) -> None:
        if not state.crashes:
            self._clear(actor)
        self.watchers.stir(actor.run_id)

    def retire(self, actor: RunActor, error: BaseException | None) -> None:
        run_id, journal, services = actor.run_id, actor.journal, self.services
        had_slot = actor in self._slots
        del self.actors[run_id]
        self._slots.discard(actor)
        self._clear(actor)
        services.observe(lambda each: each.left(run_id))
        news: News = error
        if error is not None:
            if (actor.summoned or actor.holding) and (
                aside := set_aside(services, run_id.bytes, error)
            ):
                aside.add_done_callback(lambda _: self.watchers.announce(run_id, None))
                news = None
        elif journal is not None and not journal.staged:
            state = journal.state
            if state.finished:
                news = result_of(state)
                self._forget(run_id)
            elif had_slot and state.waiting_on == "decision" and not state.live_children:
                news = result_of(state)
            if state.start.ticket is not None or not state.finished:
                services.shelf.put(state, journal.seq)
            if state.status == "running" and not had_slot:
                self.nudge()
        if had_slot and (self._backlog or self.draining):
            self.nudge()
        self.watchers.announce(run_id, news)

    # Following the log

    def nudge(self) -> None:
        self._nudged.set()

    async def _keep_polling(self) -> None:
        try:
            while True:
                timer = self.services.loop.call_later(POLL_SECONDS, self.nudge)
                await self._nudged.wait()
                timer.cancel()
                self._nudged.clear()
                await self._poll_safely()
        finally:
            if not self.cutting_off:  # the host is ending its loop without closing us
                self.pausing = self.cutting_off = self.closed = True
                self.services.let_go(linger=self.services.pool.busy)

    async def _poll_safely(self) -> None:
        try:
            async with self._polling:
                await self._poll()
        except Exception as error:
            log_failure("the log could not be polled", error)

    async def _poll(self) -> None:
        services, store = self.services, self.services.store
        queues, now = list(services.catalog.agents), services.now()
        unclaimed = 0  # runs that have an actor but no claim yet are still listed as due
        for each in self.actors.values():
            unclaimed += not each.holding
            each.save_meanwhile()
        limit = max(0, self._max_active - len(self._slots)) + unclaimed + 1
        due, poked, size = await services.io.run(
            lambda: (store.due(queues, now, limit), store.poked(), store.size())
        )
        for stream in poked:
            if actor := self.actors.get(RunId(bytes=stream)):
                actor.poke()
        self._backlog = False
        for _, stream in due:
            run_id = RunId(bytes=stream)
            if run_id in self.actors or self.pausing:
                continue
            if self.draining and run_id not in self._contexts:
                continue
            if len(self._slots) >= self._max_active:
                self._backlog = True
                break
            self._keep(run_id, self._contexts.get(run_id, self._host_context))
            self._slots.add(self._spawn(run_id, summoned=True))
        else:
            self._backlog = len(due) == limit and not self.draining
        if not self.pausing:
            await self.courier.poll()
        await self._tell_watchers(size)

    async def _tell_watchers(self, size: int) -> None:
        """Wake those who wait on runs that other processes have appended to."""
        if size == self._seen:
            return
        held = {run_id for run_id, actor in self.actors.items() if actor.holding}
        if elsewhere := self.watchers.runs() - held:
            streams = await self.services.io.run(self._streams_between, self._seen, size)
            for run_id in elsewhere:
                if run_id.bytes in streams or ERASURES in streams:
                    self.watchers.announce(run_id, None)
        self._seen = size

    def _streams_between(self, after: int, size: int) -> set[bytes]:
        streams: set[bytes] = set()
        while after < size and (
            records := self.services.store.scan(after, min(size - after, 4096))
        ):
            streams.update(record.stream for record in records)
            after = records[-1].position
        return streams

    # Closing

    async def close(self, timeout: float, *, finish_runs: bool) -> None:
        """For half the time runs go on. Then nothing more starts, and what is in flight has the
        other half to bring its result. Whatever is left is cut off."""
        self.draining = True
        try:
            if finish_runs:
                await self._drain(timeout / 2)
            self.pausing = True
            await self._drain(timeout / 2)
        finally:
            self.pausing = self.cutting_off = True
            sending = [task.cancel() for task in self.courier.tasks.values()]
            await self._drain(5)
            for task in (*self._tasks(), self._poller):
                if task is not None:
                    task.cancel()
            await asyncio.sleep(0)
            self.closed = True
            for run_id in self.watchers.runs():
                self.watchers.announce(
                    run_id, RuntimeClosed("the runtime closed before the run ended")
                )
            cut_off = bool(sending or self.services.stragglers.running)
            await self.services.close(linger=cut_off and self.services.pool.busy)

    async def _drain(self, seconds: float) -> None:
        for actor in list(self.actors.values()):
            actor.actor_ref.tell(None)
        with suppress(TimeoutError):
            async with asyncio.timeout(seconds):
                await self._poll_safely()
                while tasks := self._tasks():
                    await asyncio.wait(tasks)
                    await self._poll_safely()

    def _tasks(self) -> list[asyncio.Task[None]]:
        late = () if self.cutting_off else self.services.stragglers.tasks
        return [
            *(actor.task for actor in self.actors.values()),
            *self.courier.tasks.values(),
            *late,
        ]
