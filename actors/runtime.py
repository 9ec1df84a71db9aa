"""The runtime: what a host opens to run agents on a log."""

import asyncio
import os
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, Self, TypedDict, Unpack
from uuid import UUID

from msgspec import UNSET, UnsetType

from refold.actors.bridge import Bridge, blocking, on_loop
from refold.actors.dispatcher import Dispatcher
from refold.actors.handle import RunHandle
from refold.actors.inputs import UserInput, check_name, item_address, messages_of
from refold.actors.observers import Observer
from refold.actors.projecting import Projectors
from refold.actors.services import Services
from refold.actors.settling import vet
from refold.actors.stats import Gauges, Stats
from refold.agents.agent import Agent
from refold.agents.sender import Sender, by_destination
from refold.agents.tool import content_of
from refold.events.codec import storable
from refold.events.definitions import Effort
from refold.events.errors import InvalidInput, RuntimeClosed
from refold.events.ids import RunId
from refold.events.messages import Content
from refold.events.run import Changes, Choice, Decided, RunStarted
from refold.events.values import plain, to_json
from refold.projections.log import Log
from refold.projections.results import RunResult, read_summary
from refold.projections.views.crew import refuse_in_a_hand
from refold.projections.views.definition import Projection
from refold.store.opening import open_store


class RunOptions(TypedDict, total=False):
    run_id: UUID | str | None
    """Submitting the same id again, with the same input, joins the run."""
    thread: str | None
    """Runs of one thread take turns, and each has the history of those before it."""
    account: str | None
    effort: Effort


class Runtime:
    """Opening it resumes the unfinished runs of its agents. Many processes can share a log.

    Under `with`, it has a loop of its own; under `async with`, it uses the host's. Each blocking
    method has an awaitable twin whose name starts with `a`, and any thread may call either.
    """

    def __init__(
        self,
        log: str | os.PathLike[str],
        agents: Iterable[Agent] = (),
        *,
        senders: Iterable[Sender] = (),
        projections: Iterable[Projection[Any]] = (),
        deps: Any = None,
        observers: Iterable[Observer] = (),
        max_active: int = 10_000,
        max_threads: int = 64,
        close_timeout: float = 30,
    ) -> None:
        self._location, self._agents, self._deps = log, list(agents), deps
        self._max_active, self._max_threads = max_active, max_threads
        self._close_timeout, self._observers = close_timeout, tuple(observers)
        self._senders = by_destination(senders)
        self._projectors = Projectors(projections)
        self._bridge = Bridge()
        self._opened: Dispatcher | None = None
        if min(max_active, max_threads) < 1:
            raise InvalidInput("max_active and max_threads must be at least 1")
        named: dict[str, Agent] = {}
        for agent in self._agents:
            if not isinstance(agent, Agent):
                raise InvalidInput(f"{agent!r} is not an Agent")
            if named.setdefault(agent.name, agent) is not agent:
                raise InvalidInput(f"two agents are named {agent.name!r}")

    @property
    def log(self) -> Log:
        return self._dispatcher.services.log

    @property
    def _dispatcher(self) -> Dispatcher:
        if self._opened is None:
            raise RuntimeClosed("the runtime is not open: use `with Runtime(...)`, or `async with`")
        return self._opened

    # Opening and closing

    def __enter__(self) -> Self:
        self._bridge.start_loop()
        try:
            self._bridge.block(self._open)
        except BaseException:
            self._bridge.detach()
            raise
        return self

    async def __aenter__(self) -> Self:
        self._bridge.borrow_loop()
        try:
            await self._open()
        except BaseException:
            self._bridge.detach()
            raise
        return self

    def __exit__(self, kind: object, error: BaseException | None, trace: object) -> None:
        if self._bridge.is_open:
            try:
                self._bridge.block(self._close, error is None)
            finally:
                self._bridge.detach()

    async def __aexit__(self, kind: object, error: BaseException | None, trace: object) -> None:
        if self._bridge.is_open:
            try:
                await self._bridge.cross(self._close, error is None)
            finally:
                self._bridge.detach()

    open = __enter__
    aopen = __aenter__

    def close(self) -> None:
        """Let runs finish, within `close_timeout`. The rest go on when the log is next opened."""
        self.__exit__(None, None, None)

    async def aclose(self) -> None:
        await self.__aexit__(None, None, None)

    async def _open(self) -> None:
        refuse_in_a_hand()
        store = await asyncio.to_thread(open_store, self._location, create=True)
        services = Services(
            store, self._deps, self._max_threads, self._observers, self._bridge.owns_loop
        )
        dispatcher = Dispatcher(services, self._max_active, self._senders)
        try:
            await self._projectors.open(self._location)
            await dispatcher.open(self._agents)
        except BaseException:
            await self._projectors.close()
            await dispatcher.close(0, finish_runs=False)
            raise
        self._opened, self._gauges = dispatcher, Gauges(store, self._projectors.projections)

    async def _close(self, finish_runs: bool) -> None:
        try:
            await self._dispatcher.close(self._close_timeout, finish_runs=finish_runs)
        finally:
            self._opened = None
            await self._projectors.close()

    @on_loop
    async def astats(self) -> Stats:
        """How many runs are active, queued and waiting; commit latency; projection lag."""
        return await self._gauges.read(self._dispatcher)

    stats = blocking(astats)

    # Runs

    @on_loop
    async def astart(
        self, agent: Agent, input: UserInput, **options: Unpack[RunOptions]
    ) -> RunHandle:
        """Start a run, and return once it is on disk."""
        if unknown := options.keys() - RunOptions.__optional_keys__:
            raise InvalidInput(f"a run has no option {min(unknown)!r}")
        if not isinstance(agent, Agent):
            raise InvalidInput(f"{agent!r} is not an Agent")
        name, thread, account = options.get("run_id"), options.get("thread"), options.get("account")
        for what, value in (("a thread", thread), ("an account", account)):
            if value is not None:
                check_name(what, value)
        run_id = RunId.new() if name is None else RunId.of(name, account)
        start = RunStarted(
            agent.name,
            agent.recorded.digest,
            messages_of(input),
            account,
            thread,
            effort=options.get("effort", "medium"),
        )
        if not start.input and thread is None:
            raise InvalidInput("the input is empty, and there is no thread to go on with")
        try:
            start = storable(start)
        except InvalidInput as error:
            raise InvalidInput(f"the run cannot be stored: {error}") from None
        dispatcher = self._dispatcher
        await dispatcher.start(run_id, agent, start)
        return RunHandle(self._bridge, dispatcher, run_id, agent)

    @on_loop
    async def arun(
        self, agent: Agent, input: UserInput, **options: Unpack[RunOptions]
    ) -> RunResult:
        """Start a run, and return when it has finished or waits for a person."""
        return await (await self.astart(agent, input, **options))

    @on_loop
    async def aget(self, run_id: UUID | str, *, account: str | None = None) -> RunHandle:
        """A handle on any run of the log. Given an account, the runs of others do not exist."""
        dispatcher = self._dispatcher
        services, known = dispatcher.services, RunId.of(run_id, account)
        summary = await services.io.run(read_summary, services.store, known, account)
        return RunHandle(self._bridge, dispatcher, known, summary.agent)

    start = blocking(astart)
    run = blocking(arun)
    get = blocking(aget)

    # Decisions. Repeating one is harmless; contradicting one raises `AlreadyDecided`.

    @on_loop
    async def aapprove(
        self,
        item_id: str,
        *,
        by: str,
        arguments: Mapping[str, Any] | None = None,
        account: str | None = None,
    ) -> None:
        """Let a call run, as it was shown or with other arguments."""
        edited = "" if arguments is None else to_json(arguments).decode()
        await self._decide(item_id, "approve", by, edited, account)

    @on_loop
    async def areject(
        self, item_id: str, *, by: str, reason: str = "", account: str | None = None
    ) -> None:
        """Refuse a call or a question. The model is told who did, and why."""
        await self._decide(item_id, "reject", by, reason, account)

    @on_loop
    async def aanswer(
        self, item_id: str, answer: str, *, by: str, account: str | None = None
    ) -> None:
        """Answer a tool's question."""
        await self._decide(item_id, "answer", by, answer, account)

    @on_loop
    async def asettle(
        self,
        item_id: str,
        *,
        by: str,
        result: object | UnsetType = UNSET,
        error: str | None = None,
        retry: bool = False,
        case_updates: Sequence[object] = (),
        agent: Agent | None = None,
        account: str | None = None,
    ) -> None:
        """Say what became of an unknown outcome: it happened with this `result`, it failed with
        this `error`, or it did not happen and is to be tried again.

        With a result, `case_updates` change the call's case as the tool would have. They are
        checked against the agent's code: give `agent` if this runtime does not have it.
        """
        if case_updates and result is UNSET:
            raise InvalidInput("case updates go with a result")
        if (result is not UNSET) + (error is not None) + bool(retry) != 1:
            raise InvalidInput("settle takes exactly one of result, error and retry=True")
        if result is not UNSET:
            changes = Changes(case=tuple(plain(case_updates))) if case_updates else None
            await self._decide(item_id, "result", by, content_of(result), account, changes, agent)
        else:
            await self._decide(item_id, "retry" if retry else "error", by, error or "", account)

    approve = blocking(aapprove)
    reject = blocking(areject)
    answer = blocking(aanswer)
    settle = blocking(asettle)

    async def _decide(
        self,
        item_id: str,
        choice: Choice,
        by: str,
        content: Content,
        account: str | None,
        changes: Changes | None = None,
        agent: Agent | None = None,
    ) -> None:
        check_name("`by`, the name of who decides,", by)
        stream, item = item_address(item_id)
        decision = storable(Decided(item, choice, by, content, changes))
        if isinstance(stream, RunId):
            if changes is not None or choice in ("retry", "error"):
                await vet(self._dispatcher.services, stream, decision, account, agent)
            await self._dispatcher.send(stream, decision, account)
        else:
            await self._dispatcher.courier.settle(stream, decision, account)
