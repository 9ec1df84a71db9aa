"""A simulated process: a real `Runtime` on a virtual loop, with stand-ins for its threads."""

import asyncio
from contextlib import ExitStack, contextmanager
from contextvars import copy_context
from functools import partial
from types import GeneratorType
from unittest.mock import patch

from refold import Runtime, StoreError
from refold.actors import courier, dispatcher, logs, run, runtime, services, tool
from refold.actors.audit import erasing
from tests.simulation.memory import MemoryStore
from tests.simulation.scheduler import EPOCH, Handle, Loop


class Process(Loop):
    def __init__(self, world, number, agents, senders, skew, **options):
        super().__init__(world.scheduler, skew)
        self.world, self.number, self.agents = world, number, agents
        self.store = MemoryStore(world.disk, number, self._before_read, self._after_commit)
        self.runtime = Runtime(
            self.store, agents, senders=senders, deps=self, observers=[self], **options
        )
        self.is_open = self.is_waiting = self.is_whole = False
        self.was_cut_off = False
        self.pictures = {}
        """What the log says of each run, just after this process's last append to it."""
        self._poll = self._poll_alarm = None
        self._polled, self._idle = -1, False

    def __repr__(self):
        return f"process {self.number}"

    @property
    def is_past_its_claims(self):
        """Whether it was cut off from the log, or is closing and out of patience. What it has
        under way then goes on for a moment, and nothing can tell it to stop sooner."""
        host = self.runtime._opened
        return self.was_cut_off or (host is not None and host.cutting_off)

    def kill(self):
        self.dead, self.is_open = True, False
        self.store.close()
        self.world.disk_changed()

    def spawn(self, coroutine):
        self.create_task(coroutine).add_done_callback(self._check_task)

    def _check_task(self, task):
        if error := asyncio.CancelledError() if task.cancelled() else task.exception():
            self.scheduler.fail(error)

    def _before_read(self, kind):
        self.world.preempt()
        if self.world.fault(f"failed {kind}"):
            self._polled = -1
            raise StoreError("the read failed")

    def _after_commit(self, plan):
        self.world.committed(self, plan)

    # As an observer

    def committed(self, state, events, time):
        self.world.auditor.compare_live(self, state, time)

    def entering(self, run_id, step, call):
        pass

    def left(self, run_id):
        pass

    # Threads

    def run_in_executor(self, executor, function, *arguments):
        return Threads(1, "executor").run(function, *arguments)

    def later(self, callback, *arguments):
        self.scheduler.after(self.scheduler.latency(), callback, *arguments, loop=self)

    # Polls that could find nothing are left out, so that hours pass at no cost, and so that a
    # simulation ends when there is nothing left to do.

    def call_later(self, delay, callback, *arguments, context=None):
        if getattr(callback, "__func__", None) is not dispatcher.Dispatcher.nudge:
            return super().call_later(delay, callback, *arguments, context=context)
        self._poll = Handle(self, callback, arguments, copy_context())
        self._set_poll_alarm(delay)
        return self._poll

    def _set_poll_alarm(self, delay):
        if self._poll_alarm is not None:
            self._poll_alarm.cancel()
        self._idle = False
        self._poll_alarm = self.scheduler.after(delay, self._consider_polling, loop=self)

    def _consider_polling(self):
        disk, poll = self.world.disk, self._poll
        if poll.callback is None:
            return
        host = poll.callback.__self__
        wakes = disk.wakes([*host.services.catalog.agents, *host.courier._senders])
        wait = min(wakes)[0] / 1e6 - EPOCH - self.time() - self.skew if wakes else None
        poked = any(head.poked and head.owner == self.number for head in disk.heads.values())
        if self._polled != disk.version or poked or (wait is not None and wait <= 0):
            self._polled = disk.version
            self.make_ready(poll)
            return
        if wait is not None:
            self._set_poll_alarm(wait + self._phase())
        self._idle = True

    def disk_changed(self):
        if self._poll is not None and self._idle:
            self._set_poll_alarm(self._phase())

    def _phase(self):
        return 1e-5 + self.scheduler.random.random() * dispatcher.POLL_SECONDS


def _resolve(future, outcome):
    if not future.done():
        (future.set_exception if isinstance(outcome, Exception) else future.set_result)(outcome)


class Threads:
    """In place of `Pool`. A job starts late and reports late. If it returns a generator, that
    yields the seconds for which the thread is busy, and nothing can stop it but a crash."""

    def __init__(self, size, name):
        self._process = asyncio.get_running_loop()

    busy = False  # a simulated process ends with its runtime, so nothing lingers

    def run(self, function, /, *arguments, **options):
        future = self._process.create_future()
        self._process.later(self._start, future, partial(function, *arguments, **options))
        return future

    def _start(self, future, work):
        if not future.cancelled():
            self._advance(future, work)

    def _advance(self, future, work, thread=None):
        process = self._process
        try:
            outcome = work()
        except StopIteration as end:
            outcome = end.value
        except Exception as error:
            outcome = error
        else:
            if thread is not None:
                process.scheduler.after(outcome, self._advance, future, work, thread, loop=process)
                return
            if isinstance(outcome, GeneratorType):
                self._advance(future, outcome.__next__, outcome)
                return
        process.later(_resolve, future, outcome)

    def close(self):
        pass


class GroupWriter:
    """In place of `Writer`: the same order and grouping, and every way for a commit to go wrong."""

    def __init__(self, store, loop_may_block):
        self._process, self._store = asyncio.get_running_loop(), store
        self._waiting, self._busy, self._closed = [], False, False

    def append(self, batch):
        future = self._process.create_future()
        if self._closed:
            future.set_exception(StoreError("the log is closed"))
            return future
        self._waiting.append((batch, future))
        if not self._busy:
            self._busy = True
            self._process.later(self._commit)
        return future

    def _commit(self):
        process, world = self._process, self._process.world
        group, self._waiting = self._waiting, []
        if world.fault("crash before a commit"):
            return world.crash(process)
        results = [StoreError("the commit failed") for _ in group]
        if group and not (world.is_full() or world.fault("failed commit")):
            outcomes = self._store.commit([batch for batch, _ in group])
            world.note_refusals(process, outcomes)
            if world.fault("crash after a commit"):
                return world.crash(process)
            if not world.fault("uncertain commit"):
                results = outcomes
        return process.later(self._acknowledge, group, results)

    def _acknowledge(self, group, results):
        for (_, future), result in zip(group, results, strict=True):
            _resolve(future, result)
        self._busy = bool(self._waiting)
        if self._busy:
            self._process.later(self._commit)

    def close(self):
        self._closed = True
        if self._waiting:
            self._commit()


@contextmanager
def stand_ins(current):
    """Cut the runtime off from real time, threads and files. `current()` is the world."""

    class Time:
        def __getattr__(self, name):
            return getattr(current().scheduler, name)

    def complain(what, error, *ids):
        current().complain(what, error)

    with ExitStack() as stack:
        for module, name, value in (
            (runtime, "open_store", lambda store, create: store),
            (logs, "_heard", lambda level: False),
            (services, "Pool", Threads),
            (services, "Writer", GroupWriter),
            (services, "time", Time()),
            (erasing, "time", Time()),
            (tool, "perf_counter_ns", lambda: current().scheduler.time_ns()),
            *((each, "log_failure", complain) for each in (run, dispatcher, courier, services)),
        ):
            stack.enter_context(patch.object(module, name, value))
        yield
