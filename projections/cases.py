"""Cases as the fold of their streams."""

from collections import OrderedDict
from threading import Lock
from typing import Generic, TypeVar

from msgspec import Struct

from refold.events import codec
from refold.events.errors import NotFound
from refold.events.shared import CaseChanged
from refold.projections.keys import Trail
from refold.projections.loading import Loader

V = TypeVar("V")
REMEMBERED = 1024


class CaseState(Struct, Generic[V], frozen=True):
    value: V
    revision: int
    """0 if the case does not exist."""


class Cases:
    """Reads cases, remembering the latest so that a busy one is not folded from its start."""

    def __init__(self, loader: Loader) -> None:
        self._loader = loader
        self._known: OrderedDict[bytes, tuple[int, Trail | None]] = OrderedDict()
        self._lock = Lock()

    def read(self, stream: bytes, revision: int | None = None) -> tuple[int, Trail | None]:
        """A case's revision and updates: now, or at an earlier revision."""
        with self._lock:
            seq, trail = self._known.pop(stream, (0, None))
        if revision is not None and revision < seq:
            seq, trail = 0, None
        for record in self._loader.checked(stream, seq):
            if not record.body:
                raise NotFound(
                    "this case was erased with its account, and its id is not used again"
                )
            if revision is not None and record.seq > revision:
                break
            seq = record.seq
            for event in codec.decode(record.body):
                for update in event.updates if isinstance(event, CaseChanged) else ():
                    trail = Trail(trail, update)
        with self._lock:
            self._known[stream] = seq, trail
            if len(self._known) > REMEMBERED:
                self._known.popitem(last=False)
        return seq, trail
