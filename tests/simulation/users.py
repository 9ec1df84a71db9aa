"""The callers and the people of a simulation. They use the public calls, and check the answers."""

from contextlib import suppress

from refold import (
    AlreadyDecided,
    InvalidInput,
    Log,
    NotFound,
    RunId,
    RuntimeClosed,
    StoreError,
    audit,
)
from refold.actors.settling import STILL_RUNNING
from refold.events.run import Event
from refold.projections.index import decode_item, facet
from refold.projections.loading import Loader
from refold.store.interface import Erased
from tests.simulation.memory import MemoryStore

PENDING = b"p" + facet()
INTERRUPTED = (StoreError, RuntimeClosed)
REFUSED = (AlreadyDecided, NotFound, Erased)


class Users:
    def __init__(self, world):
        self._world, self._random, self._auditor = world, world.random, world.auditor
        self._setting, self._account = world.setting, world.setting.account
        self._count = 0
        self._seen = set()

    def _name(self, kind):
        self._count += 1
        return f"{kind}-{self._count:03}"

    def _call(self, what, request, *, needs_code=False, patience=0):
        """Make a request through some open process. After an error, perhaps make it again."""
        world = self._world
        able = [
            each for each in world.processes if each.is_open and (each.agents or not needs_code)
        ]
        if not able:
            world.scheduler.after(0.05, lambda: self._call(what, request, needs_code=needs_code))
            return
        process = self._random.choice(able)

        async def call():
            world.note(process, what)
            try:
                await request(process)
            except (*INTERRUPTED, *REFUSED) as error:
                world.note(process, f"{what}: {error!r}")
                if isinstance(error, INTERRUPTED) and patience:
                    self._call(what, request, needs_code=needs_code, patience=patience - 1)

        process.spawn(call())

    def _state(self, run_id):
        return self._auditor.runs.get(run_id.bytes) or self._auditor.erased.get(run_id.bytes)

    def _some_run(self):
        runs = list(self._auditor.runs.values())
        going = [state for state in runs if not state.finished]
        return self._random.choice(going or runs) if runs else None

    def _acknowledge(self, holds, what):
        self._auditor.expect(holds, f"P1: {what} was acknowledged, and is not on disk")

    # Callers

    def start(self):
        secret, thread = self._name("secret"), self._random.choice(self._setting.threads)
        run_id = RunId.of(self._name("run"))

        async def start(process):
            options = {"run_id": run_id, "thread": thread, "account": self._account}
            handle = await process.runtime.astart(process.agents[0], secret, **options)
            self._acknowledge(self._state(run_id), "a start")
            await self._wait(process, handle)

        for _ in range(1 + self._world.scheduler.chance(0.1)):
            self._call(f"start {run_id}", start, needs_code=True, patience=1)

    async def _wait(self, process, handle):
        # One at a time: the order in which waiters wake depends on their addresses in memory.
        if process.is_waiting:
            return
        process.is_waiting = True
        try:
            if self._world.scheduler.chance(0.25):
                await self._follow(handle)
            result = await handle
            if result.status != "waiting":
                state = self._state(handle.run_id)
                self._acknowledge(state.status == result.status, "a result")
        finally:
            process.is_waiting = False

    async def _follow(self, handle):
        seen = [chunk.event async for chunk in handle.astream()]
        seen = [event for event in seen if isinstance(event, Event)]
        recorded = self._auditor.events[handle.run_id.bytes]
        self._acknowledge(seen == recorded[: len(seen)], "a streamed event")

    def cancel(self):
        async def cancel(process):
            await (await process.runtime.aget(run.id)).acancel("enough")
            self._acknowledge(run.stop or run.ending, "a cancel")

        if run := self._some_run():
            self._call(f"cancel {run.id}", cancel, patience=1)

    def send(self):
        text = self._name("message")

        async def send(process):
            await (await process.runtime.aget(run.id)).asend(text)
            count = sum(message.text == text for message in (*run.inbox, *run.messages))
            self._acknowledge(count == 1, "a message")

        if run := self._some_run():
            self._call(f"send to {run.id}", send)

    def fork(self):
        run_id = RunId.of(self._name("fork"))

        async def fork(process):
            source = await process.runtime.aget(run.id)
            handle = await source.afork(self._random.randrange(run.steps or 1), run_id=run_id)
            self._acknowledge(self._state(run_id), "a fork")
            await self._wait(process, handle)

        if run := self._some_run():
            self._call(f"fork {run.id} as {run_id}", fork)

    def erase(self):
        """From a shell, beside the runtimes."""
        world, run = self._world, self._some_run()
        if run is None or world.is_erasing:
            return
        if world.scheduler.paused:  # it may be a thread that the erasure would have to wait for
            world.scheduler.after(1e-3, self.erase)
            return
        while run.start.parent:
            run = self._state(run.start.parent.run_id)
        thread = run.start.thread
        wanted = {"thread": thread} if thread else {"run_id": run.id}
        if self._account and world.scheduler.chance(0.3):
            wanted = {}
        store = MemoryStore(
            world.disk,
            0,
            lambda _: world.preempt(),
            lambda plan: world.committed(None, plan),
        )
        world.note(None, f"erase {wanted}")
        world.is_erasing = True
        with suppress(StoreError):  # a frozen process may hold a run for too long
            audit.erase(Log(Loader(store)), account=self._account or "", force=True, **wanted)
            self._auditor.expect(run.id.bytes in self._auditor.erased, "P6: a run was not erased")
        world.is_erasing = False

    # People

    def notice(self, rows):
        for key, row in rows.items():
            if row and key.startswith(PENDING) and key not in self._seen:
                self._seen.add(key)
                for _ in range(self._random.choice((1, 1, 2))):
                    delay = self._setting.hesitation * self._random.random()
                    self._world.scheduler.after(delay, self._decide, key, decode_item(row))

    def _decide(self, key, item):
        world = self._world
        if key in world.disk.rows:
            world.scheduler.after(1, self._decide, key, item)
        elif world.scheduler.chance(0.8):
            return
        method, options = self._make_up_mind(item)

        async def decide(process):
            try:
                await getattr(process.runtime, method)(item.id, by="bo", **options)
            except InvalidInput as error:
                if STILL_RUNNING in str(error):
                    return
                raise
            self._acknowledge(key not in world.disk.rows, "a decision")

        self._call(f"{method} {item.id} {options}", decide)

    def _make_up_mind(self, item):
        agrees = self._world.scheduler.chance(0.75)
        if item.kind in ("approval", "question") and not agrees:
            return "areject", {}
        if item.kind == "approval":
            return "aapprove", {}
        if item.kind == "question":
            return "aanswer", {"answer": "yes"}
        subject = self._auditor.subjects.get(item.id)
        if subject and self._world.outside.call_off(*subject):
            return "asettle", {"result": "done"}
        return "asettle", {"retry": True} if agrees else {"error": "it did not happen"}
