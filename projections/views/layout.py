"""Where a projection's rows are, and which of them count.

    N <name>                             the projection's name
    V <erasures> <name> a <slot>         the generation that has a slot
    V <erasures> <name> c <id> <shard>   how far a generation has been folded
    V <erasures> <name> r <id> ...       a generation's rows

A *generation* is one build of a view. Readers use the live one; the next is built beside it, and
takes its slot in one commit; a trial is built only to be compared. One without a slot is rubbish.

Everything lies under the number of erasures that the log had seen, so an erasure outdates every
view at once, and they are built again from what is left.
"""

from collections.abc import Iterator
from hashlib import sha256
from typing import Literal

import msgspec
from msgspec import Struct

from refold.events.ids import derive
from refold.projections.index import walk
from refold.store.interface import ERASURES, Store

Slot = Literal["live", "next", "trial"]
Changes = dict[bytes, bytes | None]
_SLOTS: dict[bytes, Slot] = {b"live": "live", b"next": "next", b"trial": "trial"}


class Generation(Struct, frozen=True):
    id: bytes
    version: int
    shape: str
    """The scope and the event types. A change of either is a new version, even if unnumbered."""
    shards: int = 1


class Checkpoint(Struct, frozen=True, omit_defaults=True):
    position: int = 0
    error: str | None = None
    """Why the record after `position` could not be folded."""


class Home(Struct, frozen=True):
    """The keys of one projection, between two erasures."""

    name: str
    erasures: int
    prefix: bytes

    @classmethod
    def of(cls, store: Store, name: str) -> "Home":
        erasures = store.head(ERASURES)
        return cls(name, erasures, _era(erasures) + _digest(name))

    def slot(self, slot: Slot) -> bytes:
        return self.prefix + b"a" + slot.encode()

    def checkpoint(self, generation: bytes, shard: int = 0) -> bytes:
        return self.prefix + b"c" + generation + bytes([shard])

    def rows(self, generation: bytes) -> bytes:
        return self.prefix + b"r" + generation


class Standing(Struct, frozen=True):
    """A projection's generations and checkpoints at one moment."""

    home: Home
    slots: dict[Slot, Generation]
    checkpoints: dict[tuple[bytes, int], Checkpoint]

    @classmethod
    def read(cls, store: Store, name: str) -> "Standing":
        home = Home.of(store, name)
        standing = cls(home, {}, {})
        for key, value in store.rows(home.prefix + b"a", home.prefix + b"d", 100_000):
            table, rest = key[len(home.prefix)], key[len(home.prefix) + 1 :]
            if table == ord("a"):
                standing.slots[_SLOTS[rest]] = msgspec.json.decode(value, type=Generation)
            else:
                checkpoint = msgspec.json.decode(value, type=Checkpoint)
                standing.checkpoints[rest[:-1], rest[-1]] = checkpoint
        return standing

    def checkpoint(self, generation: Generation, shard: int = 0) -> Checkpoint:
        return self.checkpoints.get((generation.id, shard), Checkpoint())

    def shards(self, generation: Generation) -> list[Checkpoint]:
        return [self.checkpoint(generation, shard) for shard in range(generation.shards)]

    def progress(self, generation: Generation) -> int:
        return sum(each.position for each in self.shards(generation)) // generation.shards

    def failure(self, generation: Generation) -> Checkpoint | None:
        failed = (each for each in self.shards(generation) if each.error is not None)
        return min(failed, key=lambda each: each.position, default=None)

    def rubbish(self) -> set[bytes]:
        return {each for each, _ in self.checkpoints} - {each.id for each in self.slots.values()}


def _era(erasures: int) -> bytes:
    return b"V" + erasures.to_bytes(4)


def _digest(name: str) -> bytes:
    return sha256(name.encode()).digest()[:8]


def name_key(name: str) -> bytes:
    return b"N" + _digest(name)


def names(store: Store) -> list[str]:
    return sorted(name.decode() for _, name in walk(store, b"N", b"O"))


def seat(name: str, what: str, shard: int = 0) -> bytes:
    """The stream, without records, whose holder alone may do some of a projection's work."""
    return derive("view", name, what, shard).bytes


def queue(name: str, version: int) -> str:
    """Served by the runtimes that have this projection's code."""
    return f"!view:{_digest(name).hex()}:{version}"


def erased_view_rows(store: Store, *, upcoming: bool = False) -> Iterator[bytes]:
    """The keys of the rows that may hold erased content. Nothing reads or adds to them any more.

    With `upcoming`, also those of which that will be true after the next erasure.
    """
    return (key for key, _ in walk(store, _era(0), _era(store.head(ERASURES) + upcoming)))
