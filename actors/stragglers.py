"""Calls that still run though their run has stopped waiting for them.

No process may ask a reconciler about one, since its effect may yet happen. So each holds an empty
stream of its own, which every process can see, and which falls free if this one dies.
"""

import asyncio
from contextlib import suppress

from refold.events.ids import RunId, derive
from refold.store.interface import ANY, Append, Claim, Held, StoreError
from refold.store.writer import Writer

Attempt = tuple[RunId, int, int, int]
"""The run, the step, the call and the number of the attempt."""


def _append(attempt: Attempt, claim: Claim) -> Append:
    return Append(derive("straggler", *attempt).bytes, ANY, 0, b"", None, claim)


class Stragglers:
    def __init__(self, writer: Writer) -> None:
        self._writer = writer
        self.running: set[Attempt] = set()
        self._claimed: set[Attempt] = set()
        self.tasks: set[asyncio.Task[None]] = set()

    def add(self, attempt: Attempt, call: asyncio.Task[None]) -> None:
        self.running.add(attempt)
        self.tasks.add(task := call.get_loop().create_task(self._outlast(attempt, call)))
        task.add_done_callback(self.tasks.discard)

    def claims(self, run_id: RunId) -> list[Append]:
        """What goes with each commit of a run. Append it before anything is awaited."""
        attempts = sorted(attempt for attempt in self.running if attempt[0] == run_id)
        self._claimed.update(attempts)
        return [_append(attempt, Claim.HOLD) for attempt in attempts]

    async def runs_anywhere(self, attempt: Attempt) -> bool:
        return attempt in self.running or not await self._release(attempt)

    async def _release(self, attempt: Attempt) -> bool:
        with suppress(Held):
            await self._writer.append([_append(attempt, Claim.RELEASE)])
            return True
        return False

    async def _outlast(self, attempt: Attempt, call: asyncio.Task[None]) -> None:
        await asyncio.wait([call])
        self.running.remove(attempt)
        while attempt in self._claimed:
            try:
                await self._release(attempt)
                self._claimed.remove(attempt)
            except StoreError:
                await asyncio.sleep(0.5)
