"""The size of recorded conversations in LangGraph: `langgraph_conversations.py FILE FOLDER`.

One thread each and one invocation a turn, on a DeltaChannel, with no prompt and no schemas.
"""

from common import bytes_in  # isort: skip

import json
import sys
from pathlib import Path
from typing import Annotated, Any, TypedDict

from langchain_core.messages import AnyMessage, convert_to_messages
from langchain_core.runnables import RunnableConfig
from langgraph.channels.delta import DeltaChannel
from langgraph.checkpoint.sqlite import SqliteSaver
from langgraph.graph import END, START, StateGraph
from langgraph.graph.message import _messages_delta_reducer  # has no public name

source, folder = map(Path, sys.argv[1:])
conversations = {
    each["id"]: convert_to_messages([m for m in each["messages"] if m["role"] != "system"])
    for each in map(json.loads, source.read_text().splitlines())
}


class State(TypedDict):
    messages: Annotated[
        list[AnyMessage], DeltaChannel(_messages_delta_reducer, snapshot_frequency=100)
    ]


def upcoming(state: Any, config: RunnableConfig) -> dict[str, Any]:
    said = len(state["messages"])
    return {"messages": conversations[config["configurable"]["thread_id"]][said : said + 1]}


def route(state: Any, config: RunnableConfig) -> str:
    coming = upcoming(state, config)["messages"]
    return {"ai": "model", "tool": "tools"}.get(coming[0].type, END) if coming else END


builder = StateGraph(State)
for node in ("model", "tools"):
    builder.add_node(node, upcoming)
for node in (START, "model", "tools"):
    builder.add_conditional_edges(node, route)
with SqliteSaver.from_conn_string(str(folder / "db.sqlite")) as saver:
    graph = builder.compile(checkpointer=saver)
    for name, messages in conversations.items():
        config: Any = {"configurable": {"thread_id": name}, "recursion_limit": 1000}
        for message in messages:
            if message.type == "human":
                graph.invoke({"messages": [message]}, config, durability="sync")
        kept = graph.get_state(config).values["messages"]
        assert [m.content for m in kept] == [m.content for m in messages]
print(json.dumps({"bytes": bytes_in(folder)}))
