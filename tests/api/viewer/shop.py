"""A shop's support desk, with all that a run can hold. `pace` stretches its work, for pictures."""

import asyncio

from refold import (
    Agent,
    ModelError,
    Price,
    Prompt,
    Retry,
    StateKey,
    ToolContext,
    Usage,
    tool,
)
from refold.testing import Call, FunctionModel, Reply

REQUEST = "My kettle arrived broken. Please refund order A7."


class Refunded(StateKey[int, int]):
    KEY = "refunded_cents"

    @classmethod
    def apply(cls, value, update):
        return value + update


def support_agent(pace=0.0):
    def model(name, *replies, overloaded=None):
        async def answer(request):
            nonlocal overloaded
            if request.iteration == overloaded:
                overloaded = None
                await asyncio.sleep(0.3 * pace)
                raise ModelError("too many requests", code="overloaded", passing=True)
            reply = replies[request.iteration]
            await asyncio.sleep(reply.usage.output_tokens / 80 * pace)
            return reply

        return FunctionModel(answer, name)

    @tool(effect="read")
    async def lookup_order(order: str) -> dict[str, int | str]:
        """Find an order."""
        await asyncio.sleep(0.22 * pace)
        return {"order": order, "item": "kettle", "cents": 4200}

    @tool(effect="read")
    async def track_parcel(order: str) -> str:
        """Ask the carrier about a parcel."""
        await asyncio.sleep(0.48 * pace)
        return "Delivered, with a dented box."

    @tool(approval=True)
    async def refund(ctx: ToolContext, order: str, cents: int) -> str:
        """Refund an order."""
        await asyncio.sleep(0.6 * pace)
        ctx.update(Refunded, cents)
        return f"Paid {cents} cents."

    claims = model(
        "scripted:small",
        Reply(calls=[Call("track_parcel", {"order": "A7"})], usage=Usage(240, 24)),
        Reply("The carrier noted damage, so the claim is sound.", usage=Usage(290, 36)),
    )
    checker = Agent("check_claim", claims, "Check a claim of damage.", [track_parcel])
    desk = model(
        "scripted:large",
        Reply(
            "I will look at the order and check the claim.",
            [
                Call("lookup_order", {"order": "A7"}),
                Call("check_claim", {"prompt": "Did order A7 arrive broken?"}),
            ],
            Usage(812, 64),
        ),
        Reply(calls=[Call("refund", {"order": "A7", "cents": 4200})], usage=Usage(968, 41)),
        Reply("I have refunded $42.00 for order A7. Sorry about that!", usage=Usage(1034, 58)),
        overloaded=1,
    )
    return Agent(
        "support",
        desk,
        Prompt("Look an order up and check the claim before you refund it.", "refunds", "3"),
        [lookup_order, checker.as_tool(), refund],
        retry=Retry(base_delay=0.001 + 0.3 * pace),
        prices={"scripted:large": Price(input=3, output=15)},
        keys=[Refunded],
    )


support = support_agent()


def refund_run(rt, agent=None, **options):
    """A whole run: a sub-agent, a retry and an approval."""
    result = rt.run(agent or support_agent(), REQUEST, **options)
    rt.approve(result.pending[0].id, by="duty-manager")
    return rt.get(result.run_id).wait().run_id
