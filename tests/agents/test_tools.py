import asyncio
import functools
import threading
from dataclasses import dataclass
from datetime import date
from enum import Enum
from pathlib import Path
from typing import Annotated, Literal

import msgspec
import pydantic
import pytest

from refold import (
    Agent,
    Image,
    InvalidInput,
    Runtime,
    Stop,
    Text,
    Tool,
    ToolContext,
    ToolSchema,
    tool,
)
from refold.agents.signature import split_docstring
from tests.support import PATIENCE, calling, results, scripted


class Line(msgspec.Struct):
    sku: str


@dataclass
class Address:
    city: str


class Colour(Enum):
    RED = "red"


class Card(pydantic.BaseModel):
    digits: str = pydantic.Field(min_length=4)


class Payment(pydantic.BaseModel):
    card: Card


@tool
def order(
    ctx: ToolContext[dict],
    lines: list[Line],
    to: Address,
    payment: Payment,
    count: Annotated[int, msgspec.Meta(gt=0)],
    day: date | None = None,
    speed: Literal["fast", "slow"] = "slow",
    colours: list[Colour] = [Colour.RED],  # noqa: B006
):
    """Place an order.

    Args:
        count (int): How many,
            at least one.
        to: Where it goes.
    """


def test_the_schema_comes_from_type_hints_and_the_docstring():
    schema = order.definition.schema
    properties, definitions = schema.parameters["properties"], schema.parameters["$defs"]
    assert (schema.name, schema.description) == ("order", "Place an order.")
    assert schema.parameters["required"] == ["lines", "to", "payment", "count"]
    assert list(properties) == ["lines", "to", "payment", "count", "day", "speed", "colours"]
    assert properties["count"] == {
        "type": "integer",
        "exclusiveMinimum": 0,
        "description": "How many, at least one.",
    }
    assert set(definitions) == {"Line", "Address", "Card", "Colour"}
    assert properties["payment"]["properties"]["card"] == {"$ref": "#/$defs/Card"}


def test_arguments_arrive_as_their_types_and_bad_ones_name_their_place():
    text = '{"lines":[{"sku":"a"}],"to":{"city":"Oslo"},'
    text += '"payment":{"card":{"digits":"4111"}},"count":"3"}'
    arguments = order.parse(text)
    assert (arguments["lines"], arguments["to"]) == ([Line("a")], Address("Oslo"))
    assert (arguments["payment"].card, arguments["count"]) == (Card(digits="4111"), 3)
    assert arguments["colours"] is not order.parse(text)["colours"]
    with pytest.raises(InvalidInput, match=r"(?s)at least 4.*\$\.payment"):
        order.parse(text.replace("4111", "4"))


@pytest.mark.parametrize(
    "section",
    [
        "Args:\n    a: First\n        line.\n    b (dict[str, int]): Second: more.\n",
        "Parameters\n----------\na : int\n    First\n    line.\nb\n    Second: more.\n",
        ":param a: First\n    line.\n:param int b: Second: more.\n",
    ],
    ids=["google", "numpy", "sphinx"],
)
def test_parameters_are_described_in_any_common_style(section):
    description, notes = split_docstring(f"Does it.\n\n{section}")
    assert (description, notes) == ("Does it.", {"a": "First line.", "b": "Second: more."})


def test_methods_partials_objects_and_wrapped_coroutines_are_tools(rt):
    class Shop:
        def price(self, n: int):
            return n

        async def __call__(self, n: int):
            return n + 1

    def scaled(n: int, by: int):
        return n * by

    async def slow(n: int):
        await asyncio.sleep(0)
        return -n

    wrapped = functools.wraps(slow)(lambda **arguments: slow(**arguments))
    tools = [Shop().price, tool(Shop(), name="shop"), functools.partial(scaled, by=3), wrapped]
    replies = [calling(name, n=2) for name in ("price", "shop", "scaled", "slow")]
    run = rt.run(scripted(*replies, "Done.", tools=tools), "Go").run_id
    assert [each.text for each in results(rt.log, run)] == ["2", "3", "6", "-2"]
    assert tool(scaled)(2, by=4) == 8


def test_results_may_be_models_or_media(rt):
    picture = Image("data:image/png;base64,AAAA")
    tools = [
        tool(lambda: [Card(digits="4111")], name="cards"),
        tool(lambda: ["See:", picture], name="draw"),
    ]
    run = rt.run(scripted(calling("cards"), calling("draw"), "Done.", tools=tools), "Go").run_id
    contents = [each.content for each in results(rt.log, run)]
    assert contents == ['[{"digits":"4111"}]', (Text("See:"), picture)]


def plain(cents: int):
    pass


def unreadable(socket: asyncio.Queue):
    pass


def late_reconciler():
    pay = tool(plain)
    scripted(tools=[pay])
    pay.reconciler(plain)


@pytest.mark.parametrize(
    ("declare", "cause"),
    [
        (lambda: tool(lambda *args: None, name="x"), "by name"),
        (lambda: tool(unreadable), "'unreadable' cannot be a tool"),
        (lambda: tool(lambda: None), "a name is 1 to 64"),
        (lambda: tool(plain, effect="write"), "'read', 'idempotent' or 'once'"),
        (lambda: tool(plain, efect="read"), "no option 'efect'"),
        (lambda: tool(plain, risk="high"), "Invalid enum value 'high'"),
        (lambda: tool(plain, timeout=0), "positive"),
        (lambda: tool(plain, approval=lambda amount: True), "some of the tool's own"),
        (lambda: tool(lambda: (yield), name="x"), "a generator"),
        (lambda: tool(lambda ctx: None, name="x"), "annotate it as ToolContext"),
        (lambda: Tool.from_schema({}, plain), "in a ToolSchema"),
        (lambda: scripted(handoffs="billing"), "handoffs must be a list"),
        (lambda: scripted(stop=Stop(on_tool=("nope",))), "none of its tools"),
        (late_reconciler, "before an agent has it"),
        (lambda: scripted(tools=[plain, plain]), "2 tools are named 'plain'"),
        (lambda: scripted(max_iterations=0), "max_iterations must be more than 0"),
        (lambda: scripted(stop=Stop(cost=1)), "needs a price"),
        (lambda: scripted(stop=Stop(on_text="(")), "not a regular expression"),
        (lambda: scripted(forbid=["bad"]), "Invalid enum value 'bad'"),
        (lambda: Agent("", "openai:x"), "a name is"),
        (lambda: Agent("a", None), "neither a model"),
        (lambda: Runtime("x", [scripted(), scripted()]), "two agents are named"),
    ],
)
def test_a_wrong_declaration_is_refused_with_its_cause(declare, cause):
    with pytest.raises(InvalidInput, match=cause):
        declare()


def test_pydantics_rules_on_parameters_are_shown_and_kept():
    class Trip(pydantic.BaseModel, strict=True):
        day: date

    @tool
    def book(
        seats: pydantic.PositiveInt,
        what: Trip | Card,
        bags: int = pydantic.Field(1, le=3, description="Checked."),
    ):
        pass

    properties = book.definition.schema.parameters["properties"]
    assert properties["seats"]["exclusiveMinimum"] == 0
    assert (properties["bags"]["maximum"], properties["bags"]["description"]) == (3, "Checked.")
    text = '{"seats": 2, "what": {"day": "2027-01-02"}}'
    assert book.parse(text) == {"seats": 2, "what": Trip(day=date(2027, 1, 2)), "bags": 1}
    with pytest.raises(InvalidInput, match=r"(?s)greater than 0.*\$\.seats"):
        book.parse(text.replace(": 2", ": -5"))


def test_two_models_of_one_name_keep_their_own_schemas():
    other = pydantic.create_model("Card", suit=str)

    def play(pay: Payment, hand: list[other]):
        pass

    schema = tool(play).definition.schema.parameters
    references = (
        schema["properties"]["pay"]["properties"]["card"],
        schema["properties"]["hand"]["items"],
    )
    found = [schema["$defs"][each["$ref"].rpartition("/")[2]]["required"] for each in references]
    assert found == [["digits"], ["suit"]]


def test_postponed_annotations_may_name_local_types_and_types_for_checkers_only():
    @dataclass
    class Local:
        where: Path

    def find(what: "Local", ctx: "ToolContext[Database] | None" = None) -> "Row":  # noqa: F821
        pass

    found = tool(functools.lru_cache(find))
    assert found.context_name == "ctx"
    assert found.parse('{"what": {"where": "a/b"}}') == {"what": Local(Path("a/b"))}


def test_an_async_tool_behind_a_plain_wrapper_is_cancelled_on_its_timeout(rt):
    cancelled = threading.Event()

    async def hang():
        try:
            await asyncio.Event().wait()
        finally:
            cancelled.set()

    wrapped = tool(functools.wraps(hang)(lambda: hang()), timeout=0.2)
    assert rt.run(scripted(calling("hang"), tools=[wrapped]), "Go").status == "waiting"
    assert cancelled.wait(PATIENCE)


def test_a_tool_may_have_a_ready_schema(rt):
    schema = ToolSchema("echo", "Echo.", {"type": "object"})
    echo = Tool.from_schema(schema, lambda context, given: [context.attempt, given])
    run = rt.run(scripted(calling("echo", a=1), "Done.", tools=[echo]), "Go").run_id
    assert results(rt.log, run)[0].text == '[1,{"a":1}]'
