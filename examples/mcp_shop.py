"""A small MCP server on the official SDK, for `mcp_agent.py`."""

from mcp.server.mcpserver import MCPServer
from mcp.types import ToolAnnotations

shop = MCPServer("shop")
orders = {"A7": 1200}


@shop.tool(annotations=ToolAnnotations(read_only_hint=True))
def lookup(order: str) -> dict[str, int]:
    """Find what an order cost."""
    return {"cents": orders[order]}


@shop.tool()
def refund(order: str) -> str:
    """Refund an order."""
    return f"Refunded {orders.pop(order)} cents."


if __name__ == "__main__":
    shop.run()
