"""An agent as the log records it: all that the decisions need, and none of its code."""

from typing import Any, Literal

from refold.events.messages import Usage, Value
from refold.events.requests import Settings, ToolSchema

Effect = Literal["read", "idempotent", "once"]
Effort = Literal["low", "medium", "high"]
Risk = Literal[
    "read_only",
    "reversible_low_risk",
    "sensitive_data_change",
    "destructive",
    "irreversible",
    "external_regulated",
]
Phase = Literal[
    "run_start", "before_model", "after_model", "before_tool", "after_tool", "step_end", "run_end"
]


class Prompt(Value, frozen=True):
    """A system prompt. With a name, runs can be found by it and by its version."""

    text: str
    name: str | None = None
    version: str = "1"


class Stop(Value, frozen=True, kw_only=True):
    """When a run ends before its model is done. Each is checked before money is spent."""

    tokens: int | None = None
    cost: float | None = None
    """In the currency of the agent's prices."""
    seconds: float | None = None
    """From the start of the run, waiting included."""
    errors: int | None = None
    """Failed model attempts and error results in a row."""
    repeats: int | None = None
    """Times that the same calls, or a cycle of up to four steps' calls, may be proposed."""
    on_tool: tuple[str, ...] = ()
    """Complete the run once one of these tools has succeeded."""
    on_text: str | None = None
    """Complete the run once a reply matches this regular expression."""


class Retry(Value, frozen=True, kw_only=True):
    """How often each model is tried after passing errors. Delays are in seconds."""

    attempts: int = 3
    base_delay: float = 1.0
    max_delay: float = 30.0


class Price(Value, frozen=True, kw_only=True):
    """What a million tokens cost. Cache reads and writes cost as much as input unless set."""

    input: float
    output: float
    cached_input: float | None = None
    cache_creation: float | None = None

    def of(self, usage: Usage) -> float:
        read, written = usage.cached_input_tokens, usage.cache_creation_input_tokens
        return (
            (usage.input_tokens - read - written) * self.input
            + read * (self.input if self.cached_input is None else self.cached_input)
            + written * (self.input if self.cache_creation is None else self.cache_creation)
            + usage.output_tokens * self.output
        ) / 1e6


class Compaction(Value, frozen=True, kw_only=True):
    """How history is shortened for the model once it is estimated at `tokens` or more."""

    tokens: int = 100_000
    keep: int = 4
    """The latest messages that always stay."""
    strategy: Literal["truncate", "summarize"] = "truncate"


class CaseBinding(Value, frozen=True):
    """The kind of case that a tool works on, and the argument that names one."""

    workflow: str
    version: str
    argument: str


class ToolDefinition(Value, frozen=True):
    schema: ToolSchema
    effect: Effect = "once"
    risk: Risk | None = None
    approval: Literal["never", "always", "depends"] = "never"
    approval_seconds: float | None = None
    timeout: float | None = None
    active: bool = True
    pin: bool = False
    reconciled: bool = False
    case: CaseBinding | None = None
    agent: str | None = None
    """The sub-agent that answers this tool's calls."""
    background: bool = False

    @property
    def risk_class(self) -> Risk:
        """As declared; a tool that says nothing is taken to be as harmful as it may be."""
        return self.risk or ("read_only" if self.effect == "read" else "irreversible")


class Definition(Value, frozen=True, kw_only=True):
    name: str
    version: str = "1"
    prompt: Prompt
    models: tuple[str, ...]
    """The model, then its fallbacks."""
    max_iterations: int
    tools: tuple[ToolDefinition, ...] = ()
    settings: Settings | None = None
    stop: Stop | None = None
    retry: Retry
    prices: dict[str, Price] | None = None
    output_schema: dict[str, Any] | None = None
    compaction: Compaction | None = None
    forbid: tuple[Risk, ...] = ()
    hooks: tuple[Phase, ...] = ()
    """The phases in which its middleware has something to say."""
    imported: bool = False
    """Its runs re-enact a transcript that was made elsewhere."""
