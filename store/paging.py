"""Going through a whole log in bounded memory."""

from collections.abc import Callable, Iterator

from refold.store.interface import DamagedLog, Head, Record, Snapshot

PAGE = 2000

Progress = Callable[[int, int], None]
"""Is told how many records are done, and how many there are."""


def pages(log: Snapshot, size: int, after: int = 0) -> Iterator[list[Record]]:
    """The records after one position and up to another, some at a time."""
    while after < size:
        page = log.scan(after, min(PAGE, size - after))
        if not page:
            raise missing(after + 1)
        yield page
        after += len(page)


def pages_of_heads(log: Snapshot) -> Iterator[list[Head]]:
    after = b""
    while heads := log.heads(after, PAGE):
        yield heads
        after = heads[-1].stream


def missing(position: int) -> DamagedLog:
    return DamagedLog(f"record {position} is missing or out of place", position)
