"""The tools of an MCP server, over stdio or streamable HTTP. Needs the `mcp` extra."""

import asyncio
import atexit
import os
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any

from refold.actors.bridge import Bridge
from refold.agents.context import ToolContext
from refold.agents.tool import Tool, ToolOptions
from refold.events.errors import InvalidInput
from refold.events.messages import ToolResult
from refold.events.requests import ToolSchema
from refold.providers.mcp_client import Connection, MCPError
from refold.providers.mcp_tools import content_of, hinted_effect, names_of
from refold.providers.mcp_transports import Http, Stdio

if TYPE_CHECKING:
    from mcp import types

__all__ = ["MCPError", "MCPTools"]


class MCPTools:
    """`with` or `async with` connects to a server and gives its tools, for an agent's `tools`.

    They are `once` and need approval. Those of a `trusted` server need none, and have the effect
    that it hints at. `options` has the last word, for tools named as the server names them.
    """

    _connection: Connection  # a new one for each opening

    def __init__(
        self,
        name: str,
        *,
        command: Sequence[str | os.PathLike[str]] | None = None,
        env: Mapping[str, str] | None = None,
        cwd: str | os.PathLike[str] | None = None,
        url: str | None = None,
        headers: Mapping[str, str] | None = None,
        trusted: bool = False,
        timeout: float = 300,
        options: Mapping[str, ToolOptions] | None = None,
    ) -> None:
        self._transport: Stdio | Http
        if command is not None and url is None and headers is None:
            self._transport = Stdio(command, env or {}, cwd)
        elif url is not None and command is None and env is None and cwd is None:
            self._transport = Http(url, headers or {})
        else:
            raise InvalidInput("give a `command` (with `env`, `cwd`) or a `url` (with `headers`)")
        if not (isinstance(name, str) and name):
            raise InvalidInput("an MCP server needs a name, which its tools' names start with")
        self._name, self._trusted, self._timeout = name, trusted, timeout
        self._options = dict(options or {})
        # The SDK gets a loop of its own, so the tools serve any runtime, sync or async.
        self._bridge = Bridge()

    def __repr__(self) -> str:
        return f"<MCPTools {self._name}>"

    def __enter__(self) -> list[Tool[..., Any]]:
        self._start()
        try:
            return self._bridge.block(self._open)
        except BaseException:
            self.close()
            raise

    async def __aenter__(self) -> list[Tool[..., Any]]:
        self._start()
        try:
            return await self._bridge.cross(self._open)
        except BaseException:
            await self.aclose()
            raise

    def __exit__(self, *exception: object) -> None:
        self.close()

    async def __aexit__(self, *exception: object) -> None:
        await self.aclose()

    open = __enter__
    aopen = __aenter__

    def close(self) -> None:
        """Disconnect, and stop the child if there is one. The process's exit does this too."""
        atexit.unregister(self.close)
        if self._bridge.is_open:
            try:
                self._bridge.block(self._connection.close)
            finally:
                self._bridge.detach()

    async def aclose(self) -> None:
        await asyncio.to_thread(self.close)

    def _start(self) -> None:
        if self._bridge.is_open:
            raise MCPError(f"the MCP server {self._name!r} is already open")
        self._bridge, self._connection = Bridge(), Connection(self._name, self._transport)
        self._bridge.start_loop()
        atexit.register(self.close)

    async def _open(self) -> list[Tool[..., Any]]:
        listed = sorted(await self._connection.open(), key=lambda tool: tool.name)
        names = names_of(self._name, (tool.name for tool in listed))
        if unknown := self._options.keys() - names.keys():
            raise InvalidInput(f"the MCP server {self._name!r} has no tool {min(unknown)!r}")
        return [self._tool(names[tool.name], tool) for tool in listed]

    def _tool(self, name: str, listed: "types.Tool") -> Tool[..., Any]:
        secrets = self._transport.secrets

        async def call(ctx: ToolContext, arguments: dict[str, Any]) -> ToolResult:
            if not self._bridge.is_open:
                raise MCPError(f"the MCP server {self._name!r} is not open in this process")
            result = await self._bridge.cross(self._connection.call, listed.name, arguments)
            content = content_of(result, secrets.hide_all if result.is_error else secrets.hide)
            return ToolResult(ctx.call_id, schema.name, content, result.is_error)

        options: ToolOptions = {
            "effect": hinted_effect(listed) if self._trusted else "once",
            "approval": not self._trusted,
            "timeout": self._timeout,
        }
        options.update(self._options.get(listed.name, {}))
        schema = ToolSchema(
            options.get("name", name),
            options.get("description", secrets.hide(listed.description or listed.title or "")),
            {"properties": {}, **listed.input_schema},  # some providers insist on `properties`
        )
        return Tool.from_schema(schema, call, **options)
