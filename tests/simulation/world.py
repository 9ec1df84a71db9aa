"""One simulation: a storm of faults, and then a calm in which everything must come to its end."""

import gc
import traceback
from collections import Counter
from hashlib import sha256
from uuid import UUID

from msgspec.structs import replace

from refold import NotFound, StoreError
from refold.actors.catalog import family
from refold.store.interface import DamagedLog, Erased, Refusal
from tests.simulation import cast
from tests.simulation.auditor import Auditor, Outside
from tests.simulation.memory import Disk
from tests.simulation.process import Process, stand_ins
from tests.simulation.scheduler import Scheduler
from tests.simulation.setting import MISHAPS, draw_setting
from tests.simulation.users import Users

MAX_FAULTS = 12


class World:
    def __init__(self, seed, **focus):
        self.seed, self.scheduler = seed, Scheduler(seed)
        self.random = self.scheduler.random
        self.setting = replace(draw_setting(self.random), **focus)
        self.disk, self.outside, self.processes = Disk(), Outside(), []
        self.auditor = Auditor(self)
        self.users = Users(self)
        self.story, self.faults = [], Counter()
        self.is_calm = self.is_erasing = False
        self._full_until = 0.0
        self._agenda = [
            getattr(self if name in MISHAPS else self.users, name) for name in self.setting.agenda
        ]

    def play(self, thoroughly):
        scheduler = self.scheduler
        self.auditor.knows(family(cast.agent(*self.setting.traits)))
        for has_code in self.setting.processes:
            self._boot(has_code)
        try:
            scheduler.run(0.02)
            while self._agenda and scheduler.failure is None:
                self._agenda.pop(0)()
                scheduler.run(scheduler.now + self.random.choice((0.01, 0.3, 3)))
            scheduler.run(scheduler.now + 3)
            self._calm_down()
            scheduler.run()
            self._check_processes_are_idle()
            self.auditor.conclude(thoroughly)
        except Exception as error:
            scheduler.fail(error)
        failure = scheduler.failure
        self.fingerprint = sha256(b"".join(r.body + r.stream for r in self.disk.records)).digest()
        for process in self.processes:
            process.bury()
        self.failure = failure

    def _calm_down(self):
        self.note(None, "no more faults")
        self.is_calm = True
        for process in self.processes[:]:
            if process.is_open and process.agents and not process.is_whole:
                self._close(process)

    def _check_processes_are_idle(self):
        for process in self.processes:
            if not process.dead:
                self.auditor.expect(process.is_open, f"stuck: {process} never opens or closes")
                host = process.runtime._opened
                busy = host and (host.actors or host.active or host.courier.tasks)
                self.auditor.expect(not busy, f"stuck: {process} still has an actor")
                self.auditor.expect(not process.is_waiting, f"stuck: a caller waits in {process}")

    # What the other parts ask and report

    def note(self, process, what):
        self.story.append((self.scheduler.now, process, what))

    def fault(self, name):
        if name not in self.setting.rates or self.is_calm or self.faults.total() >= MAX_FAULTS:
            return False
        if strikes := self.scheduler.chance(self.setting.rates[name]):
            self._strike(None, name)
        return strikes

    def _strike(self, process, name):
        self.faults[name] += 1
        self.note(process, f"FAULT: {name}")

    def duration(self):
        """Of a call to the outside. A slow one may pass its timeout, or an ending run's grace."""
        if self.fault("slow call"):
            return self.random.choice((0.4, 0.4, 2, 8)) * self.random.random()
        return self.scheduler.latency()

    def preempt(self):
        self.scheduler.preempt(self.setting.preemption)

    def is_full(self):
        return self.scheduler.now < self._full_until

    def is_cautious(self, state):
        while state.start.parent:
            stream = state.start.parent.run_id.bytes
            state = self.auditor.runs.get(stream) or self.auditor.erased[stream]
        return state.start.fork is not None

    def committed(self, process, plan):
        self.note(process, plan)
        try:
            self.auditor.committed(process, plan)
        except Exception as error:
            self.scheduler.fail(error)
        self.users.notice(plan.rows)
        self.disk_changed()
        # Things happen most where the log is moving, since that is where the races are.
        if self._agenda and self.auditor.runs and self.scheduler.chance(self.setting.pace):
            self.scheduler.after(self.scheduler.latency(), self._agenda.pop(0))

    def note_refusals(self, process, outcomes):
        for outcome in outcomes:
            if isinstance(outcome, Refusal):
                self.note(process, repr(outcome))

    def disk_changed(self):
        for process in self.processes:
            if not process.dead:
                process.disk_changed()

    def complain(self, what, error):
        """The runtime logs a failure. Only those that were injected or asked for are in order."""
        self.note(None, f"{what}: {error!r}")
        expected = what == "a sender raised" or isinstance(error, StoreError | NotFound | Erased)
        if isinstance(error, DamagedLog) or not expected:
            self.scheduler.fail(error)

    # Processes, and what befalls them

    def _boot(self, has_code):
        lacking = None
        if self.faults and not self.is_calm and self.scheduler.chance(0.1):
            lacking = self.random.choice(self.setting.menu)
        process = Process(
            self,
            len(self.processes) + 1,
            [cast.agent(*self.setting.traits, lacking)] if has_code else [],
            cast.SENDERS if has_code else (),
            self.setting.skew * self.random.random(),
            max_active=self.setting.max_active,
            close_timeout=self.random.choice((0, 0.01, 1)),
        )
        process.is_whole = lacking is None
        self.processes.append(process)

        async def boot():
            try:
                await process.runtime.aopen()
            except StoreError:
                self.scheduler.after(0, self._replace, process)
                return
            self.note(process, f"opens, lacking {lacking}" if has_code else "opens, with no code")
            process.is_open = True
            if self.is_calm and not process.is_whole:
                self._close(process)

        process.spawn(boot())

    def _replace(self, process):
        if not process.dead:
            process.kill()
            delay = self.random.choice((0, 0.1, 1)) * self.random.random()
            self.scheduler.after(delay, self._boot, bool(process.agents))

    def _victim(self, name):
        able = [each for each in self.processes if each.is_open and each.frozen is None]
        owners = {head.owner for head in self.disk.heads.values()}
        able = [each for each in able if each.number in owners] or able
        victim = self.random.choice(able) if able else None
        if victim is not None:
            self._strike(victim, name)
        return victim

    def crash(self, process=None):
        if process := process or self._victim("crash"):
            self.note(process, "dies")
            self._replace(process)

    def close(self):
        if process := self._victim("close"):
            self._close(process)

    def _close(self, process):
        async def close():
            await process.runtime.aclose()
            self.note(process, "has closed")
            self.scheduler.after(1e-3, self._replace, process)

        process.is_open = False
        process.spawn(close())

    def freeze(self):
        """Stopped, but alive: it keeps what it holds."""
        if process := self._victim("freeze"):
            process.freeze()
            self.scheduler.after(self.random.choice((0.1, 2)) * self.random.random(), process.thaw)

    def cut_off(self):
        """Stopped for so long that the log's server takes it for dead. Then it goes on."""

        def thaw():
            if not process.dead:
                self.note(process, "thaws")
                process.store.reconnect()
                process.thaw()
                self.disk_changed()

        if process := self._victim("cut off"):
            process.freeze()
            process.was_cut_off = True
            self.disk.end(process.number)
            self.disk_changed()
            self.scheduler.after(self.random.choice((0.1, 2)) * self.random.random(), thaw)

    def fill_disk(self):
        self._strike(None, "full disk")
        self._full_until = self.scheduler.now + self.random.choice((0.05, 1)) * self.random.random()

    # Reports

    def problem(self):
        failure = self.failure
        if isinstance(failure, BaseException):
            return "".join(traceback.format_exception(failure)).strip()
        return failure

    def lines(self):
        for time, process, what in self.story:
            for line in [what] if isinstance(what, str) else _describe(what):
                yield f"{time:10.5f} {process or ''!s:<10} {line}"


def _describe(plan):
    for stream, head in plan.heads.items():
        held = f"held by {head.owner}" if head.owner else "due" if head.wake else "at rest"
        yield f"commits {UUID(bytes=stream)}, {'erased' if head.erased else held}"
        for record in plan.records:
            if record.stream == stream and b"agent_defined" not in record.body:
                yield f"    {record.seq}: {record.body.decode()}"


def simulate(seeds, *, thoroughly=False, **focus):
    """Play each seed, and yield its world. The collector runs only between them: at any other
    moment, what it frees could make one play of a seed differ from the next."""
    world = None
    gc.collect()
    gc.freeze()
    gc.disable()
    try:
        with stand_ins(lambda: world):
            for seed in seeds:
                world = World(seed, **focus)
                world.play(thoroughly or seed % 16 == 0)
                yield world
                if seed % 32 == 0:
                    gc.collect()
    finally:
        gc.enable()
        gc.unfreeze()
