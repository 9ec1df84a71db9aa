"""refold with default settings. hooks: three middlewares and two state keys on every step."""

from common import Bench  # isort: skip

import asyncio

from refold import Agent, Merge, Middleware, Runtime, StateKey, open_log, tool
from refold.testing import Call, FunctionModel, Reply

bench = Bench("refold", ("default", "default-async", "hooks", "hooks-async"))
LOG, ASYNC = bench.database or bench.dir, bench.variant.endswith("async")


def as_reply(reply):
    return Reply(reply.text, [Call("lookup", {"key": reply.key}, reply.key)] if reply.key else [])


def model(request):
    return as_reply(bench.reply(request.messages[0].text, request.iteration))


async def amodel(request):
    return as_reply(await bench.areply(request.messages[0].text, request.iteration))


def lookup(key: str) -> str:
    return bench.results[key]


async def alookup(key: str) -> str:
    return bench.results[key]


class Requests(StateKey[int, int]):
    KEY = "requests"

    @staticmethod
    def apply(value, update):
        return value + update


class Characters(Requests):
    KEY = "characters"
    MERGE = Merge.Commutative


def middleware(name, hook):
    async def awaited(*arguments):
        return hook(*arguments)

    return type(name, (Middleware,), {name: staticmethod(awaited if ASYNC else hook)})()


HOOKS = [
    middleware("before_model", lambda ctx: ctx.update(Requests, 1)),
    middleware("before_tool", lambda ctx, call: None),
    middleware("after_tool", lambda ctx, call, result: ctx.update(Characters, len(result.text))),
]
agent = Agent(
    "bench",
    FunctionModel(amodel if ASYNC else model),
    tools=[tool(alookup if ASYNC else lookup, name="lookup", effect="read")],
    max_iterations=bench.steps + 3,
    **({"middleware": HOOKS, "keys": [Requests, Characters]} if "hooks" in bench.variant else {}),
)


async def time_async():
    async with Runtime(LOG, [agent]) as rt:

        async def run(run_id):
            return (await rt.arun(agent, run_id, run_id=run_id)).output

        await bench.atime(run)


if ASYNC:
    asyncio.run(time_async())
else:
    with Runtime(LOG, [agent]) as rt:
        bench.time(lambda run_id: rt.run(agent, run_id, run_id=run_id).output)
with open_log(LOG) as log:
    bench.audit(lambda run: [m.text for m in log.messages(run) if m.role == "tool"])
bench.report()
