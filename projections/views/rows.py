"""A view's rows: as a fold sees them, and as they are stored.

    key:    <generation> <account> <run or thread> <key>
    value:  [account, thread, run] \\n <the whole key, if it is long> \\n <the value>

The account with the run or thread is a *partition*: all that one call of a fold can reach. A long
key is stored as its head and its digest, so only keys that share a head are out of order.
"""

from collections.abc import Callable
from functools import lru_cache
from hashlib import sha256
from typing import Any, Generic, TypeVar, overload

import msgspec
from msgspec import Struct

from refold.events.errors import InvalidInput
from refold.events.ids import RunId, derive
from refold.events.values import to_foreign, to_json
from refold.projections.index import stamp
from refold.projections.turns import thread_stream
from refold.projections.views.layout import Changes
from refold.projections.views.selecting import Run

V = TypeVar("V")
D = TypeVar("D")
HEAD_BYTES = 124
MAX_KEY_BYTES = 2**20
PARTITION_BYTES = {"log": 0, "account": 16, "thread": 40, "run": 40}

_ABSENT: Any = object()
_decode_owner = msgspec.json.Decoder(
    tuple[str | None, str | None, RunId | None], dec_hook=to_foreign
).decode


class Row(Struct, Generic[V], frozen=True):
    """One entry of a view, with whose it is as far as the projection's `per` tells them apart."""

    key: str
    value: V
    account: str | None = None
    thread: str | None = None
    run_id: RunId | None = None


class Codec(Generic[V]):
    def __init__(self, kind: Any) -> None:
        try:
            self.decode: Callable[[bytes], V] = msgspec.json.Decoder(
                kind, dec_hook=to_foreign
            ).decode
        except TypeError as error:
            raise InvalidInput(f"a view cannot hold values of type {kind!r}: {error}") from None
        self.as_is = int if kind in (int, Any) else None
        """A type whose values are known to read back as they are."""

    def row(self, tail: bytes, stored: bytes) -> Row[V]:
        owner, _, value = stored.split(b"\n", 2)
        return Row(key_text(tail, stored), self.decode(value), *_decode_owner(owner))


@lru_cache(maxsize=4096)
def account_partition(account: str | None) -> bytes:
    return derive("account", account).bytes


def thread_partition(account: str | None, thread: str) -> bytes:
    return account_partition(account) + b"\xff" * 8 + thread_stream(account, thread)


def partition_of(per: str, run: Run) -> bytes:
    """Runs lie in the order of their starts, so that a rebuild writes few pages."""
    if per in ("log", "account"):
        return account_partition(run.account)[: PARTITION_BYTES[per]]
    if per == "thread" and run.thread is not None:
        return thread_partition(run.account, run.thread)
    return account_partition(run.account) + stamp(run.started_at) + run.id.bytes


def is_alone(per: str, run: Run) -> bool:
    """Whether the run has a partition to itself."""
    return per == "run" or (per == "thread" and run.thread is None)


def key_bytes(key: object) -> bytes:
    if not isinstance(key, str):
        raise InvalidInput(f"a view's keys are strings, not {type(key).__name__}")
    data = key.encode(errors="surrogatepass")
    if len(data) > MAX_KEY_BYTES:
        raise InvalidInput(f"a key has {len(data):,} bytes; the limit is {MAX_KEY_BYTES:,}")
    return data


def key_tail(key: object) -> bytes:
    """What follows the partition in a stored key."""
    data = key_bytes(key)
    return data if len(data) <= HEAD_BYTES else data[:HEAD_BYTES] + sha256(data).digest()[:16]


def key_text(tail: bytes, stored: bytes) -> str:
    if len(tail) > HEAD_BYTES:
        tail = stored.split(b"\n", 2)[1].replace(b"\xff", b"\n")
    return tail.decode(errors="surrogatepass")


class Rows(Generic[V]):
    """The view as a fold sees it: a mapping that cannot be listed.

    What is put into it is copied. What is taken from it may be changed in place.
    """

    __slots__ = ("_as_is", "_codec", "_load", "_owner", "_prefix", "_stored", "_values")

    def __init__(
        self, codec: Codec[V], prefix: bytes, per: str, run: Run, load: Callable[[bytes], Any]
    ) -> None:
        self._codec, self._as_is, self._prefix, self._load = codec, codec.as_is, prefix, load
        self._owner = (
            None if per == "log" else run.account,
            run.thread if per in ("thread", "run") else None,
            str(run.id) if is_alone(per, run) else None,
        )
        self._values: dict[str, V] = {}
        self._stored: dict[str, tuple[bytes, bytes | None]] = {}

    def _fetch(self, key: str) -> V:
        place = self._prefix + key_tail(key)
        stored = self._load(place)
        value = _ABSENT if stored is None else self._codec.decode(stored.split(b"\n", 2)[2])
        self._stored[key], self._values[key] = (place, stored), value
        return value

    @overload
    def get(self, key: str) -> V | None: ...
    @overload
    def get(self, key: str, default: D) -> V | D: ...
    def get(self, key: str, default: Any = None) -> Any:
        values = self._values
        value = values[key] if key in values else self._fetch(key)
        return default if value is _ABSENT else value

    def __getitem__(self, key: str) -> V:
        if (value := self.get(key, _ABSENT)) is _ABSENT:
            raise KeyError(key)
        return value

    def __contains__(self, key: str) -> bool:
        return self.get(key, _ABSENT) is not _ABSENT

    def __iter__(self) -> Any:
        raise TypeError("a fold cannot list its view: keep what belongs together under one key")

    def __setitem__(self, key: str, value: V) -> None:
        values = self._values
        before = values[key] if key in values else self._fetch(key)
        if type(value) is not self._as_is and value is not before:
            value = self._codec.decode(to_json(value))
        values[key] = value

    def __delitem__(self, key: str) -> None:
        if self.pop(key, _ABSENT) is _ABSENT:
            raise KeyError(key)

    def setdefault(self, key: str, default: V) -> V:
        if key not in self:
            self[key] = default
        return self._values[key]

    @overload
    def pop(self, key: str) -> V | None: ...
    @overload
    def pop(self, key: str, default: D) -> V | D: ...
    def pop(self, key: str, default: Any = None) -> Any:
        value = self.get(key, default)
        self._values[key] = _ABSENT
        return value

    def _settle(self, changes: Changes) -> None:
        """Add the rows that differ from what was loaded."""
        owner = msgspec.json.encode(self._owner)
        for key, value in self._values.items():
            place, before = self._stored[key]
            after = None
            if value is not _ABSENT:
                data = to_json(value)
                self._codec.decode(data)  # a change in place has not been checked yet
                whole = key_bytes(key)
                # No byte of UTF-8 is 0xff.
                whole = whole.replace(b"\n", b"\xff") if len(whole) > HEAD_BYTES else b""
                after = b"\n".join((owner, whole, data))
            if after != before:
                changes[place] = after
