"""The messages that a thread's next request carries, kept so that a step costs the same at any
length: they are appended, hashed and measured once each, and handed out without copying."""

from collections.abc import Iterator, Sequence
from hashlib import sha256
from itertools import chain, islice
from typing import overload

import msgspec
from msgspec import structs

from refold.events.messages import File, Image, Message, Reasoning, Text, ToolCall, ToolResult

MEDIA_TOKENS = 1_500
_encode = msgspec.json.Encoder().encode


def estimate_tokens(message: Message) -> int:
    """A quarter of the characters. Media count as a fixed amount, not by their encoding."""
    parts = list(message.parts)
    characters = 0
    for part in parts:
        match part:
            case Text(text) | Reasoning(text) | ToolResult(content=str(text)):
                characters += len(text)
            case ToolResult(content=tuple(inner)):
                parts.extend(inner)
            case ToolCall(name=name, arguments=arguments):
                characters += len(name) + len(arguments)
            case Image() | File():
                characters += 4 * MEDIA_TOKENS
    return characters // 4 + 1


class Messages(Sequence[Message]):
    """A fixed view of a list that only grows, between some messages before it and some after."""

    __slots__ = ("_after", "_before", "_count", "_list")

    def __init__(
        self,
        before: tuple[Message, ...],
        growing: list[Message],
        count: int,
        after: tuple[Message, ...] = (),
    ) -> None:
        self._before, self._list, self._count, self._after = before, growing, count, after

    def __len__(self) -> int:
        return len(self._before) + self._count + len(self._after)

    def __iter__(self) -> Iterator[Message]:
        return chain(self._before, islice(self._list, self._count), self._after)

    @overload
    def __getitem__(self, index: int) -> Message: ...
    @overload
    def __getitem__(self, index: slice) -> list[Message]: ...
    def __getitem__(self, index: int | slice) -> Message | list[Message]:
        if isinstance(index, slice):
            return [self[each] for each in range(len(self))[index]]
        index = range(len(self))[index] - len(self._before)
        if index < 0:
            return self._before[index]
        return self._list[index] if index < self._count else self._after[index - self._count]

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Sequence) and list(self) == list(other)

    def __repr__(self) -> str:
        return repr(list(self))


def _is_bound(part: object) -> bool:
    return type(part) is Reasoning and part.bound


def _unbound(message: Message) -> Message:
    return structs.replace(message, parts=tuple(p for p in message.parts if not _is_bound(p)))


class History:
    """`head` is what compaction carried over; `tail` is every message since its cut."""

    __slots__ = ("_hash", "_hashed", "_measured", "_tokens", "bound", "frame", "head", "tail")

    def __init__(self) -> None:
        self.frame: object = None
        """What surrounded the messages in the last request, if the next may extend it."""
        self.bound = False
        """Whether any reasoning here is bound to what came before it."""
        self._reset((), [])

    def _reset(self, head: tuple[Message, ...], tail: list[Message]) -> None:
        self.head, self.tail = head, tail
        self._hash = sha256(b"".join(map(_encode, head)))
        self._tokens = sum(map(estimate_tokens, head))
        self._hashed = self._measured = 0

    def append(self, message: Message) -> None:
        self.tail.append(message)
        if message.role == "assistant":
            for part in message.parts:
                if type(part) is Reasoning and part.bound:
                    self.bound = True

    def compact(self, head: tuple[Message, ...], keep: int) -> None:
        self._reset(head, self.tail[-keep:])
        self.frame = None
        self.bound = any(_is_bound(part) for m in (*head, *self.tail) for part in m.parts)

    def rehash(self) -> None:
        """Start measuring again, because a message was replaced."""
        self._reset(self.head, self.tail)

    def rebased(self) -> "History":
        """This history without its bound reasoning."""
        history = History()
        history._reset(tuple(map(_unbound, self.head)), list(map(_unbound, self.tail)))
        return history

    def digest(self) -> bytes:
        for message in self.tail[self._hashed :]:
            self._hash.update(_encode(message))
        self._hashed = len(self.tail)
        return self._hash.digest()

    def tokens(self) -> int:
        self._tokens += sum(map(estimate_tokens, self.tail[self._measured :]))
        self._measured = len(self.tail)
        return self._tokens
