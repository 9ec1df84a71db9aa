"""A run actor's inputs, kept until they are on disk so that a failed commit loses none."""

import asyncio
from collections import deque

from msgspec import Struct

from refold.events.run import Input


class Command(Struct):
    """An input from a caller, who is answered once it is on disk or refused."""

    event: Input
    account: str | None
    done: asyncio.Future[None]
    reread: bool = False
    """Whether the stream was read again on its account."""

    def answer(self, error: BaseException | None = None) -> None:
        if self.done.done():
            return
        if error is None:
            self.done.set_result(None)
        else:
            self.done.set_exception(error)


Mail = Command | Input


class Mailbox:
    __slots__ = ("staged", "unread")

    def __init__(self) -> None:
        self.unread: deque[Mail] = deque()
        self.staged: list[Mail] = []

    def first_command(self) -> Input | None:
        first = self.unread[0] if self.unread else None
        return first.event if isinstance(first, Command) else None

    def acknowledge(self) -> None:
        for message in self.staged:
            if type(message) is Command:
                message.answer()
        self.staged.clear()

    def rewind(self) -> None:
        self.unread.extendleft(reversed(self.staged))
        self.staged.clear()

    def refuse_commands(self, error: BaseException) -> None:
        """Callers can try again. Results cannot be had again, so those stay."""
        self.rewind()
        for message in self.unread:
            if type(message) is Command:
                message.answer(error)
        self.unread = deque(message for message in self.unread if type(message) is not Command)
