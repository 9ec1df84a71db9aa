"""The user code of a simulation: a model, tools, hooks and senders that behave as the seed says."""

import asyncio
from functools import cache

from refold import (
    NOT_DONE,
    Agent,
    Case,
    Compaction,
    Completion,
    Merge,
    Middleware,
    ModelError,
    Refused,
    Retry,
    Scope,
    Skip,
    StateKey,
    Stop,
    Terminate,
    Text,
    TextDelta,
    ToolContext,
    Undelivered,
    UnknownOutcome,
    Usage,
    sender,
    tool,
)
from refold.events.messages import Reasoning, ToolCall

TIMEOUT = 0.3
ANSWERS = ('{"result": 1}', '{"result": 2}', "no JSON", "")


class Count(StateKey[int, int]):
    KEY = "count"

    @staticmethod
    def apply(value, update):
        return value + update


class Tally(Count):
    KEY, MERGE, SCOPE = "tally", Merge.Commutative, Scope.Thread


class Order(Case[int, int]):
    KEY = "order"

    @staticmethod
    def apply(value, update):
        return value + update


def _here():
    return asyncio.get_running_loop()


async def _perform(thread):
    """Do on the loop what is written as a thread's work, so that it can be cancelled."""
    try:
        while True:
            await asyncio.sleep(next(thread))
    except StopIteration as end:
        return end.value


def _attempt(process, key, attempt, failures, on_effect=lambda: None):
    """One request to a remote system. It may fail before its effect, or lose the answer."""
    world = process.world
    yield world.duration()
    if world.fault("tool error"):
        raise world.random.choice(failures)("it did not happen")
    if world.fault("lost answer"):
        raise UnknownOutcome("the request was lost")
    if not world.outside.apply(process, key, attempt):
        raise failures[0]("this attempt was called off")
    on_effect()
    yield world.duration()
    if world.fault("lost answer"):
        raise UnknownOutcome("the answer was lost")
    return "done"


def _call(ctx, on_effect=lambda: None):
    process = ctx.deps
    process.world.auditor.tool_begins(process, ctx)
    return _attempt(process, ctx.idempotency_key, ctx.attempt, [ValueError], on_effect)


async def _reconcile(key, attempt, done):
    """It looks, and no more: not to ask while an attempt is under way is the runtime's job."""
    world = _here().world
    await asyncio.sleep(world.duration())
    if world.fault("tool error"):
        raise ConnectionError("the remote system is down")
    happened = world.outside.look_up(key, attempt)
    await asyncio.sleep(world.duration())
    return done if happened else NOT_DONE


@tool(effect="read", timeout=TIMEOUT)
async def look(ctx: ToolContext):
    ctx.update(ctx.deps.world.random.choice((Count, Tally)), 1)
    return await _perform(_call(ctx))


@tool(effect="read")
async def ask(ctx: ToolContext):
    await _perform(_call(ctx))
    return ctx.ask("Go on?", ("yes", "no"))


@tool(effect="idempotent", timeout=TIMEOUT)
async def post(ctx: ToolContext):
    ctx.enqueue(ctx.deps.world.random.choice(SENDERS).destination, "news")
    return await _perform(_call(ctx))


@tool(timeout=TIMEOUT)
async def pay(ctx: ToolContext):
    return await _perform(_call(ctx))


@tool(timeout=TIMEOUT)
def wire(ctx: ToolContext):
    ctx.update(Tally, 1)
    return _call(ctx)


@tool(approval=True, approval_seconds=1)
async def burn(ctx: ToolContext):
    return await _perform(_call(ctx))


async def _is_large(cents):
    return cents > 1


@tool(case=(Order, "order"), approval=_is_large, timeout=TIMEOUT)
async def refund(ctx: ToolContext, order: str, cents: int):
    ctx.case.update(cents)
    return await _perform(_call(ctx, lambda: ctx.deps.world.auditor.case_is_current(ctx)))


@tool(case=(Order, "order"), effect="idempotent")
async def amend(ctx: ToolContext, order: str):
    await _perform(_call(ctx))
    if ctx.deps.world.scheduler.chance(0.3):
        ctx.ask("Really?")
    ctx.case.update(1)
    return "done"


async def _ask_the_bank(ctx, **arguments):
    return await _reconcile(ctx.idempotency_key, ctx.attempt, "done")


for _each in (pay, wire, refund):
    _each.reconciler(_ask_the_bank)


def _send(process, delivery):
    process.world.auditor.send_begins(process, delivery)
    key, attempt = delivery.idempotency_key, delivery.attempt_count
    return _attempt(process, key, attempt, [Undelivered, Refused])


@sender("mail", timeout=TIMEOUT)
async def mail(delivery):
    await _perform(_send(_here(), delivery))


@sender("webhook", timeout=TIMEOUT, deduplicated=True)
async def webhook(delivery):
    await _perform(_send(_here(), delivery))


@mail.reconciler
async def _ask_the_post(delivery):
    return await _reconcile(delivery.idempotency_key, delivery.attempt_count, True)


SENDERS = (mail, webhook)
TOOLS = (look, ask, post, pay, wire, burn, refund, amend)
CALLS = {
    **{each.name: ["{}"] for each in TOOLS},
    "refund": ['{"order": "A", "cents": 1}', '{"order": "A", "cents": 2}', '{"order": "A"'],
    "amend": ['{"order": "A"}'],
    "helper": ['{"prompt": "help"}'],
    "background": ['{"prompt": "help"}'],
    "transfer_to_other": ["{}"],
    "missing": ["{}"],
}
"""The arguments that the model may give, by the name of the tool."""


class Dice:
    def __init__(self, name):
        self.name = name

    async def stream(self, request):
        process = _here()
        world, random = process.world, process.world.random
        world.auditor.model_begins(process, request)
        yield TextDelta("well")
        await asyncio.sleep(world.duration())
        if world.fault("provider error"):
            raise ModelError("overloaded", passing=world.scheduler.chance(0.8))
        name = str(len(world.auditor.replies))
        parts = [Reasoning(name, "dice", {"signature": name}), Text(random.choice(ANSWERS))]
        if request.tools and world.scheduler.chance(0.9 / (1 + 2 * request.iteration)):
            for number in range(random.choice(world.setting.calls)):
                called = random.choice(world.setting.menu)
                parts.append(ToolCall(f"call{number}", called, random.choice(CALLS[called])))
        world.auditor.replies[name] = tuple(parts)
        yield Completion(tuple(parts), usage=Usage(8, 2))


class Meddler(Middleware):
    async def _meddle(self, ctx, *verdicts):
        world = ctx.deps.world
        if world.scheduler.chance(0.5):
            await asyncio.sleep(world.duration())
        if world.fault("hook error"):
            if verdict := world.random.choice((None, *verdicts)):
                return verdict
            raise ValueError("the hook failed")
        return None

    async def before_model(self, ctx):
        return await self._meddle(ctx, Terminate("enough"))

    async def before_tool(self, ctx, call):
        return await self._meddle(ctx, Terminate("enough"), Skip("not now"))

    async def rewrite_result(self, ctx, call, result):
        return await self._meddle(ctx)

    async def after_tool(self, ctx, call, result):
        ctx.update(Count, 1)
        return await self._meddle(ctx, Terminate("enough"))

    async def on_run_end(self, ctx, status, reason):
        return await self._meddle(ctx)


@cache
def agent(hooks, compaction, stop, typed, lacking=None):
    """The agent of a simulation; or, with `lacking`, a release of it that has lost a tool."""
    shared = {
        "model": Dice("dice:first"),
        "fallbacks": [Dice("dice:second")],
        "retry": Retry(attempts=2, base_delay=0.05),
        "keys": [Count, Tally],
        "max_iterations": 3,
    }
    tools = [each for each in TOOLS if each.name != lacking]
    helper = Agent("helper", tools=tools, **shared)
    return Agent(
        "main",
        tools=[*tools, helper.as_tool(), helper.as_tool(name="background", background=True)],
        handoffs=[Agent("other", prompt="Take over.", tools=tools, **shared)],
        middleware=[Meddler()] if hooks else [],
        compaction=compaction and Compaction(tokens=8, keep=1, strategy=compaction),
        stop=stop and Stop(**dict([stop])),
        output=int if typed else None,
        **shared,
    )
