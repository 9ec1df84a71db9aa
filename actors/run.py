"""The run actor owns a run's stream: it turns inputs into commits, and commits into action.

It is either the run's *driver* or a *guest*. A driver holds the stream, decides and acts. A guest,
such as a web worker that takes an approval, records the input and leaves the rest to a driver.
When a commit is refused or fails, the actor reads the stream again and submits its inputs anew.
"""

import asyncio
from contextvars import Context
from enum import Enum
from typing import TYPE_CHECKING
from zlib import crc32

from refold.actors.attention import Attention
from refold.actors.base import LoopActor
from refold.actors.decisions import Errand, next_alarm
from refold.actors.errands import ERRANDS, after_commit
from refold.actors.journal import Journal
from refold.actors.logs import log_failure
from refold.actors.mailbox import Command, Mail, Mailbox
from refold.actors.scope import RunScope
from refold.actors.step import StepActor
from refold.agents.pool import current_pool
from refold.events import run as ev
from refold.events.errors import NotFound, RefoldError, RuntimeClosed
from refold.events.ids import RunId
from refold.projections.state import RunState
from refold.store.interface import Append, Claim, Conflict, DamagedLog, Held, StoreError

if TYPE_CHECKING:
    from refold.actors.dispatcher import Dispatcher

SMALL_RESULT = 8_192


class Role(Enum):
    GUEST = "may become the driver"
    OUTBID = "stays a guest, since a live owner has the run"
    CLAIMING = "decides, but acts on nothing until its claim has committed"
    HOLDING = "drives"


class RunActor(LoopActor):
    def __init__(self, host: "Dispatcher", run_id: RunId, context: Context, summoned: bool) -> None:
        super().__init__()
        self.run_id = run_id
        self.role = Role.GUEST
        self.journal: Journal | None = None
        self.step: StepActor | None = None
        self.summoned = summoned
        """Whether the log may count on it: it must not leave before it has claimed or released."""
        self._host, self._services = host, host.services
        self._scope = RunScope(host.services, host.remember)
        self._mail = Mailbox()
        self._attention = Attention(host.services.loop, host.services.now)
        self._must_save = False
        """Whether to commit before any errand or further input."""
        self._poked = False
        self._conflicts = 0
        self._resumptions = 0
        """The run's count when we claimed it. If it grows, another process took the run over."""
        self._errand: Errand | None = None
        self._saving: asyncio.Task[None] | None = None
        self._context = context
        self._fault: BaseException | None = None
        self.task = host.services.loop.create_task(self._live(), context=context)

    @property
    def driving(self) -> bool:
        return self.role is Role.HOLDING or self.role is Role.CLAIMING

    @property
    def holding(self) -> bool:
        return self.role is Role.HOLDING

    def on_receive(self, message: Mail | None) -> None:
        """`None` only asks it to look again."""
        cancels = type(message) is Command and type(message.event) is ev.CancelRequested
        if isinstance(message, Command) and cancels and self._has_ended():
            message.answer()
            return
        if message is not None:
            self._mail.unread.append(message)
        if cancels or self._host.cutting_off:
            self._attention.interrupt()
        else:
            self._attention.wake()

    def poke(self) -> None:
        """Someone else has appended to the stream."""
        self._poked = True
        (self._attention.wake if self._has_ended() else self._attention.interrupt)()

    def save_meanwhile(self) -> None:
        """Commit what is staged if an errand is under way, so that a slow hook risks no reply."""
        journal, errand = self.journal, self._errand
        if errand is not None and journal is not None and journal.staged and self._saving is None:
            self._saving = self._services.loop.create_task(
                self._save(journal, errand), context=self._context
            )

    def _has_ended(self) -> bool:
        """Whether the log says so. Then its last hooks need not be interrupted for anything."""
        journal = self.journal
        return journal is not None and journal.state.ending is not None and not journal.staged

    def fail(self, error: BaseException) -> None:
        self._fault = error
        self._attention.wake()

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
            self._attention.set_alarm(None)
            if self._mail.unread or self._mail.staged:
                self._mail.refuse_commands(error or RuntimeClosed("the runtime was closed"))
            self.stop()
            self._host.retire(self, error)

    async def _persist(self) -> None:
        """Work, and start over from the log whenever a commit does not go through."""
        delay, presume_new = 0.05, True
        while True:
            try:
                return await self._work(await self._load(presume_new))
            except Held:
                self._step_down(Role.OUTBID)
            except Conflict:
                await self._give_way()
            except StoreError as error:
                # The commit may have landed, and then the log says that we hold the run.
                self.summoned |= self.driving
                if isinstance(error, DamagedLog) or not self.summoned or self._host.cutting_off:
                    raise
                # A result that is only in memory is worth waiting for: it may be a payment's.
                log_failure("a commit failed and will be tried again", error, self.run_id)
                self._mail.refuse_commands(error)
                self._host.watchers.announce(self.run_id, error)
                await asyncio.sleep(delay := min(2 * delay, 1))
            self._mail.rewind()
            self.journal, self._must_save, presume_new = None, False, False

    async def _give_way(self) -> None:
        """Of many runs that race for one queue, one wins each commit. The rest spread out."""
        self._conflicts += 1
        if self._conflicts > 2:
            share = crc32(self.run_id.bytes, self._conflicts) / 2**32
            await asyncio.sleep(share * min(0.002 * 2 ** min(self._conflicts, 10), 1))

    async def _work(self, journal: Journal) -> None:
        unread = self._mail.unread
        while self._fault is None:
            while unread and not self._must_save:
                self._submit(journal, unread.popleft())
            ours = self.driving or await self._take_over(journal)
            errand = self._decide(journal) if self.driving else None

            if self._must_save:
                await self._save(journal, errand)
            elif unread:
                continue
            elif self._poked and not journal.staged:
                journal = await self._catch_up(journal)
            elif errand and not (
                journal.staged and (self._poked or after_commit(errand, journal.state))
            ):
                await self._run_errand(journal, errand)
            elif journal.staged:
                await self._save(journal, errand)
            elif ours:
                self._set_alarm(journal.state)
                await self._attention.sleep()
            elif self.summoned:  # and not to drive: this leaves the claim and the wake right
                await journal.save(Claim.RELEASE)
                self.summoned = False
            else:
                return
        raise self._fault

    async def _load(self, presume_new: bool = False) -> Journal:
        """Read the stream, or start it. Presuming it new saves a read, and at worst conflicts."""
        services, start, self._poked = self._services, self._mail.first_command(), False
        journal = None
        if not (presume_new and type(start) is ev.RunStarted):
            journal = await services.io.run(Journal.load, services, self.run_id)
        if journal is None:
            if type(start) is not ev.RunStarted:
                raise NotFound(f"there is no run {self.run_id}")
            journal = await Journal.start(services, self.run_id, start)
        state = journal.state
        if self.holding and state.driven and state.resumptions == self._resumptions:
            self._act(state)  # on a commit that went through although it raised
        elif self.driving:
            self.summoned = True
            self._step_down(Role.GUEST)
        self.journal = journal
        return journal

    async def _catch_up(self, journal: Journal) -> Journal:
        self._services.shelf.put(journal.state, journal.seq)
        journal = await self._load()
        self._must_save = self.driving  # which answers the poke
        return journal

    def _submit(self, journal: Journal, message: Mail) -> None:
        if not isinstance(message, Command):
            if type(message) is not ev.CodeMissing:  # it names no attempt, and its step keeps it
                self._mail.staged.append(message)
            self._must_save |= _is_precious(journal.state, message)
            journal.submit(message)
            return
        try:
            if message.account not in (None, journal.state.start.account):
                raise NotFound(f"there is no run {self.run_id}")
            self._scope.check(journal.state, message.event)
            journal.submit(message.event)
        except RefoldError as refusal:
            # The caller may have seen an item that another process opened since we last read.
            if isinstance(refusal, NotFound) and not (message.reread or self.holding):
                message.reread = True
                self._mail.staged.append(message)
                raise Conflict(self.run_id.bytes, "the stream may have moved on") from None
            message.answer(refusal)
            return
        if journal.staged:
            self._mail.staged.append(message)
            self._must_save = True
        else:
            message.answer()

    async def _take_over(self, journal: Journal) -> bool:
        """Stage the claim, and say whether the run is ours to drive, now or soon."""
        state = journal.state
        if self.role is Role.OUTBID or not await self._host.may_drive(self, state):
            return False
        if state.driven and state.crashes and not self._host.admit_suspect(self):
            return True
        if journal.seq:
            journal.submit(ev.RunResumed())
        if self._scope.agent(state) is None and not (state.stop or state.ending or state.blocked):
            journal.submit(ev.CodeMissing("agent", state.agent.definition.name))
        self.role, self._must_save, self._resumptions = Role.CLAIMING, True, state.resumptions
        return True

    def _step_down(self, role: Role) -> None:
        self.role = role
        self.summoned &= role is not Role.OUTBID
        self._attention.set_alarm(None)
        self._stop_step()

    def _stop_step(self) -> None:
        if self.step is not None:
            self.step.stop()
            self.step = None

    def _decide(self, journal: Journal) -> Errand | None:
        """Stage decisions, and calls' outcomes in their order. A closing runtime only records."""
        state, pausing = journal.state, self._host.pausing
        while True:
            errand = None if pausing else journal.advance()
            if self.step is None or self._must_save or (state.hooks_due and not pausing):
                break
            if (outcome := self.step.next_outcome()) is None:
                break
            self._submit(journal, outcome)
        if pausing and not self._must_save and (self._host.cutting_off or not state.in_flight):
            self._stop_step()
            journal.submit(ev.RunPaused())
            self._must_save = True
        return errand

    async def _run_errand(self, journal: Journal, errand: Errand) -> None:
        work = ERRANDS[errand](self._scope, journal.state)
        self._errand = errand
        try:
            findings = await self._attention.interruptibly(self.task, work)
        finally:
            saving, self._saving, self._errand = self._saving, None, None
        if saving is not None:
            await saving
        if findings is None:
            self._must_save = bool(journal.staged)  # the clock stands still until then
        for finding in findings or ():
            if isinstance(finding, Append):
                journal.beside.append(finding)
            else:
                journal.submit(finding)

    async def _save(self, journal: Journal, errand: Errand | None) -> None:
        state, claim = journal.state, Claim.GUEST
        if self.driving:
            paused = bool(journal.staged) and type(journal.staged[-1]) is ev.RunPaused
            resting = paused or (errand is None and state.status != "running")
            claim = Claim.RELEASE if resting else Claim.HOLD
        if await journal.save(claim):
            self._host.nudge()
        self._mail.acknowledge()
        self._must_save, self._conflicts = False, 0
        self.summoned &= claim is Claim.GUEST
        self._host.saved(self, state)
        if claim is Claim.HOLD:
            self.role = Role.HOLDING
            self._act(state)
        elif claim is Claim.RELEASE:
            self._step_down(Role.GUEST)

    def _act(self, state: RunState) -> None:
        """Start what the log says is in flight. The state is the committed one here."""
        self._set_alarm(state)
        if state.step is None:
            return
        if self.step is None or self.step.iteration != state.step.iteration:
            self._stop_step()
            self.step = StepActor(self, self._scope, state, self._on_delta, self._tell_late)
        self.step.state, tell = state, self.step.actor_ref.tell
        if state.step.intent is not None:
            tell(state.step.intent)
        for call in state.calls[state.answered :]:
            if call.status == "running":
                tell(ev.ToolStarted(state.step.iteration, call.index, call.attempt))
        if state.ending is not None:
            tell(state.ending)

    def _set_alarm(self, state: RunState) -> None:
        time = next_alarm(state) if self.holding and not self._host.pausing else None
        self._attention.set_alarm(time, interrupting=time == state.budget.deadline)

    def _on_delta(self) -> None:
        self._host.watchers.stir(self.run_id)

    def _tell_late(self, result: ev.ToolFinished) -> None:
        self._host.send(self.run_id, result)


def _is_precious(state: RunState, event: ev.Input) -> bool:
    """Whether an input should reach the disk before hooks run and more is staged: the result of
    an effect, since a crash would make it unknown, or a large one, since a record has a limit."""
    if type(event) is not ev.ToolFinished or event.call >= len(state.calls):
        return False
    small = type(event.content) is str and len(event.content) < SMALL_RESULT
    return state.calls[event.call].may_have_acted or not small
