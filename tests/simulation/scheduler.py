"""Virtual time, and event loops that run on it. All chance comes from one seeded generator."""

import asyncio
from collections import deque
from contextlib import suppress
from contextvars import copy_context
from heapq import heappop, heappush
from itertools import count
from random import Random

EPOCH = 1_800_000_000
MAX_STEPS = 60_000
PASS_SECONDS = 20e-6


class Handle:
    __slots__ = ("arguments", "callback", "context", "loop")

    def __init__(self, loop, callback, arguments, context=None):
        self.loop, self.callback, self.arguments, self.context = loop, callback, arguments, context

    def cancel(self):
        self.callback = None


class Scheduler:
    """Also stands in for the module `time`."""

    def __init__(self, seed):
        self.random = Random(seed)
        self.now = 0.0
        self.steps = 0
        self.failure = None
        self._heap = []
        self._order = count()
        self.paused = 0
        """How many threads stand still further up the stack, until what runs now is done."""
        self._lag = self.random.choice((0.0, 0.02, 0.15))

    def fail(self, problem):
        """Not an exception, since the runtime catches whatever tools and models raise."""
        self.failure = self.failure or problem

    def chance(self, probability):
        return self.random.random() < probability

    def latency(self):
        """Mostly a few passes of a loop, sometimes a commit's time, and now and then a poll's."""
        draw = self.random.random()
        scale = 0.12 if draw < self._lag else 2e-3 if draw < 0.5 else 1e-4
        return self.random.random() * scale

    def after(self, delay, callback, *arguments, loop=None):
        """What is given a loop stands still while that is frozen, and dies with it."""
        handle = Handle(loop, callback, arguments)
        self.schedule(self.now + delay, handle)
        return handle

    def schedule(self, time, handle):
        heappush(self._heap, (time, next(self._order), handle))

    def is_next(self, time):
        return not self._heap or self._heap[0][0] > time

    def run(self, until=float("inf")):
        """Until that time, a failure, or nothing is left to happen."""
        heap = self._heap
        while heap and heap[0][0] <= until and self.failure is None:
            time, _, handle = heappop(heap)
            loop = handle.loop
            if handle.callback is None or (loop is not None and loop.dead):
                continue
            self.now = max(time, self.now)
            if loop is not None and loop.frozen is not None:
                loop.frozen.append(handle)
            elif handle.context is not None:
                loop.make_ready(handle)
            else:
                self.count_step()
                handle.callback(*handle.arguments)

    def count_step(self):
        self.steps += 1
        if self.steps > MAX_STEPS:
            self.fail("stuck: it never comes to rest")

    def sleep(self, seconds):
        """Blocking code stands still, and everything else goes on."""
        until = self.now + seconds
        self.paused += 1
        self.run(until)
        self.paused -= 1
        self.now = max(self.now, until)

    def preempt(self, probability):
        """Perhaps take the processor from a thread, between two of its reads."""
        if self.paused < 2 and asyncio._get_running_loop() is None and self.chance(probability):
            self.sleep(self.latency())

    def monotonic(self):
        return self.now

    def time_ns(self):
        loop = asyncio._get_running_loop()
        return EPOCH * 10**9 + int((self.now + (loop.skew if loop else 0)) * 1e9)


class Loop(asyncio.AbstractEventLoop):
    """Runs its callbacks in asyncio's order. Between two passes, anything else may happen."""

    def __init__(self, scheduler, skew=0.0):
        self.scheduler, self.skew = scheduler, skew
        self.dead = False
        self.frozen = None
        """While it is frozen, what has fallen due."""
        self._ready = deque()
        self._awake = False
        self._tasks = []

    def time(self):
        return self.scheduler.now

    def get_debug(self):
        return False

    def create_future(self):
        return asyncio.Future(loop=self)

    def create_task(self, coroutine, *, name=None, context=None):
        task = asyncio.Task(coroutine, loop=self, context=context)
        self._tasks.append(task)
        return task

    def call_soon(self, callback, *arguments, context=None):
        handle = Handle(self, callback, arguments, copy_context() if context is None else context)
        self.make_ready(handle)
        return handle

    def call_later(self, delay, callback, *arguments, context=None):
        return self.call_at(self.time() + delay, callback, *arguments, context=context)

    def call_at(self, when, callback, *arguments, context=None):
        handle = Handle(self, callback, arguments, copy_context() if context is None else context)
        self.scheduler.schedule(when, handle)
        return handle

    def call_exception_handler(self, context):
        if not self.dead:
            self.scheduler.fail(context.get("exception") or context["message"])

    def make_ready(self, handle):
        self._ready.append(handle)
        if not self._awake:
            self._awake = True
            self.scheduler.after(0, self._run, loop=self)

    def _run(self):
        scheduler, ready = self.scheduler, self._ready
        asyncio._set_running_loop(self)
        try:
            while scheduler.failure is None:
                for _ in range(len(ready)):
                    handle = ready.popleft()
                    if handle.callback is not None:
                        handle.context.run(handle.callback, *handle.arguments)
                if not ready:
                    self._awake = False
                    return
                if not scheduler.is_next(scheduler.now + PASS_SECONDS):
                    scheduler.after(PASS_SECONDS, self._run, loop=self)
                    return
                scheduler.now += PASS_SECONDS
                scheduler.count_step()
        finally:
            asyncio._set_running_loop(None)

    def freeze(self):
        self.frozen = []

    def thaw(self):
        due, self.frozen = self.frozen or (), None
        for handle in due:
            self.scheduler.schedule(self.scheduler.now, handle)

    def bury(self):
        """Unwind its tasks now, so that the collector does not do that in another simulation."""
        self.dead = True
        asyncio._set_running_loop(self)
        for task in self._tasks:
            while task.get_coro().cr_frame is not None:
                with suppress(BaseException):
                    task.get_coro().close()
        asyncio._set_running_loop(None)
