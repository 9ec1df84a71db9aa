import asyncio
import base64
import gc
import json
import struct
import subprocess
import sys
import weakref
import zlib

import anthropic
import openai
import pytest

from refold import Agent, Runtime
from refold.agents.model import Model, ModelError
from refold.events.errors import InvalidInput, MissingExtra
from refold.events.messages import text_of
from refold.providers import AnthropicMessages, OpenAIChat, OpenAIResponses
from refold.providers.names import resolve_model
from tests.providers.calling import APIS, drain, request
from tests.providers.picky import Picky, Turn, message_events
from tests.providers.server import KEY, Answer, Server


@pytest.fixture
def server(monkeypatch):
    with Server(Picky(Turn("Hi"))) as server:
        yield server.point(monkeypatch)


def test_naming_a_model_imports_no_sdk_and_needs_no_key():
    script = f"""
import sys
from refold.providers.names import resolve_model
for api in {APIS}:
    resolve_model(api + ":m")
print(sorted(sys.modules.keys() & {{"openai", "anthropic", "httpx2", "pydantic"}}))"""
    assert subprocess.check_output([sys.executable, "-c", script], env={}, text=True) == "[]\n"


def test_a_name_is_split_at_its_first_colon():
    model = resolve_model("OpenAI: qwen3:8b")
    assert isinstance(model, Model)
    assert model.name == "openai:qwen3:8b"


@pytest.mark.parametrize("name", ["gpt-5", "openai:", "ollama:qwen3", ""])
def test_a_bad_name_is_refused_with_the_forms_that_work(name):
    with pytest.raises(InvalidInput, match="'openai:MODEL', 'openai-responses:MODEL'"):
        resolve_model(name)


def test_a_missing_sdk_names_its_extra(server, monkeypatch):
    monkeypatch.setitem(sys.modules, "anthropic", None)
    with pytest.raises(MissingExtra, match=r"refold\[anthropic\]"):
        asyncio.run(drain(resolve_model("anthropic:m")))


@pytest.mark.parametrize("make", [openai.OpenAI, anthropic.AsyncAnthropic])
def test_a_sync_client_or_another_sdks_is_refused(server, make):
    with pytest.raises(InvalidInput, match=f"async client.*AsyncOpenAI, not {make.__name__}"):
        OpenAIChat("m", make())


@pytest.mark.parametrize("api", APIS)
def test_each_loop_reuses_one_connection_and_leaves_nothing_behind(server, api):
    model, loops = resolve_model(f"{api}:m"), []

    async def twice():
        loops.append(weakref.ref(asyncio.get_running_loop()))
        await drain(model)
        await drain(model)

    for _ in range(2):
        asyncio.run(twice())
        assert server.is_left()
        assert server.requests[-1].port == server.requests[-2].port
    gc.collect()
    assert [loop() for loop in loops] == [None, None]


@pytest.mark.parametrize("api", APIS)
def test_closing_waits_for_streams_and_the_model_works_afterwards(server, api):
    async def main():
        model = resolve_model(f"{api}:m")
        stream = model.stream(request())
        await anext(stream)
        await model.aclose()
        assert text_of([item async for item in stream][-1].parts) == "Hi"
        assert await asyncio.to_thread(server.is_left)
        await drain(model)
        await model.aclose()
        assert await asyncio.to_thread(server.is_left)

    asyncio.run(main())


@pytest.mark.parametrize("api", APIS)
@pytest.mark.parametrize("how", ["close", "cancel"])
def test_leaving_a_stream_closes_its_connection(server, api, how):
    picky = Picky(Turn("Hi", [("f", "{}")], cut_at='"name": "f"'))
    server.answers = [lambda asked: Answer(picky(asked), then="hang")]

    async def main():
        stream = resolve_model(f"{api}:m").stream(request())
        await anext(stream)
        if how == "close":
            await stream.aclose()
        else:
            with pytest.raises(TimeoutError):
                await asyncio.wait_for(anext(stream), 0.02)
        assert await asyncio.to_thread(server.is_left)

    asyncio.run(main())


@pytest.mark.parametrize("make", [OpenAIChat, OpenAIResponses, AnthropicMessages])
def test_a_ready_client_stays_open_and_serves_one_loop_after_another(server, make):
    client = anthropic.AsyncAnthropic() if make is AnthropicMessages else openai.AsyncOpenAI()
    model = make("m", client)

    async def main():
        await drain(model)
        reply = (await drain(model))[-1]
        assert server.requests[-1].port == server.requests[-2].port
        await model.aclose()
        return text_of(reply.parts)

    assert [asyncio.run(main()) for _ in range(3)] == ["Hi"] * 3
    assert not client.is_closed()
    assert len(server.requests) == 6
    assert server.is_left()


def test_a_ready_client_serves_two_loops_at_once(server):
    client = openai.AsyncOpenAI()
    with asyncio.Runner() as first, asyncio.Runner() as second:
        for runner in first, second, first, second:
            assert text_of(runner.run(drain(OpenAIChat("m", client)))[-1].parts) == "Hi"
    assert len({asked.port for asked in server.requests}) == len(server.requests) == 4


@pytest.mark.filterwarnings("ignore")  # of the connection that the first loop leaves open
def test_a_loop_that_was_closed_without_a_shutdown_costs_an_unsent_attempt(server):
    model, loop = OpenAIChat("m", openai.AsyncOpenAI()), asyncio.new_event_loop()
    loop.run_until_complete(drain(model))
    loop.close()
    with pytest.raises(ModelError) as caught:
        asyncio.run(drain(model))
    assert (caught.value.passing, len(server.requests)) == (True, 1)
    assert text_of(asyncio.run(drain(model))[-1].parts) == "Hi"
    del model, caught
    gc.collect()


def test_a_ready_client_serves_one_runtime_after_another(server, tmp_path):
    agent = Agent("a", OpenAIChat("m", openai.AsyncOpenAI()))
    for _ in range(2):
        with Runtime(tmp_path / "log") as rt:
            assert [rt.run(agent, "Hi").output for _ in range(2)] == ["Hi", "Hi"]
    assert (len(server.requests), len({asked.port for asked in server.requests})) == (4, 2)


def test_an_azure_client_finds_its_deployment(server):
    picky = Picky(Turn("Hi"))

    def answer(asked):
        assert asked.path == "/openai/deployments/mine/chat/completions?api-version=2025-01-01"
        asked.path = "/completions"
        return picky(asked)

    server.answers = [answer]
    client = openai.AsyncAzureOpenAI(
        azure_endpoint=server.root, api_version="2025-01-01", api_key=KEY
    )
    assert text_of(asyncio.run(drain(OpenAIChat("mine", client)))[-1].parts) == "Hi"
    assert server.requests[0].headers["api-key"] == KEY


def aws_frame(event):
    fields = {b":message-type": b"event", b":event-type": b"chunk"}
    headers = b"".join(bytes([len(k), *k, 7, 0, len(v), *v]) for k, v in fields.items())
    payload = json.dumps({"bytes": base64.b64encode(json.dumps(event).encode()).decode()}).encode()
    frame = struct.pack(">II", 16 + len(headers) + len(payload), len(headers))
    frame += struct.pack(">I", zlib.crc32(frame)) + headers + payload
    return frame + struct.pack(">I", zlib.crc32(frame))


def test_a_bedrock_client_reads_its_own_kind_of_stream(server):
    events = message_events([[{"type": "text"}, {"type": "text_delta", "text": "Hi"}]], "end_turn")
    kind = {"content-type": "application/vnd.amazon.eventstream"}
    server.answers = [Answer(b"".join(map(aws_frame, events)), headers=kind)]
    client = anthropic.AsyncAnthropicBedrock(
        base_url=server.root, aws_region="eu-west-1", api_key=KEY
    )
    assert text_of(asyncio.run(drain(AnthropicMessages("m", client)))[-1].parts) == "Hi"
    assert server.requests[0].path == "/model/m/invoke-with-response-stream"
