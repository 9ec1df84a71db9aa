"""DBOS, on SQLite or PostgreSQL. wal: the user switches the file to WAL first (still FULL sync)."""

from common import Bench  # isort: skip

import asyncio
import sqlite3
from contextlib import closing
from typing import Any

from dbos import DBOS, SetWorkflowID

Message = dict[str, Any]
bench = Bench("dbos", ("default", "wal", "default-async", "wal-async"))
DB = bench.dir / "db.sqlite"


@DBOS.step()
def model(history: list[Message]) -> Message:
    reply = bench.reply(history[0]["content"], len(history) // 2)
    return {"role": "assistant", "content": reply.text, "key": reply.key}


@DBOS.step()
def lookup(key: str) -> str:
    return bench.results[key]


@DBOS.workflow()
def agent(prompt: str) -> str:
    history: list[Message] = [{"role": "user", "content": prompt}]
    while (reply := model(history))["key"]:
        history += [reply, {"role": "tool", "content": lookup(reply["key"])}]
    return str(reply["content"])


@DBOS.step()
async def amodel(history: list[Message]) -> Message:
    reply = await bench.areply(history[0]["content"], len(history) // 2)
    return {"role": "assistant", "content": reply.text, "key": reply.key}


@DBOS.step()
async def alookup(key: str) -> str:
    return bench.results[key]


@DBOS.workflow()
async def aagent(prompt: str) -> str:
    history: list[Message] = [{"role": "user", "content": prompt}]
    while (reply := await amodel(history))["key"]:
        history += [reply, {"role": "tool", "content": await alookup(reply["key"])}]
    return str(reply["content"])


def run(run_id: str) -> str:
    with SetWorkflowID(run_id):
        return agent(run_id)


async def arun(run_id: str) -> str:
    with SetWorkflowID(run_id):
        return await aagent(run_id)


def tool_results(run_id: str) -> list[str]:
    steps = DBOS.list_workflow_steps(run_id)
    return [str(s["output"]) for s in steps if s["function_name"].endswith("lookup")]


async def time_async() -> None:
    await bench.atime(arun)
    await asyncio.to_thread(bench.audit, tool_results)


with closing(sqlite3.connect(DB)) as db:
    assert db.execute("PRAGMA synchronous").fetchone() == (2,)  # FULL; DBOS leaves it alone
    if "wal" in bench.variant:
        db.execute("PRAGMA journal_mode=WAL")
DBOS(
    config={
        "name": "bench",
        "system_database_url": bench.database or f"sqlite:///{DB}",
        "enable_otlp": False,
        "log_level": "ERROR",
    }
)
DBOS.launch()
if bench.variant.endswith("async"):
    asyncio.run(time_async())
else:
    bench.time(run)
    bench.audit(tool_results)
DBOS.destroy()
bench.report()
