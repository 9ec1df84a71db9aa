"""Agents for the commands' tests. A prompt is the names of the tools to call, all in one step."""

from refold import (
    Agent,
    Case,
    ModelError,
    Prompt,
    StateKey,
    ToolContext,
    UnknownOutcome,
    Usage,
    tool,
)
from refold.testing import Call, FunctionModel, Reply


class Visits(StateKey[int, int]):
    KEY = "visits"

    @classmethod
    def apply(cls, value, update):
        return value + update


@tool(effect="read")
def visit(ctx: ToolContext) -> str:
    ctx.update(Visits, 1)
    return "visited"


@tool(approval=True)
def refund(cents: int = 100) -> str:
    return f"paid {cents}"


@tool(effect="read")
def ask(ctx: ToolContext) -> str:
    return ctx.ask("Which colour?", ["red", "blue"])


@tool
def doubt(ctx: ToolContext) -> str:
    if ctx.attempt == 1:
        raise UnknownOutcome("the line went dead")
    return "second try"


class Order(Case[int, int]):
    KEY = "order"

    @classmethod
    def apply(cls, value, update):
        if value + update > 100:
            raise ValueError("more than was paid")
        return value + update


@tool(case=(Order, "order"))
def wire(order: str = "A7") -> str:
    raise UnknownOutcome("the line went dead")


def reply(request):
    last, usage = request.messages[-1], Usage(10, 2)
    if last.text == "fail":
        raise ModelError("out of credit")
    offered = {each.name for each in request.tools}
    wanted = [name for name in last.text.split() if name in offered and last.role == "user"]
    if wanted:
        arguments = {"clerk": {"prompt": "refund"}}
        return Reply(calls=[Call(name, arguments.get(name, {})) for name in wanted], usage=usage)
    return Reply(f"Heard: {last.text}", usage=usage)


teller = Agent("teller", FunctionModel(reply), tools=[wire])
clerk = Agent("clerk", FunctionModel(reply), tools=[refund])
support = Agent(
    "support",
    FunctionModel(reply),
    Prompt("Help.", "help", "2"),
    [visit, refund, ask, doubt, clerk.as_tool()],
    keys=[Visits],
)
