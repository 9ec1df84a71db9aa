"""The timeline: a bar for all that took time. A wait of days leaves the work round it visible."""

from collections import Counter
from collections.abc import Iterator, Sequence
from itertools import pairwise

from msgspec import Struct

from refold.viewer.outline import Node

LONGEST_PAUSE = 0.2
"""A stretch in which nothing ran is drawn no longer than this share of the time that was worked."""


class Bar(Struct, frozen=True):
    node: Node
    depth: int
    left: float
    width: float
    """Both in per cent."""
    shortened: bool


def bars_of(nodes: Sequence[Node]) -> list[Bar]:
    timed = list(_timed(nodes, 0))
    latest = max((end or start for _, _, start, end in timed), default=0)
    spans = [(node, depth, start, max(start, end or latest)) for node, depth, start, end in timed]
    changes: Counter[int] = Counter()
    for node, _, start, end in spans:
        works = node.kind != "wait" and not node.sub_run
        changes[start] += works
        changes[end] -= works
    place = _places(changes)
    scale = 99 / (max(place.values(), default=0) or 1)
    return [
        Bar(
            node,
            depth,
            round(place[start] * scale, 2),
            round(max((place[end] - place[start]) * scale, 1), 2),
            place[end] - place[start] < end - start,
        )
        for node, depth, start, end in spans
    ]


def _timed(nodes: Sequence[Node], depth: int) -> Iterator[tuple[Node, int, int, int | None]]:
    for node in nodes:
        rows = [(node, depth, *node.span)] if node.span else []
        if node.kind == "call":  # its approval comes before it, and the settling of a doubt after
            yield from sorted([*rows, *_timed(node.branches, depth)], key=lambda row: row[2])
            yield from _timed(node.sub_run, depth + 1)
        else:
            yield from (*rows, *_timed(node.branches, depth + 1))


def _places(changes: Counter[int]) -> dict[int, int]:
    """Where each moment is drawn, given how many pieces of work begin or end at it."""
    times, working, stretches = sorted(changes), 0, []
    for start, end in pairwise(times):
        working += changes[start]
        stretches.append((end, end - start, working > 0))
    longest = int(LONGEST_PAUSE * sum(length for _, length, busy in stretches if busy)) or 1
    place, reached = dict.fromkeys(times[:1], 0), 0
    for end, length, busy in stretches:
        place[end] = reached = reached + (length if busy else min(length, longest))
    return place
