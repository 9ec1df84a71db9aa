import asyncio

import pytest

from refold import Agent, Completion, InvalidInput, Runtime, StepId, Text, TextDelta, tool
from tests.support import Gate, calling, scripted

pytestmark = pytest.mark.both_back_ends


class Dictating:
    """Streams two words, waits at the gate, and streams two more."""

    name = "dictating"

    def __init__(self):
        self.gate = Gate()

    async def stream(self, request):
        words = ["one ", "two ", "three ", "four"]
        for word in words:
            if word == "three ":
                await asyncio.to_thread(self.gate.pass_through)
            yield TextDelta(word)
        yield Completion((Text("".join(words)),))


def said(chunks):
    return "".join(chunk.event.delta for chunk in chunks if isinstance(chunk.event, TextDelta))


def test_a_late_client_gets_the_deltas_so_far_and_can_reconnect_in_mid_reply(rt):
    model = Dictating()
    handle = rt.start(Agent("agent", model), "Go")
    model.gate.wait()
    chunks = handle.stream()
    first = [next(chunks) for _ in range(3)]
    again = handle.stream(after=first[-1].position)
    assert (said(first), next(again).event) == ("one ", TextDelta("two "))
    model.gate.open()
    assert said(again) == "three four"


def test_reconnecting_from_any_position_gives_exactly_the_rest(rt):
    agent = scripted(calling("look"), "Done.", tools=[tool(lambda: 1, name="look")])
    handle = rt.get(rt.run(agent, "Go").run_id)
    chunks = list(handle.stream())
    for place, chunk in enumerate(chunks):
        assert list(handle.stream(after=chunk.position)) == chunks[place + 1 :]
    steps = [StepId.of(handle.run_id, number) for number in range(2)]
    assert list(dict.fromkeys(chunk.step_id for chunk in chunks)) == steps
    assert {chunk.run_id for chunk in chunks} == {handle.run_id}
    events = [chunk.event for chunk in chunks if not isinstance(chunk.event, TextDelta)]
    assert events == [entry.event for entry in rt.log.events(handle.run_id)]
    with pytest.raises(InvalidInput, match="not the position"):
        handle.astream(after="12")
    with pytest.raises(InvalidInput, match="not the position"):
        list(handle.stream(after="99.0.0.0.0"))


def test_a_consumer_that_stalls_does_not_stall_the_run_or_miss_text(rt):
    model = Dictating()
    handle = rt.start(Agent("agent", model), "Go")
    chunks = handle.stream()
    next(chunks)
    model.gate.open()
    assert handle.wait().output == said(chunks) == "one two three four"


def test_a_run_can_be_streamed_from_another_runtime_and_until_it_waits(location):
    model = Dictating()
    gated = scripted(
        calling("pay"), name="gated", tools=[tool(lambda: 1, name="pay", approval=True)]
    )

    async def main():
        async with Runtime(location) as owner, Runtime(location) as other:
            run = (await owner.astart(Agent("agent", model), "Go")).run_id
            chunks = []
            async for chunk in (await other.aget(run)).astream():
                chunks.append(chunk)
                model.gate.open()
            assert said(chunks) == "one two three four"
            chunks = [chunk async for chunk in (await owner.astart(gated, "Go")).astream()]
            assert chunks[-1].event.tag == "run_waiting"

    asyncio.run(main())
