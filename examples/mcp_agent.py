"""An agent whose tools come from an MCP server. Run it with `python examples/mcp_agent.py`."""

import sys
from pathlib import Path

from refold import Agent, Runtime
from refold.mcp import MCPTools
from refold.testing import Call, Reply, ScriptedModel

# Put a real model here, such as "anthropic:MODEL".
model = ScriptedModel(
    [
        Reply(calls=[Call("mcp__shop__lookup", {"order": "A7"})]),
        Reply(calls=[Call("mcp__shop__refund", {"order": "A7"})]),
        Reply("Order A7 is refunded."),
    ]
)

# The server is our own, so its word that `lookup` only reads is good. Refunds still need approval.
shop = MCPTools(
    "shop",
    command=[sys.executable, Path(__file__).with_name("mcp_shop.py")],
    trusted=True,
    options={"refund": {"approval": True}},
)

with shop as tools:
    clerk = Agent("clerk", model, prompt="Help with orders.", tools=tools)
    with Runtime("mcp_agent.log", agents=[clerk]) as rt:
        result = rt.run(clerk, "Refund A7")
        for item in result.pending:
            print(f"Approving {item.tool} {item.arguments}")
            rt.approve(item.id, by="operator")
        rt.get(result.run_id).wait()
        for message in rt.log.messages(result.run_id):
            if message.text:
                print(f"{message.role}: {message.text}")
