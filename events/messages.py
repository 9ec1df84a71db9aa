"""What a model is told and what it answers, in a form that belongs to no provider.

These types are stored inside events, so their tags and field names are part of the log format.
"""

from typing import Any, Literal

from msgspec import Struct


class Value(Struct, frozen=True, omit_defaults=True, forbid_unknown_fields=True, gc=False):
    """Stored data. A field that this release does not know is refused, not dropped.

    It came from JSON and so holds no cycle, which spares the garbage collector a long history.
    """


class Text(Value, tag="text", frozen=True):
    text: str


class Reasoning(Value, tag="reasoning", frozen=True):
    """A whole block of thinking. `data` is the provider's own, and goes back to it alone."""

    text: str = ""
    provider: str | None = None
    data: Any = None
    bound: bool = False
    """The provider refuses this block once anything before it has changed."""


class Image(Value, tag="image", frozen=True):
    """A picture, by an `https:` or a `data:` URL."""

    url: str
    detail: str | None = None


class File(Value, tag="file", frozen=True):
    """A document, by an `https:` or a `data:` URL."""

    url: str
    name: str | None = None


class ToolCall(Value, tag="call", frozen=True):
    """A call that the model asks for. `arguments` is its text as sent, JSON or not."""

    id: str
    name: str
    arguments: str
    provider: str | None = None
    data: Any = None


class Opaque(Value, tag="opaque", frozen=True):
    """Anything else that one provider sent and that goes back to it alone."""

    provider: str
    data: Any


Content = str | tuple[Text | Image | File | Opaque, ...]


def text_of(content: "Content | tuple[Part, ...]") -> str:
    if isinstance(content, str):
        return content
    return "".join([part.text for part in content if type(part) is Text])


class ToolResult(Value, tag="result", frozen=True):
    call_id: str
    name: str
    content: Content
    is_error: bool = False

    @property
    def text(self) -> str:
        return text_of(self.content)


Part = Text | Reasoning | Image | File | ToolCall | ToolResult | Opaque


class Message(Value, frozen=True):
    """One entry of a transcript. A `tool` message holds exactly one result."""

    role: Literal["system", "user", "assistant", "tool"]
    parts: tuple[Part, ...]
    incomplete: bool = False
    """The model was interrupted while it wrote this."""
    pinned: bool = False
    """Compaction keeps this message."""

    @property
    def text(self) -> str:
        """The text parts joined, or the text of a tool's result."""
        first = self.parts[0] if self.parts else None
        content = first.content if type(first) is ToolResult else self.parts
        return content if type(content) is str else text_of(content)

    @property
    def calls(self) -> list[ToolCall]:
        return [part for part in self.parts if type(part) is ToolCall]


class Usage(Value, frozen=True):
    """Token counts. Input includes cache reads and writes; output includes reasoning."""

    input_tokens: int = 0
    output_tokens: int = 0
    cached_input_tokens: int = 0
    cache_creation_input_tokens: int = 0
    reasoning_tokens: int = 0

    @property
    def total_tokens(self) -> int:
        return self.input_tokens + self.output_tokens

    def __add__(self, other: "Usage") -> "Usage":
        return Usage(
            self.input_tokens + other.input_tokens,
            self.output_tokens + other.output_tokens,
            self.cached_input_tokens + other.cached_input_tokens,
            self.cache_creation_input_tokens + other.cache_creation_input_tokens,
            self.reasoning_tokens + other.reasoning_tokens,
        )
