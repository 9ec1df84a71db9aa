"""The pages of LMDB's data file (engine 0.9, 64 bits), read without the engine.

There are two things that the engine cannot do. It answers a missing or blank page with a signal,
so `check` looks first. And it never clears what it frees, so `scrub` does.
"""

import mmap
import os
import struct
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import NamedTuple

from refold.store.interface import DamagedLog

_PAGE = struct.Struct(
    "=Q2xHHH"
)  # its number, its kind, and where its unused middle starts and ends
_NODE = struct.Struct("=IHH")  # size of the value (or the child's number), flags, size of the key
_META = struct.Struct("=40x" + "I2xH24xQQ" * 2 + "QQ")
_NUMBER = struct.Struct("=Q")
_PAGE_COUNT = struct.Struct("=12xI")
_BRANCH, _LEAF, _OVERFLOW = 1, 2, 4
_SPILLED = 1
_FIRST_PAGE = 2


class _Tree(NamedTuple):
    depth: int
    entries: int
    root: int


def check(path: Path) -> None:
    """Make sure that every page of the trees is there. The caller holds a transaction."""
    with _opened(path) as file:
        for tree in file.free_tree, file.main_tree:
            for _ in file.walk(tree):
                pass
        # A healthy file may end early, but only by pages that were freed before being written.
        absent = range(file.pages, file.last_page + 1)
        if absent and sum(page in absent for page in file.free_pages()) != len(absent):
            raise file.damaged("it was cut short")


def scrub(path: Path) -> None:
    """Zero every byte that the latest snapshot does not use.

    The caller holds the write lock, and nobody reads an earlier snapshot. Bytes in use are never
    written, so neither readers nor a crash can come to harm.
    """
    with _opened(path) as file:
        used = bytearray(max(file.pages, file.last_page + 1))
        gaps = [gap for tree in (file.free_tree, file.main_tree) for gap in file.gaps(tree, used)]
        free = list(file.free_pages())
        # Two accounts of what is unused must agree before anything is overwritten.
        if sorted(free) != [n for n in range(_FIRST_PAGE, file.last_page + 1) if not used[n]]:
            raise file.damaged("its list of free pages is wrong")
        for page in (*free, *range(file.last_page + 1, file.pages + 1)):
            gaps.append((page * file.page_size, (page + 1) * file.page_size))
        with path.open("r+b", buffering=0) as output:
            for start, end in gaps:
                if (old := file.data[start:end]).strip(b"\0"):
                    os.pwrite(output.fileno(), bytes(len(old)), start)
            os.fsync(output.fileno())


@contextmanager
def _opened(path: Path) -> Iterator["_File"]:
    with path.open("rb", buffering=0) as source:
        meta = _latest_meta(source.fileno())  # before the length, which a commit extends first
        with mmap.mmap(source.fileno(), 0, access=mmap.ACCESS_READ) as data:
            data.madvise(mmap.MADV_RANDOM)
            file = _File(path, data, meta)
            try:
                yield file
            except (struct.error, IndexError):
                raise file.damaged("a page is malformed") from None


def _latest_meta(descriptor: int) -> tuple[int, ...]:
    """Read until two readings agree, since a commit may be writing one."""
    seen = None
    while True:
        first = _META.unpack(os.pread(descriptor, _META.size, 0))
        second = _META.unpack(os.pread(descriptor, _META.size, first[0]))
        latest = first if first[-1] >= second[-1] else second
        if latest == seen:
            return latest
        seen = latest


class _File:
    def __init__(self, path: Path, data: mmap.mmap, meta: tuple[int, ...]) -> None:
        self.path = path
        self.data = data
        self.page_size, self.last_page = meta[0], meta[8]
        self.free_tree, self.main_tree = _Tree(*meta[1:4]), _Tree(*meta[5:8])
        self.pages = len(data) // self.page_size

    def damaged(self, problem: str) -> DamagedLog:
        return DamagedLog(
            f"the log at {self.path.parent} is damaged: in {self.path.name}, {problem}"
        )

    def walk(self, tree: _Tree) -> Iterator[tuple[int, int, int, int]]:
        """Each page's kind and offset, and the bounds of its unused middle."""
        level = [tree.root] if tree.depth else []
        entries = 0
        for height in reversed(range(tree.depth)):
            kind = _BRANCH if height else _LEAF
            children: list[int] = []
            level.sort()
            for page in level:  # so that a cold disk fetches many at once
                if page < self.pages:
                    self.data.madvise(mmap.MADV_WILLNEED, page * self.page_size, self.page_size)
            for page in level:
                offset, lower, upper = self._header(page, kind)
                if not _PAGE.size < lower <= upper <= self.page_size:
                    raise self.damaged(f"page {page} is malformed")
                if height:
                    children += (low | high << 32 for low, high, _ in self._nodes(offset, lower))
                    if len(children) > self.pages:
                        raise self.damaged("its pages form no tree")
                else:
                    entries += (lower - _PAGE.size) // 2
                yield kind, offset, lower, upper
            level = children
        if entries != tree.entries:
            raise self.damaged("entries are missing")

    def gaps(self, tree: _Tree, used: bytearray) -> Iterator[tuple[int, int]]:
        """The unused stretches within a tree's pages, which it marks as used."""
        for kind, offset, lower, upper in self.walk(tree):
            used[offset // self.page_size] = 1
            yield offset + lower, offset + upper
            if kind == _LEAF:
                for size, flags, value in self._nodes(offset, lower):
                    if flags & _SPILLED:
                        page, count, start = self._spill(value, size)
                        used[page : page + count] = b"\1" * count
                        yield start + size, (page + count) * self.page_size

    def free_pages(self) -> Iterator[int]:
        for kind, offset, lower, _ in self.walk(self.free_tree):
            if kind == _LEAF:
                for size, flags, value in self._nodes(offset, lower):
                    start = self._spill(value, size)[2] if flags & _SPILLED else value
                    count, *pages = struct.unpack_from(f"={size // 8}Q", self.data, start)
                    yield from pages[:count]

    def _header(self, page: int, kind: int) -> tuple[int, int, int]:
        if page >= self.pages:
            raise self.damaged("it was cut short")
        offset = page * self.page_size
        number, found, lower, upper = _PAGE.unpack_from(self.data, offset)
        if number != page or found != kind:
            raise self.damaged(f"page {page} was overwritten")
        return offset, lower, upper

    def _nodes(self, offset: int, lower: int) -> Iterator[tuple[int, int, int]]:
        """Each node's size, flags, and the offset of its value."""
        count = (lower - _PAGE.size) // 2
        for pointer in struct.unpack_from(f"={count}H", self.data, offset + _PAGE.size):
            size, flags, key_size = _NODE.unpack_from(self.data, offset + pointer)
            yield size, flags, offset + pointer + _NODE.size + key_size

    def _spill(self, value: int, size: int) -> tuple[int, int, int]:
        """The first page, the number of pages and the offset of a value that has its own pages."""
        (page,) = _NUMBER.unpack_from(self.data, value)
        offset, _, _ = self._header(page, _OVERFLOW)
        (count,) = _PAGE_COUNT.unpack_from(self.data, offset)
        if page + count > self.pages or count * self.page_size < _PAGE.size + size:
            raise self.damaged(f"page {page} is malformed")
        return page, count, offset + _PAGE.size
