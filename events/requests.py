"""What a model is asked, and what it streams back."""

from collections.abc import Sequence
from typing import Any, Literal, Self

from msgspec import Struct, structs

from refold.events.ids import RunId, StepId
from refold.events.messages import Message, Part, Usage, Value

FinishReason = Literal["end_turn", "tool_use", "max_tokens", "stop_sequence", "refusal", "other"]


class Settings(Value, frozen=True, kw_only=True):
    """How a model should answer. Whatever is `None` is left to the provider."""

    temperature: float | None = None
    top_p: float | None = None
    max_tokens: int | None = None
    stop: tuple[str, ...] | None = None
    reasoning_effort: Literal["none", "low", "medium", "high", "max"] | int | None = None
    """A level, or a budget in tokens."""
    tool_choice: str | None = None
    """`auto`, `any`, `none`, or the name of a tool."""
    parallel_tool_calls: bool | None = None
    extra: dict[str, Any] | None = None
    """Merged last into the body of the request. It is recorded, so it is no place for a key."""

    def merged(self, other: "Settings") -> Self:
        """These settings, overridden by those that `other` sets."""
        changes = {key: value for key, value in structs.asdict(other).items() if value is not None}
        return structs.replace(self, **changes)


class ToolSchema(Value, frozen=True):
    """A tool as the model sees it."""

    name: str
    description: str
    parameters: dict[str, Any]


class Request(Struct, frozen=True):
    """Everything that one model call is given. It is derived from the log, never stored."""

    run_id: RunId
    iteration: int
    prompt: str
    messages: Sequence[Message]
    tools: tuple[ToolSchema, ...] = ()
    settings: Settings = Settings()
    output_schema: dict[str, Any] | None = None
    """The JSON schema that a final answer must fit."""

    @property
    def step_id(self) -> StepId:
        return StepId.of(self.run_id, self.iteration)


class TextDelta(Struct, frozen=True, tag="text_delta"):
    delta: str


class ReasoningDelta(Struct, frozen=True, tag="reasoning_delta"):
    delta: str


class ToolCallDelta(Struct, frozen=True, tag="tool_call_delta"):
    """A fragment of the arguments of the reply's call number `index`, counted from 0."""

    index: int
    name: str
    delta: str


Delta = TextDelta | ReasoningDelta | ToolCallDelta


class Completion(Struct, frozen=True):
    """A model's whole reply: the last thing that its stream yields."""

    parts: tuple[Part, ...]
    finish: FinishReason = "end_turn"
    usage: Usage | None = None
    request_id: str | None = None
    """The provider's id for this response."""
    provider_finish: str | None = None
    """The finish reason in the provider's own word."""
