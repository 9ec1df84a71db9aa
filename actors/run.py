"""The run actor owns a run's stream: it turns inputs into commits, and commits into action.

It is either the run's *driver* or a *guest*. A driver holds the stream, decides and acts. A guest,
such as a web worker that takes an approval, records the input and leaves the rest to a driver.
When a commit is refused or fails, the actor reads the stream again and submits its inputs anew.
"""

import asyncio
from collections import deque
from contextvars import Context
from typing import TYPE_CHECKING

from msgspec import Struct

from refold.actors.base import LoopActor
from refold.actors.decisions import Errand, next_alarm
from refold.actors.errands import AFTER_COMMIT, ERRANDS
from refold.actors.journal import Journal
from refold.actors.logs import log_failure
from refold.actors.scope import RunScope
from refold.actors.step import StepActor
from refold.agents.pool import current_pool
from refold.events import run as ev
from refold.events.errors import NotFound, RefoldError
from refold.events.ids import RunId
from refold.projections.state import RunState
from refold.store.interface import Append, Claim, Conflict, DamagedLog, Held, StoreError

if TYPE_CHECKING:
    from refold.actors.dispatcher import Dispatcher

SMALL_RESULT = 8_192


class Command(Struct):
    """An input from a caller, who is answered once it is on disk or refused."""

    event: ev.Input
    account: str | None
    done: asyncio.Future[None]

    def answer(self, error: BaseException | None = None) -> None:
        if not self.done.done():
            self.done.set_exception(error) if error else self.done.set_result(None)


Mail = Command | ev.Input


class RunActor(LoopActor):
    def __init__(self, host: "Dispatcher", run_id: RunId, context: Context) -> None:
        super().__init__()
        self.run_id = run_id
        self.journal: Journal | None = None
        self.step: StepActor | None = None
        self.driving = False
        self.summoned = False
        """Whether it is here because the run fell due."""
        self.orphaned = False
        """Whether no process has the run's agent, and the run only needs ending."""
        self._host, self._services = host, host.services
        self._scope = RunScope(host.services, host.remember)
        self._mail: deque[Mail] = deque()
        self._unsaved: list[Mail] = []
        self._must_save = False
        """Whether to commit before any errand or further input."""
        self.holding = False
        self._outbid = False
        self._stale = False
        self._maybe_new = True
        self._resumptions = 0
        self._woken: asyncio.Future[None] | None = None
        self._in_errand = False
        self._interrupted = False
        self._fault: BaseException | None = None
        self._alarm: tuple[int, asyncio.TimerHandle] | None = None
        self.task = self._services.loop.create_task(self._live(), context=context)

    @property
    def accountable(self) -> bool:
        """Whether the log counts on this actor to move the run on."""
        return self.summoned or self.holding

    def on_receive(self, message: Mail | None) -> None:
        """`None` only asks it to look again."""
        if message is not None:
            self._mail.append(message)
            if type(message) is Command and type(message.event) is ev.CancelRequested:
                self._interrupt_errand()
        if self._woken is not None and not self._woken.done():
            self._woken.set_result(None)

    def poke(self) -> None:
        """Another process has appended to the stream."""
        self._stale = True
        self._interrupt_errand()
        self.on_receive(None)

    def notice_closing(self) -> None:
        if self._host.cutting_off:
            self._interrupt_errand()
        self.on_receive(None)

    def fail(self, error: BaseException) -> None:
        self._fault = error
        self.on_receive(None)

    async def _live(self) -> None:
        current_pool.set(self._services.pool)
        error: BaseException | None = None
        try:
            await self._persist()
        except Exception as fault:
            error = fault
            if not isinstance(fault, NotFound):
                log_failure("a run cannot go on", fault, self.run_id)
        finally:
            self._stop_step()
            self._set_alarm(None)
            self._refuse_commands(error or RefoldError("the runtime was closed"))
            self.stop()
            self._host.retire(self, error)

    async def _persist(self) -> None:
        delay = 0.05
        while True:
            try:
                return await self._work()
            except Held:
                self._outbid = True
                self._give_up_driving()
                self._rewind()
            except Conflict:
                self._rewind()
            except DamagedLog:
                raise
            except StoreError as error:
                # A result that is only in memory is worth waiting for: it may be a payment's.
                self._rewind()
                if not self.holding or self._host.cutting_off:
                    raise
                log_failure("a commit failed and will be tried again", error, self.run_id)
                self._refuse_commands(error)
                self._host.watchers.announce(self.run_id, error)
                await asyncio.sleep(delay := min(2 * delay, 1))

    async def _work(self) -> None:
        journal = await self._load()
        while True:
            if self._fault is not None:
                raise self._fault
            if self._stale and not journal.staged:
                self._services.shelf.put(journal.state, journal.seq)
                journal = await self._load()
                self._must_save = self.driving  # which answers the poke
            self._read_mail(journal)
            ours = self.driving or (not self._outbid and await self._take_over(journal))
            errand = self._decide(journal) if self.driving else None

            if self._mail and not self._must_save:
                continue
            if errand and not (self._must_save or (journal.staged and errand in AFTER_COMMIT)):
                await self._run_errand(journal, errand)
            elif journal.staged or self._must_save:
                await self._save(journal, errand)
            elif self._stale:
                continue
            elif ours:
                await self._sleep()
            elif self.summoned and not self._outbid and not self._wanted(journal.state):
                self.summoned = False  # by a wake that no longer holds, which this puts right
                await journal.save(Claim.RELEASE)
            else:
                return

    def _wanted(self, state: RunState) -> bool:
        return state.wants_driver(self._services.now())

    async def _load(self) -> Journal:
        """Read the stream, or start it. A run that a caller starts is taken to be new at first."""
        services, run_id, self._stale = self._services, self.run_id, False
        first = self._mail[0] if self._mail else None
        start = first.event if type(first) is Command else None
        journal = None
        if not (self._maybe_new and type(start) is ev.RunStarted):
            journal = await services.io.run(Journal.load, services, run_id)
        self._maybe_new = False
        if journal is None:
            if type(start) is not ev.RunStarted:
                raise NotFound(f"there is no run {run_id}")
            if start.thread is None:
                journal = Journal.new(services, run_id, start, services.now())
            else:
                arguments = services, run_id, start, start.thread, services.now()
                journal = await services.io.run(Journal.new_turn, *arguments)
        if not self.holding or journal.state.resumptions != self._resumptions:
            self._give_up_driving()
        elif self.step is not None:
            self.step.state = journal.state
            self._act(journal.state)
        self.journal = journal
        return journal

    def _rewind(self) -> None:
        self._mail.extendleft(reversed(self._unsaved))
        self._unsaved, self._must_save, self.journal = [], False, None

    def _refuse_commands(self, error: BaseException) -> None:
        for message in (*self._unsaved, *self._mail):
            if type(message) is Command:
                message.answer(error)
        self._mail = deque(message for message in self._mail if type(message) is not Command)

    def _read_mail(self, journal: Journal) -> None:
        while self._mail and not self._must_save:
            self._submit(journal, self._mail.popleft())

    def _submit(self, journal: Journal, message: Mail) -> None:
        if not isinstance(message, Command):
            self._unsaved.append(message)
            self._must_save |= _is_precious(journal.state, message)
            journal.submit(message)
            return
        try:
            if message.account not in (None, journal.state.start.account):
                raise NotFound(f"there is no run {self.run_id}")
            self._scope.check(journal.state, message.event)
            journal.submit(message.event)
        except RefoldError as refusal:
            message.answer(refusal)
            return
        if journal.staged:
            self._unsaved.append(message)
            self._must_save = True
        else:
            message.answer()

    async def _take_over(self, journal: Journal) -> bool:
        """Stage the claim, and say whether the run is ours to drive, now or soon.

        Nothing runs until the claim commits, and it is refused if a live owner has the stream.
        """
        state, services = journal.state, self._services
        if (state.stop or state.ending) and state.start.agent not in services.catalog.agents:
            self.orphaned = not await services.io.run(services.store.served, state.start.agent)
        if not self._host.may_drive(self, state):
            return False
        if state.driven and state.crashes and not self._host.admit_suspect(self):
            return True
        if journal.seq:
            journal.submit(ev.RunResumed())
        if self._scope.agent(state) is None and not (state.stop or state.ending or state.blocked):
            journal.submit(ev.CodeMissing("agent", state.agent.definition.name))
        self.driving = self._must_save = True
        self._resumptions = state.resumptions
        return True

    def _give_up_driving(self) -> None:
        self.driving = self.holding = False
        self._stop_step()

    def _stop_step(self) -> None:
        if self.step is not None:
            self.step.stop()
            self.step = None

    def _decide(self, journal: Journal) -> Errand | None:
        state, pausing = journal.state, self._host.pausing
        while True:
            errand = None if pausing else journal.advance()
            if self.step is None or self._must_save or (state.hooks_due and not pausing):
                break
            if (outcome := self.step.next_outcome()) is None:
                break
            self._submit(journal, outcome)
        if pausing and not self._must_save and (self._host.cutting_off or not state.in_flight):
            journal.submit(ev.RunPaused())
        return errand

    async def _save(self, journal: Journal, errand: Errand | None) -> None:
        state, claim = journal.state, Claim.GUEST
        if self.driving:
            paused = bool(journal.staged) and type(journal.staged[-1]) is ev.RunPaused
            resting = paused or (errand is None and state.status != "running")
            claim = Claim.RELEASE if resting else Claim.HOLD
        if await journal.save(claim):
            self._host.nudge()
        for message in self._unsaved:
            if type(message) is Command:
                message.answer()
        self._unsaved, self._must_save = [], False
        self.summoned &= claim is Claim.GUEST
        self._host.saved(self, state)
        if claim is Claim.HOLD:
            self.holding = True
            self._act(state)
        elif claim is Claim.RELEASE:
            self._give_up_driving()

    def _act(self, state: RunState) -> None:
        """Start what the log says is in flight. The state is the committed one here."""
        self._set_alarm(next_alarm(state))
        if state.step is None:
            return
        if self.step is None or self.step.iteration != state.step.iteration:
            self._stop_step()
            self.step = StepActor(self, self._scope, state, self._on_delta, self._tell_late)
        tell = self.step.actor_ref.tell
        if state.step.intent is not None:
            tell(state.step.intent)
        for call in state.calls[state.answered :]:
            if call.status == "running":
                tell(ev.ToolStarted(state.step.iteration, call.index, call.attempt))
        if state.ending is not None:
            tell(state.ending)

    def _on_delta(self) -> None:
        self._host.watchers.stir(self.run_id)

    def _tell_late(self, result: ev.ToolFinished) -> None:
        self._host.send(self.run_id, result)

    async def _run_errand(self, journal: Journal, errand: Errand) -> None:
        self._in_errand = journal.state.ending is None
        try:
            findings = await ERRANDS[errand](self._scope, journal.state)
        except asyncio.CancelledError:
            if not self._interrupted:
                raise
            findings = ()
        finally:
            self._in_errand = False
            if self._interrupted:
                self._interrupted, self._must_save = False, bool(journal.staged)
                self.task.uncancel()
        for finding in findings:
            if isinstance(finding, Append):
                journal.beside.append(finding)
            else:
                journal.submit(finding)

    def _interrupt_errand(self) -> None:
        if self._in_errand and not self._interrupted:
            self._interrupted = True
            self.task.cancel()

    def _set_alarm(self, time: int | None) -> None:
        if self._alarm is not None and self._alarm[0] != time:
            self._alarm[1].cancel()
            self._alarm = None
        if self._alarm is None and time is not None:
            delay = (time - self._services.now()) / 1e6
            self._alarm = time, self._services.loop.call_later(delay + 0.001, self._ring, time)

    def _ring(self, time: int) -> None:
        self._alarm = None
        if self.journal is not None and self.journal.state.budget.deadline == time:
            self._interrupt_errand()
        self.on_receive(None)

    async def _sleep(self) -> None:
        if self._alarm is None and self.journal and self.driving and not self._host.pausing:
            self._set_alarm(next_alarm(self.journal.state))
        self._woken = self._services.loop.create_future()
        await self._woken


def _is_precious(state: RunState, event: ev.Input) -> bool:
    """Whether an input should reach the disk before hooks run and more is staged: the result of
    an effect, since a crash would make it unknown, or a large one, since a record has a limit."""
    if type(event) is not ev.ToolFinished or event.call >= len(state.calls):
        return False
    small = type(event.content) is str and len(event.content) < SMALL_RESULT
    return state.calls[event.call].may_have_acted or not small
