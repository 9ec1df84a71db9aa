"""The CPU time of a streamed reply through a runtime, against the bare SDK on the same stream.

    python bench/streaming.py [--rounds N]

The server is another process, so its time is not counted. It writes each event by itself, as fast
as it can. refold's side is a whole run on a real log, with a reader of its chunks. The SDK's side
sends the same conversation with `create(stream=True)` and iterates over the events.
"""

import argparse
import asyncio
import multiprocessing
import os
import statistics
import sys
import tempfile
import time
from pathlib import Path

import anthropic
import openai

from refold import Agent, Message, Runtime, Text

sys.path.insert(0, str(Path(__file__).parents[1]))
from tests.providers.picky import message_events
from tests.providers.server import Answer, Server, chunk, sse

APIS = ("openai", "openai-responses", "anthropic")
CASES = ((2000, 0), (200, 0), (20, 0), (200, 400))
"""The deltas of the reply, and the messages of history before the question."""
CALLS = 10
WORD = " word"
SENTENCE = "A message of the length that people and models usually write. " * 5


def events(path, count):
    if path.endswith("/messages"):
        deltas = [{"type": "text_delta", "text": WORD}] * count
        return message_events([[{"type": "text", "text": ""}, *deltas]], "end_turn")
    if path.endswith("/completions"):
        piece = chunk(content=WORD) | {"model": "m", "created": 1}
        return [*[piece] * count, chunk("stop"), "[DONE]"]
    place = {"item_id": "msg_1", "output_index": 0, "content_index": 0, "sequence_number": 1}
    piece = {"type": "response.output_text.delta", "delta": WORD, "logprobs": [], **place}
    item = {"type": "message", "content": [{"type": "output_text", "text": WORD * count}]}
    return [*[piece] * count, {"type": "response.completed", "response": {"output": [item]}}]


def serve(pipe):
    """The name of the model says how many deltas to send."""

    def answer(asked):
        server.requests.clear()
        return Answer([sse(event) for event in events(asked.path, int(asked.body["model"]))])

    with Server(answer) as server:
        pipe.send(server.environment)
        pipe.recv()


async def bare(client, api, deltas, history):
    messages = [*history, {"role": "user", "content": SENTENCE}]
    asked = {"model": str(deltas), "stream": True}
    if api == "anthropic":
        stream = await client.messages.create(messages=messages, max_tokens=16_000, **asked)
    elif api == "openai":
        stream = await client.chat.completions.create(messages=messages, **asked)
    else:
        stream = await client.responses.create(input=messages, store=False, **asked)
    async for _ in stream:
        pass


async def through(rt, agent, thread):
    handle = await rt.astart(agent, SENTENCE, thread=thread)
    async for _ in handle.astream():
        pass
    if (result := await handle).status != "completed":
        raise SystemExit(f"the run did not complete: {result.reason}")


async def milliseconds(call):
    began = time.process_time()
    for _ in range(CALLS):
        await call()
    return (time.process_time() - began) * 1000 / CALLS


async def compare(rt, client, api, deltas, length, rounds):
    agent = Agent("bench", f"{api}:{deltas}")
    roles = ["user", "assistant"] * (length // 2)
    history = [{"role": role, "content": SENTENCE} for role in roles]
    ours, theirs = [], []
    for number in range(rounds + 1):
        thread = f"{api} {number}" if length else None
        if length:
            earlier = [Message(role, (Text(SENTENCE),)) for role in roles[:-1]]
            await rt.arun(agent, earlier, thread=thread)
        ours.append(await milliseconds(lambda thread=thread: through(rt, agent, thread)))
        theirs.append(await milliseconds(lambda: bare(client, api, deltas, history)))
    return statistics.median(ours[1:]), statistics.median(theirs[1:])  # the first round warms up


async def main(rounds):
    print(f"{'API':<18}{'deltas':>7}{'history':>9}{'refold ms':>11}{'SDK ms':>9}{'ratio':>7}")
    with tempfile.TemporaryDirectory() as folder:
        async with Runtime(Path(folder, "log")) as rt:
            for api in APIS:
                make = anthropic.AsyncAnthropic if api == "anthropic" else openai.AsyncOpenAI
                async with make() as client:
                    for deltas, length in CASES:
                        ours, theirs = await compare(rt, client, api, deltas, length, rounds)
                        figures = f"{ours:>11.1f}{theirs:>9.1f}{ours / theirs:>7.2f}"
                        print(f"{api:<18}{deltas:>7}{length:>9}{figures}")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--rounds", type=int, default=5)
    rounds = parser.parse_args().rounds
    near, far = multiprocessing.Pipe()
    multiprocessing.get_context("spawn").Process(target=serve, args=(far,), daemon=True).start()
    os.environ.update(near.recv())
    asyncio.run(main(rounds))
