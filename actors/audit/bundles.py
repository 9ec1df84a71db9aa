"""A bundle proves one run to someone who has no log. `docs/audit.md` specifies it.

Each record's hash covers the one before it, so a stream needs a proof of its last record only.
"""

import json
from collections.abc import Callable, Iterator
from typing import Annotated, Any, Literal
from uuid import UUID

import msgspec
from msgspec import Meta, Struct

from refold.actors.audit.documents import VERSION, Count, Hash, read_document
from refold.actors.audit.findings import first_difference
from refold.actors.step import MAX_CALLS
from refold.events import codec
from refold.events import run as ev
from refold.events.errors import InvalidInput, NotFound
from refold.events.ids import RunId
from refold.events.messages import ToolCall
from refold.events.values import describe
from refold.projections.history import History
from refold.projections.loading import Given, Heritage, Loader, Streams, timeline_of
from refold.projections.record.replay_record import record_of
from refold.projections.state import RunState
from refold.store.anchors import Anchor, included, prove
from refold.store.hashes import NO_HASH, body_digest, record_hash
from refold.store.interface import DamagedLog, Record
from refold.store.paging import Progress

MAX_BUNDLE_BYTES = 256 * 2**20
MAX_MARKS = 16_000_000
"""Commas and opening brackets. They bound the number of values, and so the memory."""
ByStream = dict[bytes, list[Record]]
_encode = msgspec.json.Encoder(enc_hook=str).encode


class _Record(Struct, forbid_unknown_fields=True):
    position: Count
    time: Annotated[int, Meta(ge=-(2**63), le=2**63 - 1)]
    codec: Annotated[int, Meta(ge=0, le=255)]
    salt: Annotated[str, Meta(pattern=r"\A[0-9a-fA-F]{32}\Z")]
    body: str


class _Stream(Struct, forbid_unknown_fields=True):
    id: UUID
    records: Annotated[list[_Record], Meta(min_length=1)]
    proof: Annotated[list[Hash], Meta(max_length=64)]


class _Bundle(Struct, forbid_unknown_fields=True):
    format: str
    version: int
    run_id: RunId
    size: Count
    root: Hash
    streams: list[_Stream]
    record: Any


class BundleVerdict(Struct, frozen=True):
    ok: bool
    run_id: RunId
    records: int = 0
    status: str | None = None
    """How the run stood at its last record here. Nothing shows that no later one exists."""
    anchored: bool = False
    """Whether it was held against the reader's own anchor. If not, anyone could have made it."""
    problem: str | None = None


class _Mention(Struct, frozen=True):
    """A stream that a run names, and what it is to that run."""

    stream: bytes
    role: Literal["definition", "earlier", "child"]
    step: int | None = None
    """Of a fork's source, the step up to which it is shared."""


def _mentions(records: list[Record]) -> Iterator[_Mention]:
    for _, events in timeline_of(records):
        for event in events:
            match event:
                case ev.RunStarted(definition=digest) | ev.HandedOff(definition=digest):
                    yield _Mention(codec.definition_stream(digest), "definition")
                    if isinstance(event, ev.RunStarted) and (fork := event.fork):
                        yield _Mention(codec.definition_stream(fork.definition), "definition")
                        yield _Mention(fork.source.bytes, "earlier", fork.step)
                case ev.TurnBegan(previous) if previous:
                    yield _Mention(previous.bytes, "earlier")
                case ev.ChildStarted(run_id=child):
                    yield _Mention(child.bytes, "child")


class Bundled(Streams):
    """Reads the streams of a bundle. A run whose past is not among them is folded without it."""

    def __init__(self, streams: ByStream) -> None:
        super().__init__()
        self.streams = streams

    def checked(self, stream: bytes) -> list[Record]:
        return self.streams.get(stream, [])  # they were checked as they were unpacked or read

    def heritage(self, previous: RunId) -> Heritage:
        return super().heritage(previous) if previous.bytes in self.streams else (History(), {})

    def prefix(self, run_id: RunId, step: int) -> RunState | None:
        return super().prefix(run_id, step) if run_id.bytes in self.streams else None

    def record(self, run_id: RunId, read: Callable[[bytes], list[Record]]) -> Any:
        """The replay record, as plain data. It asks `read` for the run's outbox deliveries."""
        timeline = timeline_of(self.checked(run_id.bytes))
        record = record_of(run_id, timeline, Given(self), lambda id: timeline_of(read(id.bytes)))
        return msgspec.json.decode(_encode(record))

    def lacks(self, run_id: RunId, *, children: bool) -> bool:
        """Whether a replay of the run would need a stream that is not here."""
        wanted = ("earlier", "child") if children else ("earlier",)
        mentions = _mentions(self.streams[run_id.bytes])
        return any(each.role in wanted and each.stream not in self.streams for each in mentions)


def _read(loader: Loader, stream: bytes, size: int) -> list[Record]:
    return [record for record in loader.checked(stream) if record.position <= size]


def _up_to_step(records: list[Record], step: int) -> list[Record]:
    for number, (_, events) in enumerate(timeline_of(records), 1):
        if any(type(event) is ev.StepStarted and event.step == step for event in events):
            return records[:number]
    return records


def _gather(read: Callable[[bytes], list[Record]], run_id: RunId, *, history: bool) -> ByStream:
    """A run and its definitions and, with `history`, all that a replay of it needs."""
    streams: ByStream = {}
    wanted = [_Mention(run_id.bytes, "child")]
    for each in wanted:
        if each.stream in streams:
            continue
        records = read(each.stream)
        streams[each.stream] = records if each.step is None else _up_to_step(records, each.step)
        for found in _mentions(streams[each.stream]):
            # Of an earlier run only its own transcript matters, and not how its sub-agents worked.
            needed = found.role == "earlier" or each.role == "child"
            if found.role == "definition" or (history and needed):
                wanted.append(found)
    return streams


def export(
    loader: Loader, run_id: RunId, history: bool, anchor: Anchor | None, progress: Progress | None
) -> bytes:
    size = loader.store.size() if anchor is None else anchor.size
    streams = _gather(lambda stream: _read(loader, stream, size), run_id, history=history)
    if not all(streams.values()):
        raise NotFound(f"there is no run {run_id} in the first {size:,} records of the log")
    record = Bundled(streams).record(
        run_id, lambda delivery: streams.setdefault(delivery, _read(loader, delivery, size))
    )
    found, proofs = prove(loader.store, [r[-1].position for r in streams.values()], size, progress)
    if anchor not in (None, found):
        raise DamagedLog(f"the first {size:,} records are not those of the anchor")
    packed = [
        _Stream(
            UUID(bytes=stream),
            [_Record(r.position, r.time, r.codec, r.salt.hex(), r.body.decode()) for r in records],
            [node.hex() for node in proofs[records[-1].position]],
        )
        for stream, records in streams.items()
    ]
    bundle = _Bundle("refold-bundle", VERSION, run_id, size, found.root.hex(), packed, record)
    return _bounded(_encode(bundle) + b"\n")


def _bounded(data: bytes) -> bytes:
    if len(data) > MAX_BUNDLE_BYTES or sum(map(data.count, b",[{")) > MAX_MARKS:
        limits = f"{MAX_BUNDLE_BYTES:,} bytes or {MAX_MARKS:,} commas and opening brackets"
        raise InvalidInput(f"the bundle is over the limit of {limits}")
    return data


def _unpack(stream: _Stream, anchor: Anchor) -> list[Record]:
    records: list[Record] = []
    name, last = stream.id.bytes, NO_HASH
    for seq, each in enumerate(stream.records, 1):
        salt, body = bytes.fromhex(each.salt), each.body.encode(errors="surrogatepass")
        header = (each.position, name, seq, each.time, each.codec, body_digest(salt, body))
        last = record_hash(*header, last)
        records.append(Record(*header, last, salt, body))
    proof = [bytes.fromhex(node) for node in stream.proof]
    if not included(anchor, records[-1].position, last, proof):
        raise DamagedLog(f"the records of stream {stream.id} are not in the anchored log")
    return records


def _check_shape(streams: ByStream) -> None:
    """Refuse what no runtime writes, and what would keep a fold busy for ever."""
    for records in streams.values():
        for each in _mentions(records):
            if each.role != "definition" and each.stream in streams:
                gap = streams[each.stream][0].position - records[0].position
                if gap == 0 or (gap < 0) != (each.role == "earlier"):
                    raise DamagedLog("its runs refer to each other out of order")
        for _, events in timeline_of(records):
            for reply in (event for event in events if type(event) is ev.ModelReplied):
                if sum(type(part) is ToolCall for part in reply.parts) > MAX_CALLS:
                    raise DamagedLog(f"a reply has more than {MAX_CALLS:,} calls")


def _canonical(value: Any) -> str:
    """In JSON 1.0 is 1, as it is in Python, but `true` is not."""

    def number(text: str) -> float:
        return int(found) if (found := float(text)).is_integer() else found

    return json.dumps(json.loads(json.dumps(value), parse_float=number), sort_keys=True)


def examine(data: bytes, trusted: Anchor | None) -> tuple[BundleVerdict, Bundled]:
    """The verdict on a bundle, and a reader of its streams if it is sound."""
    bundle = read_document(_bounded(data), _Bundle, "bundle")
    run_id, anchor = bundle.run_id, Anchor(bundle.size, bytes.fromhex(bundle.root))
    try:
        if trusted is not None and trusted.size != anchor.size:
            raise DamagedLog(
                f"it is proven against {anchor.size:,} records, and the anchor covers"
                f" {trusted.size:,}: have it exported against this anchor"
            )
        streams = {each.id.bytes: _unpack(each, trusted or anchor) for each in bundle.streams}
        if len(streams) < len(bundle.streams) or (trusted or anchor) != anchor:
            raise DamagedLog("it repeats a stream, or names another root than the anchor")
        _check_shape(streams)
        reader = Bundled(streams)
        reached = _gather(reader.checked, run_id, history=True)
        derived = reader.record(run_id, lambda sent: reached.setdefault(sent, reader.checked(sent)))
        if strays := streams.keys() - reached.keys():
            raise DamagedLog(f"the stream {UUID(bytes=min(strays))} is no part of this run")
        if _canonical(derived) != _canonical(bundle.record):
            field, *_ = first_difference(bundle.record, derived, "record")
            raise DamagedLog(f"{field} does not follow from its events")
    except Exception as error:  # forged events can trip the fold in any way
        return BundleVerdict(False, run_id, problem=describe(error)), Bundled({})
    records, status = sum(map(len, streams.values())), bundle.record["status"]
    return BundleVerdict(True, run_id, records, status, trusted is not None), reader
