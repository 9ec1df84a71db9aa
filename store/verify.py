"""Check a whole log in bounded memory, while others go on writing it.

Every record must follow from the one that it names as its stream's previous. That alone would
allow a stream to fork, or to lose its head. So each head must also name a record, and the lengths
of the chains must add up to the size of the log: then each record is on exactly one of them.
"""

from msgspec import Struct

from refold.store.anchors import Anchor, Tree
from refold.store.erasures import erased_by
from refold.store.hashes import NO_HASH, describe, flaw, stream_name
from refold.store.interface import ERASURES, DamagedLog, Head, Link, Record, Store
from refold.store.paging import Progress, pages, pages_of_heads

REMEMBERED_STREAMS = 100_000


class Verdict(Struct, frozen=True):
    ok: bool
    records: int
    """How many were found sound."""
    erased: int
    """How many of those have had their bodies erased."""
    position: int | None = None
    """Of the first bad record. `None` also where the problem lies in no one record."""
    problem: str | None = None


def verify(
    store: Store, progress: Progress | None = None, *, anchor: Anchor | None = None
) -> Verdict:
    """Check the log as far as it reaches now, and that it extends an anchor if one is given.

    Without an anchor, a log that was cut or rewritten with care passes.
    """
    audit, tree = _Audit(store), Tree()
    try:
        size = store.size()
        for page in pages(store, size):
            audit.check_records(page)
            for record in page[: anchor.size - tree.size if anchor else 0]:
                tree.add(record.hash)
            if progress:
                progress(audit.records, size)
        if anchor and size < anchor.size:
            problem = f"the anchor covers {anchor.size:,} records, but the log has only {size:,}"
            raise DamagedLog(problem, size + 1)
        if anchor and tree.anchor() != anchor:
            raise DamagedLog(f"the first {anchor.size:,} records are not those of the anchor")
        audit.check_heads()
    except DamagedLog as damage:
        return Verdict(False, audit.records, audit.erased, damage.position, str(damage))
    return Verdict(True, audit.records, audit.erased)


class _Audit:
    def __init__(self, store: Store) -> None:
        self.records = self.erased = 0
        self._store = store
        self._latest: dict[bytes, Link] = {}
        self._erased_streams: set[bytes] = set()
        self._erasures_read = 0

    def check_records(self, page: list[Record]) -> None:
        latest = self._latest
        if len(latest) > REMEMBERED_STREAMS:
            latest.clear()
        forgotten = self._store.links(
            {r.previous for r in page if r.stream not in latest and 0 < r.previous <= self.records}
        )
        for record in page:
            stream = record.stream
            before = latest.get(stream) or forgotten.get(record.previous)
            if problem := self._flaw(record, before or Link(0, stream, 0, NO_HASH)):
                raise DamagedLog(f"{describe(record)} is damaged: {problem}", self.records + 1)
            latest[stream] = Link(record.position, stream, record.seq, record.hash)
            self.records += 1
            self.erased += not record.body

    def _flaw(self, record: Record, before: Link) -> str | None:
        if record.position != self.records + 1:
            return f"it stands where record {self.records + 1} should"
        if (record.previous, record.stream, record.seq - 1) != (
            before.position, before.stream, before.seq,
        ):  # fmt: skip
            return "it does not follow its stream's previous record"
        if not record.body and not self._was_erased(record.stream):
            return "its body is gone, and no erasure of it was recorded"
        return flaw(record, before.hash)

    def _was_erased(self, stream: bytes) -> bool:
        if stream not in self._erased_streams:
            for record in self._store.read(ERASURES, self._erasures_read):
                self._erased_streams.update(erased_by(record))
                self._erasures_read = record.seq
        return stream in self._erased_streams

    def check_heads(self) -> None:
        size, chained = self.records, 0
        for heads in pages_of_heads(self._store):
            links = self._store.links({h.position for h in heads if 0 < h.position <= size})
            for head in heads:
                if head.position > size:
                    chained += self._length_within(head, size)
                    continue
                found = links.get(head.position) or Link(0, head.stream, 0, NO_HASH)
                if found != Link(head.position, head.stream, head.seq, head.hash):
                    name = stream_name(head.stream)
                    raise DamagedLog(f"the head of stream {name} does not match its last record")
                chained += head.seq
        if chained != size:
            raise DamagedLog(f"the log has {size} records, but its streams account for {chained}")

    def _length_within(self, head: Head, size: int) -> int:
        """How long a stream that has grown during the check was when the check began."""
        back = 1
        while True:
            after = max(head.seq - back, 0)
            records = self._store.read(head.stream, after)
            if not records or records[-1].position > self._store.size():
                raise DamagedLog(f"stream {stream_name(head.stream)} ends beyond the log")
            if not after or records[0].position <= size:
                return after + sum(record.position <= size for record in records)
            back *= 4
