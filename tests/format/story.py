"""The story that the log of format 1 tells. `python -m tests.format.story` makes that log.

Do that only while the format is unreleased. After that, a log that no longer opens is a fault of
the code, and a new event type goes into a further log beside it.
"""

import asyncio
import shutil
import time
from pathlib import Path
from tempfile import TemporaryDirectory

from refold import (
    Agent,
    Case,
    Compaction,
    Completion,
    File,
    Image,
    Middleware,
    ModelError,
    Price,
    Prompt,
    Retry,
    Runtime,
    Scope,
    Settings,
    StateKey,
    Stop,
    Text,
    ToolContext,
    UnknownOutcome,
    Usage,
    audit,
    sender,
    tool,
)
from refold.events.messages import Opaque, Reasoning, ToolCall
from refold.projections.compaction import SUMMARY_PROMPT

ARCHIVE = Path(__file__).with_name("format-1.zip")
ANSWER = '{"result": 7}'
REFUND = '{"order": "A7", "cents": 60}'
SCRIPTS = {
    "refund": [
        ["count", "count", "missing"],
        ["refund"],
        ["ask"],
        ["helper"],
        ["transfer_to_closer"],
    ],
    "expire": [["hurry"]],
    "doubt": [["wire"]],
    "block": [["stray"]],
    "leak": [["leak"]],
    "wait": [["refund"]],
}
"""The tools that each step calls, by the input of the run. After those, the model answers."""
ARGUMENTS = {"refund": REFUND, "helper": '{"prompt": "help"}'}


class Lookups(StateKey[int, int]):
    KEY, SCOPE = "lookups", Scope.Thread

    @staticmethod
    def apply(value, update):
        return value + update


class Order(Case[int, int]):
    KEY = "order"

    @staticmethod
    def apply(value, update):
        return value + update


@tool(effect="read")
async def count(ctx: ToolContext):
    ctx.update(Lookups, 1)
    return [Text("counted"), Image("https://example.com/chart.png", "low")]


@tool(case=(Order, "order"), approval=True, risk="external_regulated")
async def refund(ctx: ToolContext, order: str, cents: int):
    ctx.case.update(cents)
    ctx.enqueue("mail", {"order": order})
    return "refunded"


@tool(effect="read", pin=True)
async def ask(ctx: ToolContext):
    return ctx.ask("Anything else?", ("yes", "no"))


@tool(approval=True, approval_seconds=0.001)
async def hurry():
    return "never"


@tool(timeout=10)
async def wire():
    raise UnknownOutcome("the bank hung up")


@wire.reconciler
async def cannot_tell(ctx):
    return None


@tool(effect="read")
async def stray(ctx: ToolContext):
    ctx.handoff("nobody")


@tool(effect="read")
async def leak():
    return "a card number"


@sender("mail")
async def mail(delivery):
    pass


class Guard(Middleware):
    async def on_run_start(self, ctx):
        ctx.update(Lookups, 1)

    async def rewrite_result(self, ctx, call, result):
        if call.name == "leak":
            raise ValueError("it cannot be redacted")


class Clerk:
    """While the log is made it stumbles: its first call and summary fail, and one call hangs."""

    name = "scripted:clerk"

    def __init__(self, stumbling):
        self._trips = {"call", "summary", "pause"} if stumbling else set()
        self._topics = {}

    def _trips_over(self, what):
        tripped = what in self._trips
        self._trips.discard(what)
        return tripped

    async def stream(self, request):
        kind = "summary" if request.prompt == SUMMARY_PROMPT else "call"
        if self._trips_over(kind):
            raise ModelError("overloaded", code="overloaded", passing=True, retry_after=0.001)
        said = [message.text for message in request.messages if message.role == "user"]
        topic = self._topics.setdefault((request.run_id, kind), said[-1])
        if topic == "pause" and self._trips_over("pause"):
            await asyncio.Event().wait()
        names = dict(enumerate(SCRIPTS.get(topic, ()))).get(request.iteration, ())
        calls = [
            ToolCall(f"call_{n}", name, ARGUMENTS.get(name, "{}")) for n, name in enumerate(names)
        ]
        thought = Reasoning("Hm.", "scripted", {"signature": "s"}), Opaque("scripted", {"n": 1})
        finish = "tool_use" if calls else "end_turn"
        yield Completion(
            (*thought, *(calls or [Text(ANSWER)])), finish, Usage(9, 3, 2, 1, 1), "id", "stop"
        )


def clerk(*, stumbling=False):
    model = Clerk(stumbling)
    closer = Agent(
        "closer",
        model,
        output=int,
        keys=[Lookups],
        compaction=Compaction(tokens=10, keep=2, strategy="summarize"),
    )
    return Agent(
        "clerk",
        model,
        Prompt("Look after orders.", "clerk", "3"),
        [count, refund, ask, hurry, wire, stray, leak, Agent("helper", model).as_tool()],
        settings=Settings(temperature=0.2),
        retry=Retry(base_delay=0.001),
        stop=Stop(tokens=10_000),
        prices={model.name: Price(input=1, output=4)},
        middleware=[Guard()],
        keys=[Lookups],
        handoffs=[closer],
        forbid=["destructive"],
    )


def _until(rt, name, tag):
    while all(entry.event.tag != tag for entry in rt.log.events(name)):
        time.sleep(0.01)


def _play(rt, agent):
    options = {"thread": "t", "account": "acme"}
    attachment = File("https://example.com/receipt.pdf", "receipt.pdf")
    run = rt.start(agent, ["refund", attachment], run_id="refund", **options)
    rt.approve(run.wait().pending[0].id, by="bo", arguments={"order": "A7", "cents": 50})
    question = run.wait().pending[0]
    run.send("Thank you.")
    queued = rt.start(agent, "again", run_id="again", **options)
    rt.answer(question.id, "no", by="bo")
    queued.wait()
    run.fork(1, prompt="Be brief.", results={0: "other"}, run_id="fork").wait()

    rt.start(agent, "expire", run_id="expire")
    _until(rt, "expire", "run_finished")
    doubt = rt.run(agent, "doubt", run_id="doubt")
    rt.settle(doubt.pending[0].id, by="bo", result="wired")
    rt.get("doubt").wait()
    rt.run(agent, "block", run_id="block")
    rt.get("block").cancel("nobody will come")
    rt.run(agent, "leak", run_id="leak")
    rt.run(agent, "forget me", thread="gone", run_id="gone")
    audit.erase(rt.log, thread="gone")

    rt.run(agent, "wait", run_id="wait", account="acme")
    rt.start(agent, "pause", run_id="pause")
    _until(rt, "pause", "step_started")


def make():
    with TemporaryDirectory() as scratch, TemporaryDirectory() as folder:
        with Runtime(scratch, senders=[mail], close_timeout=0.2) as rt:
            _play(rt, clerk(stumbling=True))
        audit.backup(scratch, kept := Path(folder, "log"))
        with Runtime(kept) as rt:
            Path(folder, "anchor.json").write_text(audit.anchor(rt.log))
            bundle = audit.export_bundle(rt.log.for_account("acme"), "again", history=True)
            Path(folder, "bundle.json").write_bytes(bundle)
        shutil.make_archive(ARCHIVE.with_suffix(""), "zip", folder)


def unpack(folder):
    """The log, with its anchor and one bundle beside it."""
    shutil.unpack_archive(ARCHIVE, folder)
    return Path(folder, "log")


if __name__ == "__main__":
    make()
