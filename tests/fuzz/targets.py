"""Each target takes bytes, and raises only if refold mishandles them. Each has a small corpus."""

import asyncio
import json
from contextlib import closing, suppress
from functools import cache
from io import BytesIO
from pathlib import Path
from tempfile import TemporaryDirectory

import msgspec

from refold import DamagedLog, InvalidInput, ModelError, NotFound, RunId, audit, open_log
from refold.actors.audit import bundles
from refold.actors.audit.replaying import Chain, replay_run
from refold.actors.audit.signing import read_anchor, write_anchor
from refold.actors.step import _with_distinct_ids
from refold.cli.conversations import conversations
from refold.cli.importing import Import
from refold.cli.json_file import read_values
from refold.events import codec
from refold.events.messages import Message
from refold.events.run import ModelReplied
from refold.events.values import plain
from refold.ouroboros.seed import Seed
from refold.ouroboros.seed_file import load_seed
from refold.projections.loading import Loader
from refold.providers import chat_reply, failures
from refold.providers.names import resolve_model
from refold.providers.sdk import Endpoint
from refold.store.interface import ANY, ERASURES, Append
from refold.store.local import blocks
from refold.store.opening import open_store
from refold.store.verify import verify
from tests.format.story import unpack
from tests.fuzz import corpus
from tests.providers.calling import request, result, said
from tests.simulation.memory import Disk, MemoryStore

TARGETS = {}
"""By name, the function and what gives its corpus."""


def target(inputs):
    def register(function):
        TARGETS[function.__name__] = function, inputs
        return function

    return register


@cache
def _kept():
    """The records, the anchor and the bundle of the log of format 1."""
    with TemporaryDirectory() as folder:
        with closing(open_store(unpack(Path(folder)), create=False)) as store:
            records = store.scan(0, store.size())
        return records, *(
            Path(folder, name).read_bytes() for name in ("anchor.json", "bundle.json")
        )


def _log_of(appends):
    store = MemoryStore(Disk())
    store.commit([appends])
    return store


@cache
def _small_log():
    return _log_of([Append(r.stream, ANY, r.time, r.body * 4) for r in _kept()[0][:4]])


@target(lambda: [blocks.pack(_small_log().disk.records)])
def block(data):
    """Stored records: damage is named, and whatever still verifies is what was written."""
    sound = _small_log().disk
    store = MemoryStore(Disk())
    store.disk.heads = sound.heads
    with suppress(DamagedLog):
        first = blocks.first_position(data)
        store.disk.records = [blocks.record_at(data, first, r.position) for r in sound.records]
        assert not verify(store).ok or store.disk.records == sound.records


@target(lambda: [r.body for r in _kept()[0] if r.body and r.stream != ERASURES])
def body(data):
    """A body is refused, or it reads as events that can be stored again."""
    with suppress(codec.UnreadableRecord):
        events = codec.decode(data)
        assert codec.decode(codec.encode(events)) == events


def _runs():
    streams = [r.stream for r in _kept()[0] if r.body.startswith(b'[{"type":"run_started"')]
    return [
        b"\n".join([json.dumps(s.hex()).encode(), *(r.body for r in _kept()[0] if r.stream == s)])
        for s in streams
    ]


@target(_runs)
def forged_run(data):
    """A run rewritten with its hashes made right: a replay and a bundle give their verdicts."""
    name, *bodies = data.split(b"\n")
    runs = {json.dumps(r.stream.hex()).encode(): r for r in _kept()[0]}
    if name not in runs or not any(bodies):
        return
    stream, time = runs[name].stream, runs[name].time
    appends = [
        Append(r.stream, ANY, r.time, (bodies or [b""]).pop(0) if r.stream == stream else r.body)
        for r in _kept()[0]
        if r.stream != ERASURES
    ]
    loader = Loader(_log_of(appends + [Append(stream, ANY, time, each) for each in bodies]))
    with suppress(NotFound):
        replay_run(Chain(loader), RunId(bytes=stream))
    try:
        made = bundles.export(loader, RunId(bytes=stream), True, None, None)
    except Exception:  # only the forger sees this
        return
    with suppress(InvalidInput, DamagedLog, NotFound):
        audit.replay(made)


@target(lambda: [_kept()[2]])
def bundle(data):
    """A bundle that passes against the true anchor holds only true records."""
    records, anchored, _ = _kept()
    with suppress(InvalidInput):
        verdict, reader = bundles.examine(data, read_anchor(anchored))
        true = {(r.position, r.stream, r.time, r.body) for r in records}
        found = [record for stream in reader.streams.values() for record in stream]
        assert bool(found) == verdict.ok
        assert all((r.position, r.stream, r.time, r.body) in true for r in found)


@target(lambda: [_kept()[1]])
def anchor(data):
    with suppress(InvalidInput):
        read = read_anchor(data)
        assert read_anchor(write_anchor(read)) == read


@target(corpus.transcripts)
def transcript(data):
    """A file is refused before anything is written, or all of it comes back out as it went in."""
    job = Import(BytesIO(data), None)
    try:
        job.check(None, lambda: None)
    except InvalidInput:
        return
    given = {
        plain(str(each["id"])): plain(each["messages"]) for _, each in read_values(BytesIO(data))
    }
    with TemporaryDirectory() as folder:
        open_store(folder, create=True).close()
        with open_log(folder) as log:
            asyncio.run(job.run(folder, log, lambda: None))
            assert {each.id: each.messages for each in conversations(log)} == given


def _seed_file(suffix, data):
    """A file is refused with its cause, or gives a seed that can be stored and read back."""
    with TemporaryDirectory() as folder:
        (path := Path(folder, f"seed{suffix}")).write_bytes(data)
        try:
            seed = load_seed(path)
        except InvalidInput:
            return
    assert msgspec.convert(plain(seed), Seed).id == seed.id


@target(corpus.toml_seeds)
def toml_seed(data):
    _seed_file(".toml", data)


@target(corpus.json_seeds)
def json_seed(data):
    _seed_file(".json", data)


def _assemble(api, events):
    """A stream fails as malformed, or its reply can be sent back in the next request."""
    model, endpoint = resolve_model(f"{api}:m"), Endpoint("localhost", api)
    reply = model._reply(endpoint)
    try:
        for event in events():
            reply.feed(event)
        whole = reply.complete()
        parts = _with_distinct_ids(whole.parts, 0)
        stored = codec.storable(ModelReplied(0, parts, whole.finish, whole.usage))
    except (ModelError, *failures._MALFORMED):
        return
    assert stored.usage is None or min(msgspec.structs.astuple(stored.usage)) >= 0
    answer = Message("assistant", stored.parts)
    history = said("user", "Hi"), answer, *map(result, answer.calls), said("user", "And?")
    msgspec.json.encode(model._body(request(*history), endpoint))


def _lines(data):
    return lambda: map(json.loads, data.split(b"\n"))


@target(corpus.anthropic_streams)
def anthropic_stream(data):
    _assemble("anthropic", _lines(data))


@target(corpus.responses_streams)
def responses_stream(data):
    _assemble("openai-responses", _lines(data))


@target(corpus.chat_streams)
def chat_stream(data):
    """Also through our own reader of server-sent events, in pieces that end anywhere."""
    wire = b"".join(b"data: %b\r\n\r\n" % line for line in (*data.split(b"\n"), b"[DONE]"))

    async def pieces(size):
        for start in range(0, len(wire), size):
            yield wire[start : start + size]

    async def read(size):
        return [event async for event in chat_reply.chunks(pieces(size))]

    def events():
        whole, cut = (_finish(read(size)) for size in (len(wire), 1 + len(wire) % 97))
        assert repr(whole) == repr(cut)
        return whole

    _assemble("openai", events)


def _finish(coroutine):
    """The result of a coroutine that never waits."""
    try:
        coroutine.send(None)
    except StopIteration as end:
        return end.value
    raise AssertionError("it waits")
