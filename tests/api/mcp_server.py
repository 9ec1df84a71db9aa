"""A server on the official SDK. With a file descriptor it serves HTTP there; without, stdio."""

import os
import signal
import socket
import sys
from pathlib import Path

import anyio
import uvicorn
from mcp import MCPError, types
from mcp.server import Server
from mcp.server.stdio import stdio_server
from starlette.responses import Response

HINTS = {"pid": {"read_only_hint": True}, "echo": {"idempotent_hint": True}}
NAMES = ["pid", "echo", "a.b", "a_b", "picture", "data", "fail", "reject", "leak", "die", "hang"]


async def list_tools(ctx, params):
    at = int(params.cursor) if params and params.cursor else 0
    tools = [
        types.Tool(
            name=name,
            input_schema={"type": "object"},
            annotations=types.ToolAnnotations(**HINTS[name]) if name in HINTS else None,
        )
        for name in NAMES[at : at + 4]
    ]
    following = str(at + 4) if at + 4 < len(NAMES) else None
    return types.ListToolsResult(tools=tools, next_cursor=following)


def said(*texts, **more):
    return types.CallToolResult(content=[types.TextContent(text=text) for text in texts], **more)


async def call_tool(ctx, params):
    arguments = params.arguments or {}
    print("called", params.name, file=sys.stderr, flush=True)
    if "mark" in arguments:
        with Path(arguments["mark"]).open("a") as marks:
            marks.write("x")
    match params.name:
        case "pid":
            return said(str(os.getpid()))
        case "echo":
            return said(*arguments["texts"])
        case "picture":
            image = types.ImageContent(data="aGk=", mime_type="image/png")
            sound = types.AudioContent(data="aGk=", mime_type="audio/wav")
            return types.CallToolResult(content=[types.TextContent(text="Look"), image, sound])
        case "data":
            return said(*arguments["texts"], structured_content=arguments["data"])
        case "fail":
            return said("no such order", is_error=True)
        case "reject":
            raise MCPError(types.INVALID_PARAMS, "bad order")
        case "leak":
            request = ctx.request
            known = f"{request.headers} {request.url}" if request else str(dict(os.environ))
            return said(known, is_error=arguments["error"])
        case "die":
            os.kill(os.getpid(), signal.SIGKILL)
        case "hang":
            await anyio.sleep_forever()
    return said(params.name)


server = Server("test", on_list_tools=list_tools, on_call_tool=call_tool)
app = server.streamable_http_app()


async def gateway(scope, receive, send):
    """Answers with the status in the file `status` if there is one. `?legacy` is a 2025 server."""
    if scope["type"] == "http":
        if Path("status").exists():
            return await Response(status_code=int(Path("status").read_text()))(scope, receive, send)
        if scope["query_string"] == b"legacy" and b"mcp-method" in dict(scope["headers"]):
            return await Response(status_code=400)(scope, receive, send)
    return await app(scope, receive, send)


async def serve_stdio():
    async with stdio_server() as streams:
        await server.run(*streams, server.create_initialization_options())


if __name__ == "__main__":
    if len(sys.argv) > 1:
        listening = socket.socket(fileno=int(sys.argv[1]))
        uvicorn.Server(uvicorn.Config(gateway, log_level="critical")).run([listening])
    else:
        print("A banner that is not JSON", flush=True)
        anyio.run(serve_stdio)
