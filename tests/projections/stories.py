"""Random runs on a real runtime, for the properties that every reader of a run must keep."""

from dataclasses import dataclass

from hypothesis import strategies as st

from refold import (
    Agent,
    Case,
    Compaction,
    Middleware,
    ModelError,
    Retry,
    Skip,
    ToolContext,
    UnknownOutcome,
    tool,
)
from refold.testing import Call, FunctionModel, Reply, ScriptedModel


class Tally(Case[int, int]):
    KEY = "tally"

    @classmethod
    def apply(cls, value, update):
        return value + update


@tool(effect="read", pin=True)
async def look(fail: bool = False) -> str:
    if fail:
        raise ValueError("no luck")
    return "seen " * 50


@tool(approval=True, case=(Tally, "name"))
async def count(ctx: ToolContext, name: str, by: int = 1) -> str:
    ctx.case.update(by)
    return "counted"


@tool
async def pay() -> str:
    raise UnknownOutcome("no answer")


@tool(effect="idempotent")
async def ask(ctx: ToolContext) -> str:
    return ctx.ask("Which?")


@tool(risk="destructive")
async def wipe() -> str:
    return "wiped"


class Skipper(Middleware):
    async def before_tool(self, ctx, call):
        return Skip("not now") if call.id == "skip" else None


CALLS = [
    Call("look"),
    Call("look", {"fail": True}),
    Call("look", id="skip"),
    Call("look", "{not json"),
    Call("count", {"name": "a"}),
    Call("pay"),
    Call("ask"),
    Call("wipe"),
    Call("nothing"),
    Call("helper", {"prompt": "Help"}),
    Call("transfer_to_second"),
]
CHOICES = {
    "approval": [("approve", {}), ("approve", {"arguments": {"name": "b"}}), ("reject", {})],
    "question": [("answer", {"answer": "This"}), ("reject", {})],
    "unknown_outcome": [("settle", {"result": "paid"}), ("settle", {"error": "unpaid"})],
}


@dataclass
class Story:
    replies: list
    moves: list
    """What a person does each time that the run waits."""
    typed: bool
    flaky: bool

    def agent(self):
        failed = set()

        async def answer(request):
            step = request.iteration
            if self.flaky and step not in failed:
                failed.add(step)
                raise ModelError("busy", passing=True)
            return self.replies[step] if step < len(self.replies) else '{"result": 1}'

        helper = Agent("helper", ScriptedModel(["Helped."]))
        shared = {
            "model": FunctionModel(answer),
            "retry": Retry(base_delay=0),
            "forbid": ["destructive"],
            "middleware": [Skipper()],
            "output": int if self.typed else None,
            "compaction": Compaction(tokens=150),
        }
        unpinned = tool(look.callback.function, effect="read")
        second = Agent("second", tools=[unpinned, count, pay], **shared)
        tools = [look, count, pay, ask, wipe, helper.as_tool()]
        return Agent("first", tools=tools, handoffs=[second], **shared)

    def play(self, rt, **options):
        handle = rt.start(self.agent(), "Go", **options)
        result, moves = handle.wait(), iter(self.moves)
        while result.status == "waiting":
            move, item = next(moves, 0), result.pending[-1]
            if move == 7:
                handle.cancel()
            elif move == 6:
                handle.send("One more thing")
            else:
                choices = CHOICES[item.kind]
                name, arguments = choices[move % len(choices)]
                getattr(rt, name)(item.id, by="bo", **arguments)
            result = handle.wait()
        for item in result.pending:
            rt.settle(item.id, by="bo", result="paid after all")
        return handle


_calls = st.lists(st.sampled_from(CALLS), min_size=1, max_size=3)
_replies = st.builds(Reply, st.sampled_from(["", "Well"]), _calls)
stories = st.builds(
    Story,
    st.builds(list.__add__, st.lists(_replies, max_size=4), st.lists(st.just("no"), max_size=3)),
    st.lists(st.integers(0, 7), max_size=6),
    st.booleans(),
    st.booleans(),
)
