"""LangGraph, SQLite or PostgreSQL checkpointer, durability="sync".

default: MessagesState. delta: the beta DeltaChannel (snapshot every 100 updates).
delta-nosnap: DeltaChannel with snapshots as rare as allowed. *-async: the async saver.
"""

from common import Bench, Reply  # isort: skip

import asyncio
from contextlib import asynccontextmanager, contextmanager
from typing import Annotated, Any, TypedDict

from langchain_core.messages import AIMessage, AnyMessage, HumanMessage, ToolMessage
from langchain_core.runnables import RunnableConfig
from langchain_core.tools import StructuredTool
from langgraph.channels.delta import DeltaChannel
from langgraph.checkpoint.sqlite import SqliteSaver
from langgraph.checkpoint.sqlite.aio import AsyncSqliteSaver
from langgraph.graph import START, MessagesState, StateGraph
from langgraph.graph.message import _messages_delta_reducer  # has no public name
from langgraph.prebuilt import ToolNode, tools_condition

bench = Bench("langgraph", ("default", "delta", "delta-nosnap", "default-async", "delta-async"))
DB, ASYNC = str(bench.dir / "db.sqlite"), bench.variant.endswith("async")
EVERY = 10**9 if "nosnap" in bench.variant else 100


class DeltaState(TypedDict):
    messages: Annotated[
        list[AnyMessage], DeltaChannel(_messages_delta_reducer, snapshot_frequency=EVERY)
    ]


def lookup(key: str) -> str:
    """Look a key up."""
    return bench.results[key]


async def alookup(key: str) -> str:
    return bench.results[key]


def update(reply: Reply) -> dict[str, list[AIMessage]]:
    calls = [{"name": "lookup", "args": {"key": reply.key}, "id": reply.key}] if reply.key else []
    return {"messages": [AIMessage(reply.text, tool_calls=calls)]}


def model(state: Any) -> dict[str, list[AIMessage]]:
    history = state["messages"]
    return update(bench.reply(history[0].content, len(history) // 2))


async def amodel(state: Any) -> dict[str, list[AIMessage]]:
    history = state["messages"]
    return update(await bench.areply(history[0].content, len(history) // 2))


async def aroute(state: Any) -> str:
    return tools_condition(state)


def config(run: str) -> RunnableConfig:
    return {"configurable": {"thread_id": run}, "recursion_limit": 2 * bench.steps + 10}


def prompt(run: str) -> Any:
    return {"messages": [HumanMessage(run)]}


schema: Any = DeltaState if "delta" in bench.variant else MessagesState
builder = StateGraph(schema)
builder.add_node("model", amodel if ASYNC else model)
builder.add_node("tools", ToolNode([StructuredTool.from_function(lookup, alookup)]))
builder.add_edge(START, "model")
builder.add_conditional_edges("model", aroute if ASYNC else tools_condition)
builder.add_edge("tools", "model")


def pool_options() -> dict[str, Any]:
    """As the checkpointer's manual asks, with a connection ready for every run."""
    from psycopg.rows import dict_row

    connection = {"autocommit": True, "prepare_threshold": 0, "row_factory": dict_row}
    return {"min_size": bench.concurrency + 1, "kwargs": connection}


@contextmanager
def checkpointer() -> Any:
    if bench.database:
        from langgraph.checkpoint.postgres import PostgresSaver
        from psycopg_pool import ConnectionPool

        with ConnectionPool(bench.database, **pool_options()) as pool:
            pool.wait()
            yield PostgresSaver(pool)
    else:
        with SqliteSaver.from_conn_string(DB) as saver:
            assert saver.conn.execute("PRAGMA synchronous").fetchone() == (2,)  # FULL
            yield saver


@asynccontextmanager
async def acheckpointer() -> Any:
    if bench.database:
        from langgraph.checkpoint.postgres.aio import AsyncPostgresSaver
        from psycopg_pool import AsyncConnectionPool

        async with AsyncConnectionPool(bench.database, open=False, **pool_options()) as pool:
            await pool.wait()
            yield AsyncPostgresSaver(pool)
    else:
        async with AsyncSqliteSaver.from_conn_string(DB) as saver:
            yield saver


async def time_async() -> None:
    async with acheckpointer() as saver:
        await saver.setup()
        graph = builder.compile(checkpointer=saver)

        async def run(run_id: str) -> object:
            state = await graph.ainvoke(prompt(run_id), config(run_id), durability="sync")
            return state["messages"][-1].content

        await bench.atime(run)


if ASYNC:
    asyncio.run(time_async())
with checkpointer() as saver:
    saver.setup()
    graph = builder.compile(checkpointer=saver)
    if not ASYNC:
        bench.time(
            lambda r: graph.invoke(prompt(r), config(r), durability="sync")["messages"][-1].content
        )
    bench.audit(
        lambda r: [
            str(m.content)
            for m in graph.get_state(config(r)).values["messages"]
            if isinstance(m, ToolMessage)
        ]
    )
bench.report()
