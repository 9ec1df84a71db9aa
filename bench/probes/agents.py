"""Agents of large shapes. Those with tools take the number of steps to make as their prompt."""

import asyncio
import random
from collections.abc import Callable
from functools import cache, wraps

from bench.drivers.common import FINAL, words
from refold import Agent, Request, tool
from refold.testing import Call, FunctionModel, Reply


@cache
def text(characters: int, seed: int = 0) -> str:
    return words(random.Random(seed), characters)


def in_style(interface: str, function: Callable) -> Callable:
    """The function as a user of that interface would have written it."""

    @wraps(function)
    async def awaited(*arguments, **named):
        return function(*arguments, **named)

    return awaited if interface == "async" else function


def stepping(interface: str, *, tools: int = 1, characters: int = 1000, delay: float = 0) -> Agent:
    """It calls all its tools in every step. A model that takes time is async, as the SDKs' are."""
    result = text(characters)

    def lookup(step: int) -> str:
        return result

    def answer(request: Request) -> Reply:
        if request.iteration == int(request.messages[0].text):
            return Reply(FINAL)
        calls = [Call(f"lookup_{n}", {"step": request.iteration}) for n in range(tools)]
        return Reply(text(200), calls)

    async def answer_slowly(request: Request) -> Reply:
        await asyncio.sleep(delay)
        return answer(request)

    model = FunctionModel(answer_slowly if delay else in_style(interface, answer))
    function = in_style(interface, lookup)
    toolbox = [tool(function, name=f"lookup_{n}", effect="read") for n in range(tools)]
    return Agent("stepping", model, tools=toolbox, max_iterations=1000)


def chatting(interface: str) -> Agent:
    return Agent("chat", FunctionModel(in_style(interface, lambda request: text(600))))


SHAPES = {"bulky": {"characters": 1_000_000}, "wide": {"tools": 50}}


def __getattr__(name: str) -> Agent:
    """For `refold run`, which should pay only for the agent that it names."""
    if name != "chat" and name not in SHAPES:
        raise AttributeError(name)
    return chatting("sync") if name == "chat" else stepping("sync", **SHAPES[name])
