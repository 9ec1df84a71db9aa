"""Events to record bodies and back. A body is a JSON array of tagged objects."""

from collections.abc import Sequence
from functools import reduce
from hashlib import sha256
from operator import or_
from typing import TypeVar, cast

import msgspec

from refold.events import outbox, run, shared
from refold.events.definitions import Definition
from refold.events.errors import InvalidInput, RefoldError
from refold.events.run import Event
from refold.events.values import to_foreign, to_json

E = TypeVar("E", bound=Event)

EVENT_TYPES: dict[str, type[Event]] = {
    str(kind.__struct_config__.tag): kind
    for module in (run, shared, outbox)
    for kind in vars(module).values()
    if isinstance(kind, type) and issubclass(kind, Event) and kind.__struct_config__.tag
}
_AnyEvent = reduce(or_, EVENT_TYPES.values())
_encode = msgspec.json.Encoder().encode
_decode_event = msgspec.json.Decoder(_AnyEvent, dec_hook=to_foreign).decode
_decode_body = msgspec.json.Decoder(list[_AnyEvent], dec_hook=to_foreign).decode  # type: ignore[valid-type]


class UnreadableRecord(RefoldError):
    """A record holds something that this release cannot read."""


def storable(event: E) -> E:
    """The event exactly as it will read back, or `InvalidInput` if it would not."""
    try:
        return cast(E, _decode_event(to_json(event)))
    except msgspec.DecodeError as error:
        raise InvalidInput(str(error)) from None


def encode(events: Sequence[Event]) -> bytes:
    """A body. Constructors and encoders check nothing, so it is read back before it is trusted."""
    try:
        body = _encode(events)
        _decode_body(body)
    except (TypeError, ValueError, RecursionError, msgspec.MsgspecError) as error:
        raise InvalidInput(f"an event would not decode again: {error}") from None
    return body


def decode(body: bytes) -> list[Event]:
    try:
        events: list[Event] = _decode_body(body)
    except (ValueError, RecursionError, msgspec.DecodeError) as error:
        raise UnreadableRecord(
            f"a record is damaged or was written by a newer release of refold: {error}"
        ) from None
    return events


def digest_of(definition: Definition) -> str:
    return sha256(_encode(definition)).hexdigest()


def definition_stream(digest: str) -> bytes:
    return bytes.fromhex(digest[:32])
