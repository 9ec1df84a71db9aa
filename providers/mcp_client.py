"""A connection to an MCP server, made again whenever it is lost. It lives on one event loop."""

import asyncio
import logging
from contextvars import Context
from typing import TYPE_CHECKING, Any

from refold.agents.context import UnknownOutcome
from refold.events.errors import MissingExtra, RefoldError
from refold.events.values import describe
from refold.providers.mcp_transports import Http, Stdio, statuses

if TYPE_CHECKING:
    from mcp import Client, types

START_SECONDS = 60
"""Long enough for `npx` or `uvx` to fetch a server first."""
CLOSE_SECONDS = 8
MAX_PAGES = 1_000

_SDK_LOGGERS = ("mcp.client", "mcp.shared", "client")


class MCPError(RefoldError):
    """An MCP server could not be reached, or it refused a request."""


class _Session:
    """The SDK's client must be opened and closed by one task, so it has a task of its own."""

    def __init__(self, transport: Stdio | Http) -> None:
        import anyio

        self.over = asyncio.Event()
        self.statuses: list[int] = []
        self._client: Client | None = None
        self._failure: Exception = ConnectionError("the connection was closed")
        self._settled = asyncio.Event()
        self._scope = anyio.CancelScope(deadline=anyio.current_time() + START_SECONDS)
        # It outlives the call that needed it, so it takes none of that call's context.
        self.task = asyncio.create_task(self._hold(transport), context=Context())

    async def _hold(self, transport: Stdio | Http) -> None:
        from mcp import Client

        statuses.set(self.statuses)
        try:
            with self._scope:
                streams = transport.open(self.over.set)
                # A result that breaks its own schema is still the result of a call that ran.
                async with Client(streams, cache=None, validate_tool_results=False) as client:
                    self._scope.deadline = float("inf")
                    self._client = client
                    self._settled.set()
                    await self.over.wait()
            if not self.over.is_set():
                self._failure = TimeoutError(f"it did not answer in {START_SECONDS} s")
        except Exception as error:
            self._failure = error
        finally:
            self.over.set()
            self._settled.set()

    async def client(self) -> "Client":
        await self._settled.wait()
        if self._client is None or self.over.is_set():
            raise self._failure
        return self._client

    def end(self) -> None:
        import anyio

        self.over.set()
        self._scope.deadline = anyio.current_time() + (1 if self._client else 0)


class Connection:
    def __init__(self, name: str, transport: Stdio | Http) -> None:
        self._name, self._transport = name, transport
        self._session: _Session | None = None
        self._tasks: set[asyncio.Task[None]] = set()
        self._closed = False
        self._silence = logging.NullHandler()

    async def open(self) -> list["types.Tool"]:
        """Connect, and list the server's tools."""
        try:
            import mcp  # noqa: F401
        except ImportError:
            raise MissingExtra("mcp") from None
        for name in _SDK_LOGGERS:  # without a handler, their warnings go to the terminal
            logging.getLogger(name).addHandler(self._silence)
        try:
            _, client = await self._connected()
            return await self._list(client)
        except MCPError as error:
            # The child's stderr goes to the host alone: a call's error is recorded.
            raise MCPError(f"{error}\n{self._transport.last_words}".strip()) from None

    async def close(self) -> None:
        self._closed = True
        if self._session is not None:
            self._session.end()
        if self._tasks:
            await asyncio.wait(self._tasks, timeout=CLOSE_SECONDS)
        for name in _SDK_LOGGERS:
            logging.getLogger(name).removeHandler(self._silence)

    async def call(self, tool: str, arguments: dict[str, Any]) -> "types.CallToolResult":
        """Raises `UnknownOutcome` unless there is a result, or it is certain why there is none."""
        from mcp.shared.exceptions import SessionNotFoundError

        renewed = False
        while True:
            session, client = await self._connected()
            statuses.set(answers := list[int]())
            try:
                return await client.call_tool(tool, arguments)
            except Exception as error:
                if isinstance(error, SessionNotFoundError) and not _accepted(answers):
                    session.end()  # the server has restarted or forgotten us, and ran nothing
                    if not renewed:
                        renewed = True
                        continue
                if _in_doubt(error, answers):
                    raise UnknownOutcome(self._explain("gave no result", error, answers)) from None
                what = "refused the call" if _is_answer(error) else "could not be reached"
                raise MCPError(self._explain(what, error, answers)) from None

    async def _connected(self) -> tuple[_Session, "Client"]:
        if self._closed:
            raise MCPError(f"the MCP server {self._name!r} is closed")
        if self._session is None or self._session.over.is_set():
            self._session = _Session(self._transport)
            self._tasks.add(self._session.task)
            self._session.task.add_done_callback(self._tasks.discard)
        session = self._session
        try:
            return session, await session.client()
        except Exception as error:
            raise MCPError(self._explain("could not be reached", error, session.statuses)) from None

    async def _list(self, client: "Client") -> list["types.Tool"]:
        cursor = None
        tools: dict[str, types.Tool] = {}
        statuses.set(answers := list[int]())
        try:
            async with asyncio.timeout(START_SECONDS):
                for _ in range(MAX_PAGES):
                    page = await client.list_tools(cursor=cursor)
                    tools |= {tool.name: tool for tool in page.tools}
                    if not (cursor := page.next_cursor):
                        return list(tools.values())
            raise ValueError(f"the list has more than {MAX_PAGES:,} pages")
        except Exception as error:
            raise MCPError(self._explain("did not list its tools", error, answers)) from None

    def _explain(self, what: str, error: BaseException, answers: list[int]) -> str:
        while isinstance(error, BaseExceptionGroup):
            error = error.exceptions[0]
        status = f" (HTTP {answers[-1]})" if answers and answers[-1] >= 300 else ""
        cause = self._transport.secrets.hide_all(describe(error))
        return f"the MCP server {self._name!r} {what}: {cause}{status}"


def _accepted(answers: list[int]) -> bool:
    """Whether an HTTP request may have been acted on. After a gateway's 5xx, it may."""
    return any(not 300 <= status < 500 for status in answers)


def _is_answer(error: Exception) -> bool:
    """Whether an error is the server's own reply, and not the SDK's stand-in for a lost one."""
    import mcp
    from mcp import types

    lost = (
        types.CONNECTION_CLOSED,
        types.REQUEST_TIMEOUT,
        types.PARSE_ERROR,
        types.INVALID_REQUEST,
    )
    return isinstance(error, mcp.MCPError) and error.code not in lost


def _in_doubt(error: Exception, answers: list[int]) -> bool:
    import httpx2

    if not answers:
        unsent = isinstance(error.__cause__, httpx2.ConnectError | httpx2.ConnectTimeout)
        return not (unsent or _is_answer(error))
    return _accepted(answers) and (answers[-1] >= 500 or not _is_answer(error))
