"""SDK clients, one for each event loop, since a connection pool belongs to its loop."""

import asyncio
from collections.abc import AsyncGenerator, AsyncIterator, Callable
from contextlib import asynccontextmanager
from dataclasses import dataclass, field
from typing import Any


@dataclass
class _Slot:
    making: asyncio.Lock = field(default_factory=asyncio.Lock)
    client: Any = None
    keeper: AsyncGenerator[None, None] | None = None
    borrowers: int = 0
    retired: bool = False

    async def close_if_done(self) -> None:
        if self.retired and not self.borrowers and self.keeper is not None:
            await self.keeper.aclose()


class Clients:
    """Makes a loop's client on first use, and closes it on request or with the loop."""

    def __init__(self, make: Callable[[], Any]) -> None:
        self._make = make
        self._slots: dict[asyncio.AbstractEventLoop, _Slot] = {}

    @asynccontextmanager
    async def borrow(self) -> AsyncIterator[Any]:
        loop = asyncio.get_running_loop()
        slot = self._slots.get(loop)
        if slot is None:
            for other in list(self._slots):
                if other.is_closed():
                    self._slots.pop(other, None)
            slot = self._slots[loop] = _Slot()
        slot.borrowers += 1
        try:
            async with slot.making:
                if slot.client is None:
                    # Importing an SDK and loading certificates would stall the loop.
                    slot.client = await asyncio.to_thread(self._make)
                    slot.keeper = self._keep(loop, slot)
                    await anext(slot.keeper)
            yield slot.client
        finally:
            slot.borrowers -= 1
            await slot.close_if_done()

    async def aclose(self) -> None:
        """Close this loop's client, once any streams of another runtime have ended."""
        if slot := self._slots.pop(asyncio.get_running_loop(), None):
            slot.retired = True
            await slot.close_if_done()

    async def _keep(
        self, loop: asyncio.AbstractEventLoop, slot: _Slot
    ) -> AsyncGenerator[None, None]:
        """A generator, because a loop that shuts down closes those that were started on it."""
        try:
            yield
        finally:
            if self._slots.get(loop) is slot:
                del self._slots[loop]
            await slot.client.close()
