"""A handle on one run."""

import asyncio
from collections.abc import AsyncIterator, Generator, Iterator
from contextlib import suppress
from itertools import chain
from typing import Any, Unpack

from msgspec.structs import replace

from refold.actors import following
from refold.actors.bridge import Bridge, blocking, on_loop
from refold.actors.dispatcher import Dispatcher
from refold.actors.following import Chunk
from refold.actors.forking import ForkOptions, start_fork
from refold.actors.inputs import UserInput, check_name, messages_of
from refold.agents.agent import Agent
from refold.events.codec import storable
from refold.events.errors import InvalidInput
from refold.events.ids import RunId
from refold.events.run import CancelRequested, MessageSent
from refold.projections.results import RunResult


class RunHandle:
    """The run goes on whether or not anyone keeps this. `await handle` is `wait` in async code."""

    def __init__(
        self, bridge: Bridge, dispatcher: Dispatcher, run_id: RunId, agent: Agent | str
    ) -> None:
        self.run_id = run_id
        self._bridge, self._dispatcher, self._agent = bridge, dispatcher, agent
        self._name = agent if isinstance(agent, str) else agent.name

    def __repr__(self) -> str:
        return f"<RunHandle {self.run_id}>"

    def __await__(self) -> Generator[Any, None, RunResult]:
        return self._bridge.cross(self._wait).__await__()

    def wait(self, timeout: float | None = None) -> RunResult:
        """Return when the run has finished or waits for a person, or raise `TimeoutError`."""
        return self._bridge.block(lambda: asyncio.wait_for(self._wait(), timeout))

    async def _wait(self) -> RunResult:
        result = await following.wait(self._dispatcher, self.run_id, self._name)
        agent = self._agent
        if isinstance(agent, str) or agent.name != result.agent:
            agent = self._dispatcher.services.catalog.agents.get(result.agent, agent)
        ended_itself = result.reason is not None and result.reason.code == "end_turn"
        if isinstance(agent, Agent) and agent.output_type is not None and ended_itself:
            with suppress(InvalidInput):  # the type has changed since: the text is still the answer
                return replace(result, output=agent.output_type.parse(result.output))
        return result

    @on_loop
    async def acancel(self, reason: str = "", *, by: str | None = None) -> None:
        """Abort the run and its sub-agents, keeping what is done. Harmless if it has ended."""
        if by is not None:
            check_name("`by`, the name of who cancels,", by)
        await self._dispatcher.send(self.run_id, storable(CancelRequested(reason, by)))

    @on_loop
    async def asend(self, message: UserInput) -> None:
        """Give an unfinished run a message, which the model sees in its next request."""
        await self._dispatcher.send(self.run_id, storable(MessageSent(messages_of(message))))

    @on_loop
    async def afork(self, at: int, **options: Unpack[ForkOptions]) -> "RunHandle":
        """Start a run that shares this one's steps before `at`, and asks the model from there.

        It has a thread of its own, and asks for approval before any call that is not a read.
        """
        run_id, agent = await start_fork(self._dispatcher, self.run_id, self._agent, at, options)
        return RunHandle(self._bridge, self._dispatcher, run_id, agent)

    fork = blocking(afork)
    cancel = blocking(acancel)
    send = blocking(asend)

    def astream(self, after: str | None = None) -> AsyncIterator[Chunk]:
        """The run's chunks from its start, or after a position, until `wait` would return."""
        batches = following.stream(
            self._dispatcher, self._name, following.Reader(self.run_id, after)
        )

        async def flattened() -> AsyncIterator[Chunk]:
            while chunks := await self._bridge.cross(_next_batch, batches):
                for chunk in chunks:
                    yield chunk

        return flattened()

    def stream(self, after: str | None = None) -> Iterator[Chunk]:
        """The blocking form of `astream`."""
        batches = following.stream(
            self._dispatcher, self._name, following.Reader(self.run_id, after)
        )
        return chain.from_iterable(iter(lambda: self._bridge.block(_next_batch, batches), []))


async def _next_batch(batches: AsyncIterator[list[Chunk]]) -> list[Chunk]:
    return await anext(batches, [])
