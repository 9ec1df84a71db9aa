"""Anchors and inclusion proofs: the Merkle tree of RFC 9162 over the hashes of all records."""

from bisect import bisect_left
from collections.abc import Collection, Iterator, Sequence
from hashlib import sha256

from msgspec import Struct

from refold.events.errors import InvalidInput
from refold.store.interface import Store
from refold.store.paging import Progress, pages


class Anchor(Struct, frozen=True):
    """Kept out of reach of whoever can write the log, it pins the log's first `size` records."""

    size: int
    root: bytes


class Tree:
    """Takes record hashes in order, and keeps only the roots of its complete subtrees."""

    def __init__(self) -> None:
        self.size = 0
        self._peaks: list[bytes] = []

    def add(self, record_hash: bytes) -> None:
        node = _leaf(record_hash)
        count = self.size
        while count & 1:
            node = _parent(self._peaks.pop(), node)
            count >>= 1
        self._peaks.append(node)
        self.size += 1

    def anchor(self) -> Anchor:
        if not self._peaks:
            return Anchor(0, sha256().digest())
        root = self._peaks[-1]
        for peak in reversed(self._peaks[:-1]):
            root = _parent(peak, root)
        return Anchor(self.size, root)


def anchor(store: Store, progress: Progress | None = None) -> Anchor:
    """The anchor of the log as far as it reaches now. It pins the log; it does not verify it."""
    return prove(store, (), progress=progress)[0]


def prove(
    store: Store,
    positions: Collection[int],
    size: int | None = None,
    progress: Progress | None = None,
) -> tuple[Anchor, dict[int, list[bytes]]]:
    """The anchor at a size (by default the log's), and each position's proof, in one pass."""
    reached = store.size()
    size = reached if size is None else size
    if not 0 <= size <= reached:
        raise InvalidInput(f"the log has {reached:,} records, not {size:,}")
    if outside := [position for position in positions if not 1 <= position <= size]:
        raise InvalidInput(f"position {outside[0]} is not among the first {size:,} records")
    proofs: dict[int, list[bytes]] = {position: [] for position in sorted(positions)}
    wanted = list(proofs)
    hashes = _hashes(store, size, progress)

    def root(start: int, end: int) -> bytes:
        """Of the records after one position and up to another, which `hashes` yields next."""
        low, high = bisect_left(wanted, start + 1), bisect_left(wanted, end + 1)
        if low == high or end - start == 1:
            tree = Tree()
            for _ in range(end - start):
                tree.add(next(hashes))
            return tree.anchor().root
        middle = start + _left_size(end - start)
        left, right = root(start, middle), root(middle, end)
        for position in wanted[low:high]:
            proofs[position].append(right if position <= middle else left)
        return _parent(left, right)

    return Anchor(size, root(0, size)), proofs


def included(anchor: Anchor, position: int, record_hash: bytes, proof: Sequence[bytes]) -> bool:
    """Whether a proof shows that the anchored log has a record with this hash at this position."""
    if not 1 <= position <= anchor.size:
        return False
    goes_left = []
    start, end = 0, anchor.size
    while end - start > 1:
        middle = start + _left_size(end - start)
        goes_left.append(position <= middle)
        start, end = (start, middle) if position <= middle else (middle, end)
    if len(proof) != len(goes_left):
        return False
    node = _leaf(record_hash)
    for sibling, left in zip(proof, reversed(goes_left), strict=True):
        node = _parent(node, sibling) if left else _parent(sibling, node)
    return node == anchor.root


def _hashes(store: Store, size: int, progress: Progress | None) -> Iterator[bytes]:
    for page in pages(store, size):
        if progress:
            progress(page[-1].position, size)
        for record in page:
            yield record.hash


def _left_size(size: int) -> int:
    """The greatest power of two that is less than `size`."""
    return 1 << (size - 1).bit_length() - 1


def _leaf(record_hash: bytes) -> bytes:
    return sha256(b"\0" + record_hash).digest()


def _parent(left: bytes, right: bytes) -> bytes:
    return sha256(b"\1" + left + right).digest()
