"""How two sequences of tool names differ."""

from collections.abc import Iterable, Sequence
from typing import Self

from msgspec import Struct

from refold.events.errors import InvalidInput


class SequenceDiff(Struct, frozen=True):
    expected: tuple[str, ...]
    actual: tuple[str, ...]
    edit_distance: int
    """The fewest insertions, deletions and substitutions that turn one into the other."""
    similarity: float
    """1 less the distance over the longer length."""
    diverges_at: int | None
    """The first index at which they differ or only one of them goes on; None if they are equal."""

    @classmethod
    def of(cls, expected: Iterable[str], actual: Iterable[str]) -> Self:
        if isinstance(expected, str) or isinstance(actual, str):
            raise InvalidInput("a tool sequence is a list of names, not one string")
        left, right = tuple(expected), tuple(actual)
        if left == right:
            return cls(left, right, 0, 1.0, None)
        shared = 0
        while shared < min(len(left), len(right)) and left[shared] == right[shared]:
            shared += 1
        distance = _edit_distance(left[shared:], right[shared:])
        return cls(left, right, distance, 1 - distance / max(len(left), len(right)), shared)

    def is_exact_match(self) -> bool:
        return self.edit_distance == 0

    def __str__(self) -> str:
        if (index := self.diverges_at) is None:
            return f"the same {len(self.actual)} calls"
        wanted, found = (
            repr(names[index]) if index < len(names) else "no more calls"
            for names in (self.expected, self.actual)
        )
        return (
            f"at call {index + 1}: expected {wanted}, found {found}"
            f" (edit distance {self.edit_distance})"
        )


def _edit_distance(rows: Sequence[str], columns: Sequence[str]) -> int:
    """Levenshtein's table, a whole column at a time (Myers, 1999).

    Neighbouring cells differ by at most one, so a column is two integers: a bit for each cell
    that rises from the one above it, and a bit for each that falls.
    """
    matches: dict[str, int] = {}
    for row, name in enumerate(rows):
        matches[name] = matches.get(name, 0) | 1 << row
    every_row = (1 << len(rows)) - 1
    rises, falls = every_row, 0
    for name in columns:
        equal = matches.get(name, 0)
        as_diagonal = (((equal & rises) + rises) ^ rises) | equal | falls
        above_left = (falls | ~(as_diagonal | rises)) << 1 | 1
        below_left = (rises & as_diagonal) << 1
        rises = (below_left | ~(as_diagonal | above_left)) & every_row
        falls = above_left & as_diagonal & every_row
    return len(columns) + rises.bit_count() - falls.bit_count()
