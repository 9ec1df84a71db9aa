"""The seed: an immutable specification, whose children never ask less than it does."""

import re
import shlex
from collections import Counter
from datetime import datetime
from hashlib import sha256
from pathlib import PurePosixPath
from typing import Any, Self
from uuid import UUID

import msgspec
from msgspec import Struct
from msgspec.structs import force_setattr, replace

from refold import InvalidInput

MAX_CRITERIA = 100
MAX_CHECK_SECONDS = 86_400
_NO_ID = UUID(int=0)
_QUOTED = re.compile(r"""\\.|'[^']*'|"(?:\\.|[^"\\])*\"""", re.DOTALL)
_SHELL_SYNTAX = re.compile(r"[|&;<>$`\n*?]|\[\S+\]|\{\S*,\S*\}|(?:^|\s)[~#]")
_SUBSTITUTION = re.compile(r"`|\$[\w({@*#?!$-]")


class Value(Struct, frozen=True, forbid_unknown_fields=True):
    """Stored in the log, so its field names are part of the format."""


def digest(value: object) -> str:
    return sha256(msgspec.json.encode(value, order="sorted")).hexdigest()


def split_command(line: str) -> tuple[str, ...]:
    """A command line as arguments. No shell reads it, so what only a shell could do is refused."""
    try:
        arguments = shlex.split(line)
    except ValueError as error:
        raise InvalidInput(f"the command {line!r} cannot be read: {error}") from None
    # Taken as it stands, `test ! -e *.tmp` or `test -n "$(cat out)"` would pass any work.
    in_double_quotes = (part for part in _QUOTED.findall(line) if part.startswith('"'))
    unquoted = _QUOTED.sub("_", line.strip())
    if _SHELL_SYNTAX.search(unquoted) or any(map(_SUBSTITUTION.search, in_double_quotes)):
        raise InvalidInput(
            f"the command {line!r} needs a shell: run it with sh -c '...',"
            " or put what is meant as it stands in single quotes"
        )
    return tuple(arguments)


class Criterion(Value, frozen=True):
    """One thing that must hold. The working agent is shown its description, and nothing else."""

    description: str
    semantic_ac_key: str = ""
    """Names it across generations. By default `AC1`, `AC2`, ..."""
    expected_artifacts: tuple[str, ...] = ()
    """Files, relative to the loop's folder, that each generation must write."""
    verify_command: tuple[str, ...] = ()
    """A program and its arguments. It must exit with 0."""
    output_assertion: str = ""
    """Text that the command must print or, without a command, that the answer must hold."""
    timeout_seconds: float = 60
    check: str = ""
    """The name of one of the loop's Python checks."""
    answer_only: bool = False
    """The answer is itself the work, so the judge needs no tool call or file as evidence."""
    proposed: bool = False
    """A model wrote its checks: its command needs approval, and they can only fail it."""

    def __post_init__(self) -> None:
        command: Any = self.verify_command
        paths: Any = self.expected_artifacts
        command = split_command(command) if isinstance(command, str) else command
        force_setattr(self, "verify_command", tuple(command))
        force_setattr(self, "expected_artifacts", (paths,) if isinstance(paths, str) else (*paths,))
        if not self.description.strip():
            raise InvalidInput("a criterion needs a description")
        if not 0 < self.timeout_seconds <= MAX_CHECK_SECONDS:
            raise InvalidInput(f"timeout_seconds must be over 0 and at most {MAX_CHECK_SECONDS:,}")
        if any("\0" in text for text in (*self.verify_command, *self.expected_artifacts)):
            raise InvalidInput("a command or a path cannot hold a null character")
        for path in map(PurePosixPath, self.expected_artifacts):
            if path.is_absolute() or ".." in path.parts or not path.parts:
                raise InvalidInput(f"the expected file {str(path)!r} is not inside the folder")

    @property
    def is_checked(self) -> bool:
        """Whether a person's own check decides it. That a file exists says too little."""
        return not self.proposed and bool(
            self.verify_command or self.check or self.output_assertion
        )


class Entity(Value, frozen=True):
    name: str
    entity_type: str = ""
    description: str = ""


class Seed(Value, frozen=True):
    goal: str
    acceptance_criteria: tuple[Criterion, ...] = ()
    """A string stands for a criterion with that description."""
    constraints: tuple[str, ...] = ()
    ontology: tuple[Entity, ...] = ()
    output_schema: dict[str, Any] | None = None
    original_request: str = ""
    workspace_context: str = ""
    """What there is already, such as a description of the codebase."""
    cspace_hint: str | None = None
    project_id: str | None = None
    mount_paths: tuple[str, ...] = ()
    """These three are the host's. They pass unchanged to every generation's Python checks."""
    generation: int = 0
    parent_seed_id: UUID | None = None
    id: UUID = _NO_ID
    """Derived from the content, so the same seed submitted again joins its loop."""
    created_at: datetime | None = None
    """When a loop took it up."""

    def __post_init__(self) -> None:
        given: Any = self.acceptance_criteria
        if isinstance(given, str) or isinstance(self.constraints, str):
            raise InvalidInput("acceptance_criteria and constraints are lists, not strings")
        force_setattr(self, "acceptance_criteria", _with_keys(given))
        for name in ("constraints", "ontology", "mount_paths"):
            force_setattr(self, name, tuple(getattr(self, name)))
        if not self.goal.strip():
            raise InvalidInput("a seed needs a goal")
        if not 0 < len(given) <= MAX_CRITERIA:
            raise InvalidInput(f"a seed needs 1 to {MAX_CRITERIA} acceptance_criteria")
        if self.id == _NO_ID:
            force_setattr(self, "id", UUID(digest(self)[:32], version=4))

    @classmethod
    def from_message(cls, message: str) -> Self:
        """A seed made without a model. Its one criterion is the message."""
        return cls(message, (Criterion(message),), original_request=message)

    def evolved_from(self, **changes: Any) -> Self:
        """A child of this seed: a new id, the next generation, and the changes."""
        lineage = {"generation": self.generation + 1, "parent_seed_id": self.id}
        return replace(self, **changes, **lineage, id=_NO_ID, created_at=None)

    def criterion(self, key: str) -> Criterion:
        return next(each for each in self.acceptance_criteria if each.semantic_ac_key == key)


def _with_keys(given: Any) -> tuple[Criterion, ...]:
    criteria = [Criterion(each) if isinstance(each, str) else each for each in given]
    taken = Counter(each.semantic_ac_key for each in criteria if each.semantic_ac_key)
    if taken and max(taken.values()) > 1:
        raise InvalidInput(f"two criteria have the key {taken.most_common(1)[0][0]!r}")
    free = (key for n in range(1, 2 * len(criteria) + 1) if (key := f"AC{n}") not in taken)
    return tuple(
        each if each.semantic_ac_key else replace(each, semantic_ac_key=next(free))
        for each in criteria
    )


def check_descent(parent: Seed, child: Seed) -> None:
    """A child may add criteria and constraints, and redraw the ontology. All else is as it was."""
    if (child.parent_seed_id, child.generation) != (parent.id, parent.generation + 1):
        raise InvalidInput("an evolved seed must be the child of the seed before it")
    for criterion in parent.acceptance_criteria:
        if criterion not in child.acceptance_criteria:
            raise InvalidInput(f"an evolved seed drops or changes {criterion.semantic_ac_key}")
    if not set(parent.constraints) <= set(child.constraints):
        raise InvalidInput("an evolved seed drops or changes a constraint")
    for name in ("goal", "output_schema", "original_request", "workspace_context"):
        if getattr(child, name) != getattr(parent, name):
            raise InvalidInput(f"an evolved seed changes its {name}")
