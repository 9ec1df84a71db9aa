"""The values of a JSON Lines file or a JSON array, one at a time, each with its line."""

import io
import json
import re
from collections.abc import Iterator
from typing import IO, Any

from refold.events.errors import InvalidInput
from refold.events.values import MAX_BYTES, MAX_DEPTH

MAX_CHARACTERS = 4 * MAX_BYTES
"""Of one value as it is written, with its indentation and escapes."""
_CHUNK = 2**20
_BLANK = re.compile(r"[ \t\n]*")
_decode = json.JSONDecoder().raw_decode


def read_values(file: IO[bytes]) -> Iterator[tuple[int, Any]]:
    """Read a seekable file from its start, holding little more than one value in memory."""
    file.seek(0)
    encoding = json.detect_encoding(file.read(4))
    file.seek(0)
    text = io.TextIOWrapper(file, encoding, errors="surrogateescape")
    try:
        yield from _Scanner(text).values()
    finally:
        if not file.closed:
            text.detach()


class _Scanner:
    def __init__(self, file: IO[str]) -> None:
        self._file, self._text, self._at, self._line = file, "", 0, 1

    def values(self) -> Iterator[tuple[int, Any]]:
        if not self._take("["):
            while self._peek():
                yield self._value()
            return
        while not self._take("]"):
            if not self._peek():
                raise self._bad("the file ends before its array does")
            yield self._value()
            if not self._take(",") and self._peek() not in ("]", ""):
                raise self._bad("expected a comma or the end of the array")
        if self._peek():
            raise self._bad("there is more after the array: a file holds objects, or one array")

    def _bad(self, cause: str) -> InvalidInput:
        return InvalidInput(f"line {self._line}: {cause}")

    def _read_more(self) -> bool:
        held = len(self._text) - self._at
        if held > MAX_CHARACTERS:
            raise self._bad(f"it is over the limit of {MAX_BYTES:,} bytes")
        try:
            more = self._file.read(max(_CHUNK, held))
        except UnicodeDecodeError as error:
            raise self._bad(f"the text from here on is not all {error.encoding}") from None
        self._text, self._at = self._text[self._at :] + more, 0
        return bool(more)

    def _move_to(self, end: int) -> None:
        self._line += self._text.count("\n", self._at, end)
        self._at = end

    def _peek(self) -> str:
        """The next character that is not blank, or nothing at the end of the file."""
        while True:
            if blank := _BLANK.match(self._text, self._at):
                self._move_to(blank.end())
            if self._at < len(self._text) or not self._read_more():
                return self._text[self._at : self._at + 1]

    def _take(self, character: str) -> bool:
        found = self._peek() == character
        self._at += found
        return found

    def _value(self) -> tuple[int, Any]:
        while True:
            try:
                value, end = _decode(self._text, self._at)
                self._text[self._at : end].encode()
                break
            except json.JSONDecodeError as error:
                # No token spans lines, so a fault on a whole line is not for want of more text.
                offset = error.pos - self._at + 1
                if self._text.find("\n", error.pos) >= 0 or not self._read_more():
                    raise self._bad(f"not JSON: {error.msg} (character {offset})") from None
            except RecursionError:
                raise self._bad(f"it is nested more than {MAX_DEPTH} levels deep") from None
            except UnicodeEncodeError:
                raise self._bad("the text is not UTF-8") from None
            except ValueError as error:
                raise self._bad(str(error)) from None
        line = self._line
        self._move_to(end)
        return line, value
