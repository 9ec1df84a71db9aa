"""What a replay finds, and how two values are told apart."""

from itertools import zip_longest
from typing import Any, Literal

from msgspec import Struct, structs

from refold.events.ids import RunId
from refold.events.run import Event
from refold.events.values import to_json

Kind = Literal["log", "prompt", "schema", "policy", "hook", "state"]
"""`log` if the log contradicts itself; else the part of today's code that behaves otherwise."""
EXCERPT = 120
MAX_FAILURES = 1_000


class Divergence(Struct, frozen=True):
    """The first place at which a replay came out differently."""

    run_id: RunId
    step: int
    position: int
    event: str
    kind: Kind
    field: str
    recorded: str
    replayed: str

    def __str__(self) -> str:
        return (
            f"run {self.run_id} diverges at step {self.step} ({self.kind}):"
            f" {self.field} of {self.event}, in record {self.position}\n"
            f"  recorded: {self.recorded}\n  replayed: {self.replayed}"
        )


class Replay(Struct, frozen=True):
    run_id: RunId
    status: Literal["same", "diverged", "erased", "damaged"]
    steps: int = 0
    divergence: Divergence | None = None
    problem: str | None = None
    """Why a damaged run could not be read."""

    @property
    def ok(self) -> bool:
        return self.status in ("same", "erased")

    def __str__(self) -> str:
        if self.status == "same":
            return f"run {self.run_id} replays the same, over {self.steps} steps"
        if self.status == "erased":
            return f"run {self.run_id} was erased"
        return str(self.divergence or f"run {self.run_id} cannot be read: {self.problem}")


class Replays(Struct):
    """What replaying many runs came to."""

    runs: int = 0
    steps: int = 0
    erased: int = 0
    """Streams that could not be replayed, because they were erased."""
    failed: int = 0
    failures: list[Replay] = []
    """The first thousand runs that diverged or could not be read."""

    @property
    def ok(self) -> bool:
        return not self.failed

    def add(self, replay: Replay) -> None:
        self.erased += replay.status == "erased"
        self.runs += replay.status != "erased"
        self.steps += replay.steps
        self.failed += not replay.ok
        if not replay.ok and len(self.failures) < MAX_FAILURES:
            self.failures.append(replay)


class Differs(Exception):
    """Unwinds a check. Whoever walks the events knows where it stands, and adds that."""

    def __init__(self, kind: Kind, field: str, recorded: object, replayed: object) -> None:
        self.kind, self.field = kind, field
        self.recorded, self.replayed = excerpts(recorded, replayed)
        self.event: Event | None = None
        """What differs, if that is not the recorded event at hand."""


def expect(kind: Kind, recorded: object, replayed: object, path: str = "") -> None:
    if recorded != replayed:
        raise Differs(kind, *first_difference(recorded, replayed, path))


def first_difference(one: Any, other: Any, path: str = "") -> tuple[str, Any, Any]:
    """The path to the innermost place at which two unequal values part, and what each has there."""
    pairs: list[tuple[str, Any, Any]] = []
    if isinstance(one, Struct) and type(one) is type(other):
        one, other = structs.asdict(one), structs.asdict(other)
    if isinstance(one, dict) and isinstance(other, dict):
        pairs = [(f"{path}.{key}".lstrip("."), one.get(key), other.get(key)) for key in one | other]
    elif isinstance(one, list | tuple) and isinstance(other, list | tuple):
        pairs = [(f"{path}[{n}]", *pair) for n, pair in enumerate(zip_longest(one, other))]
    for inner, left, right in pairs:
        if left != right:
            return first_difference(left, right, inner)
    return path or "type", one, other


def excerpts(one: object, other: object) -> tuple[str, str]:
    """Two values as short texts, which start a little before the place where they part."""
    left, right = (v if isinstance(v, str) else to_json(v).decode() for v in (one, other))
    start = 0
    if max(len(left), len(right)) > EXCERPT:
        parted = (n for n, pair in enumerate(zip_longest(left, right)) if pair[0] != pair[1])
        start = max(0, next(parted, 0) - EXCERPT // 3)

    def cut(text: str) -> str:
        end = start + EXCERPT
        return "…" * (start > 0) + text[start:end] + "…" * (len(text) > end)

    return cut(left), cut(right)
