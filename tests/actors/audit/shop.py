"""A small agent with every kind of call, and the effects that it had."""

from refold import Agent, Scope, StateKey, ToolContext, tool
from refold.testing import Call, FunctionModel, Reply, ScriptedModel


class Total(StateKey[int, int]):
    KEY = "total"
    SCOPE = Scope.Thread

    @classmethod
    def apply(cls, value, update):
        return value + update


class Shop:
    """Its agent looks an order up, refunds it, and says so."""

    def __init__(self, approval=False, **options):
        self.paid, self.requests = [], []

        @tool(effect="read")
        def lookup(order: str) -> dict[str, int]:
            """Find an order."""
            return {"cents": 100}

        @tool(approval=approval)
        def refund(ctx: ToolContext, order: str, cents: int) -> str:
            """Refund an order."""
            self.paid.append(order)
            ctx.update(Total, cents)
            return "refunded"

        def answer(request):
            self.requests.append(request)
            return SCRIPT[request.iteration]

        self.lookup, self.refund = lookup, refund
        usual = {"prompt": "Be kind and brief.", "tools": [lookup, refund], "keys": [Total]}
        self.agent = Agent("support", **{"model": FunctionModel(answer), **usual, **options})


SCRIPT = [
    Reply(calls=[Call("lookup", {"order": "A7"})]),
    Reply(calls=[Call("refund", {"order": "A7", "cents": 100})]),
    Reply("Done."),
]


def parrot(seen=None, name="parrot", **options):
    """An agent that answers with all that the user has said on the thread."""

    async def answer(request):
        if seen is not None:
            seen.append(request)
        return " ".join(m.text for m in request.messages if m.role == "user")

    return Agent(name, FunctionModel(answer), **options)


def boss_of(worker):
    script = [Reply(calls=[Call(worker.name, {"prompt": "see to it"})]), "It is seen to."]
    return Agent("boss", ScriptedModel(script), tools=[worker.as_tool()])
