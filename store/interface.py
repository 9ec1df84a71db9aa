"""What every back end provides: records, view rows and the scheduling of streams.

All methods block and may be called from any thread.
"""

from collections.abc import Collection, Mapping, Sequence
from contextlib import AbstractContextManager
from enum import Enum
from typing import Protocol

from msgspec import Struct

from refold.events.errors import RefoldError

ANY = -1
"""As `Append.expected`: append wherever the stream stands."""

FORMAT_VERSION = 1
MAX_BODY_BYTES = 64 * 2**20
SCAN_BYTES = 8 * 2**20
"""A scan stops once it has this many bytes of bodies."""
MAX_NAME_BYTES = 200
"""The longest key of a view row, and the longest name of a queue."""

ERASURES = b"\xff" * 16
"""The store's own stream, which records erasures. Whoever scans the log for events skips it."""


class StoreError(RefoldError):
    """The log could not be opened, read or written."""


class DamagedLog(StoreError):
    """The log does not hold what was written to it."""

    def __init__(self, message: str, position: int | None = None) -> None:
        super().__init__(message)
        self.position = position
        """Of the bad record, where the damage lies in one."""


class Refusal(RefoldError):
    """A batch was not committed because of `stream`. Other batches are unaffected."""

    def __init__(self, stream: bytes, message: str) -> None:
        super().__init__(message)
        self.stream = stream


class Conflict(Refusal):
    """The stream is not at the expected sequence number."""


class Held(Refusal):
    """Another live owner holds the stream."""


class Erased(Refusal):
    """The stream was erased, and takes no more appends."""


class Record(Struct, frozen=True, gc=False):
    """One atomic append to one stream."""

    position: int
    """In the whole log, from 1, without gaps."""
    stream: bytes
    """The 16 bytes of a UUID."""
    seq: int
    """In its stream, from 1, without gaps."""
    time: int
    """Microseconds since the Unix epoch."""
    codec: int
    digest: bytes
    hash: bytes
    salt: bytes
    body: bytes
    """Uncompressed. Empty, like the salt, once it is erased."""
    previous: int = 0
    """The position of the stream's previous record, or 0."""


class Link(Struct, frozen=True, gc=False):
    """Where a stream's chain stands at one record."""

    position: int
    stream: bytes
    seq: int
    hash: bytes


class Claim(Enum):
    """What an append does to the ownership of its stream."""

    GUEST = 0
    """Leave it as it is. Never refused for ownership."""
    HOLD = 1
    """Take or keep the stream. Refused if another live owner holds it."""
    RELEASE = 2
    """Leave the stream unheld. Refused if another live owner holds it."""


class Append(Struct, frozen=True, gc=False):
    stream: bytes
    expected: int
    """The stream's last sequence number: 0 for a new stream, or `ANY`."""
    time: int
    body: bytes
    """If empty, no record is written, but the checks, rows, claim and wake still apply."""
    rows: Mapping[bytes, bytes | None] | None = None
    """View rows to put, or with `None` to delete, in the same commit."""
    claim: Claim = Claim.GUEST
    wake: tuple[str, int] | None = None
    """In which queue the stream wants a driver, and from what time.

    `HOLD` and `RELEASE` replace the stream's wake. A held stream's wake lies dormant until its
    owner dies or closes. A `GUEST` can only bring a wake forward; `None` leaves it as it is.
    """


class Head(Struct, frozen=True, gc=False, array_like=True):
    """All that the store keeps about a stream beside its records."""

    stream: bytes
    seq: int = 0
    position: int = 0
    hash: bytes = bytes(32)
    owner: int = 0
    """Who took it last and has not released it, dead or alive, or 0."""
    wake: tuple[str, int] | None = None
    poked: bool = False
    erased: bool = False


class Snapshot(Protocol):
    """What it takes to read a whole log."""

    def size(self) -> int:
        """The position of the last record."""

    def scan(self, after: int, limit: int) -> list[Record]:
        """The next records after a position: at most `limit`, and fewer if they are large."""

    def links(self, positions: Collection[int]) -> dict[int, Link]:
        """The records at some positions, without their bodies."""

    def heads(self, after: bytes, limit: int) -> list[Head]:
        """The heads of at most `limit` streams greater than `after`, by stream."""

    def rows(
        self, start: bytes, stop: bytes, limit: int, *, reverse: bool = False
    ) -> list[tuple[bytes, bytes]]:
        """At most `limit` view rows with `start <= key < stop`, by key, from one snapshot."""


class Store(Snapshot, Protocol):
    """One open handle on a log. Each handle that holds a stream or serves a queue is an owner."""

    local: bool
    """Whether its calls wait for this machine alone, and never for a network."""

    def commit(self, batches: Sequence[Sequence[Append]]) -> list[int | Refusal]:
        """Apply each batch whole or not at all, in order, and sync them to disk together.

        For each batch, the result is the size of the log just after it, or why it was refused.
        If this raises `StoreError`, no batch is acknowledged.
        """

    def head(self, stream: bytes) -> int:
        """The stream's last sequence number, or 0."""

    def read(self, stream: bytes, after: int = 0) -> list[Record]:
        """A stream's records after a sequence number, in time proportional to their number."""

    def wait(self, after: int, timeout: float) -> int:
        """The size of the log, as soon as it exceeds `after` or `timeout` seconds have passed."""

    def row(self, key: bytes) -> bytes | None:
        """One view row."""

    def serve(self, queue: str) -> None:
        """Tell all processes that this owner drives the streams of a queue, while it lives."""

    def served(self, queue: str) -> bool:
        """Whether any live owner serves the queue."""

    def queues(self) -> list[str]:
        """The queues in which some stream that no live owner holds has a wake."""

    def due(self, queues: Collection[str], now: int, limit: int) -> list[tuple[str, bytes]]:
        """Queues and streams whose wake has come and that no live owner holds, earliest first.

        It is polled, so its cost does not grow with the streams that are held or not yet due.
        """

    def poked(self) -> list[bytes]:
        """Streams that this owner holds, to which a guest gave a wake since it last appended."""

    def busy(self) -> bool:
        """Whether any live owner holds a stream or serves a queue."""

    def erase(
        self,
        streams: Mapping[bytes, int],
        time: int,
        rows: Mapping[bytes, bytes | None] | None = None,
        batch: Sequence[Append] = (),
    ) -> int:
        """Remove the bodies and salts of streams, each at its expected sequence number or `ANY`.

        One commit does that, records it in `ERASURES`, changes `rows` and applies `batch`; the
        result is the size of the log after it. The streams lose their wakes and take no more
        appends. Raises a `Refusal`, changing nothing, if one has moved or another owner holds it.

        What is removed is then cleared from the files, as far as the back end can. If that is
        cut off, the next erasure finishes it, even one of the same streams or of none.
        """

    def restored_at(self) -> int | None:
        """If this log began as a backup, its size then: the original may have done more since."""

    def snapshot(self) -> AbstractContextManager[Snapshot]:
        """The log as it is now, for one thread, which makes no other call on it meanwhile."""

    def close(self) -> None:
        """End this owner. What it still holds falls due."""


class Target(Protocol):
    """A log that a copy is filling. It cannot be opened as a store until it is finished."""

    def size(self) -> int: ...

    def links(self, positions: Collection[int]) -> dict[int, Link]: ...

    def add_records(self, records: Sequence[Record]) -> None:
        """Append the next records as they are."""

    def clear(self) -> None:
        """Drop the heads and rows of an earlier attempt."""

    def add_heads(self, heads: Sequence[Head]) -> None:
        """Also erases what was copied of a stream before it was erased."""

    def add_rows(self, rows: Sequence[tuple[bytes, bytes]]) -> None: ...

    def finish(self, restored_at: int | None) -> None: ...

    def close(self) -> None: ...
