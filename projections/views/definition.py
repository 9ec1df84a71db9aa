"""What a user defines: a projection."""

import inspect
from collections.abc import Callable, Iterable
from typing import Any, Generic, Literal, TypeVar, get_args

from refold.events.errors import InvalidInput, RefoldError
from refold.events.run import Event
from refold.projections.views.layout import Generation
from refold.projections.views.rows import Codec, Rows
from refold.projections.views.selecting import Origin, event_types

V = TypeVar("V")
Per = Literal["run", "thread", "account", "log"]
Fold = Callable[[Rows[V], Any, Origin], None]
BUILT_IN = ("runs", "queues", "outbox")
MAX_NAME = 100


class ProjectionFailed(RefoldError):
    """A projection's fold raised, so its view cannot go past the record before `position`."""

    def __init__(self, name: str, position: int, cause: str) -> None:
        super().__init__(f"projection {name!r} is parked at record {position}: {cause}")
        self.name, self.position, self.cause = name, position, cause


def check_view_name(what: str, name: object) -> None:
    if not (isinstance(name, str) and 0 < len(name) <= MAX_NAME and name.isprintable()):
        raise InvalidInput(f"{what}'s name is 1 to {MAX_NAME} printable characters, not {name!r}")


class Projection(Generic[V]):
    """A fold of events into a keyed view. Make one with `@projection`."""

    def __init__(
        self,
        name: str,
        fold: Fold[V],
        *,
        version: int,
        events: Iterable[type[Event]],
        value: Any,
        per: Per,
    ) -> None:
        check_view_name("a projection", name)
        if name in BUILT_IN or ":" in name:
            raise InvalidInput(f"{name!r} is the name of a built-in view, or holds a colon")
        if type(version) is not int or not 0 < version < 2**63:
            raise InvalidInput(f"a projection's version is a whole number from 1, not {version!r}")
        if per not in get_args(Per):
            raise InvalidInput(f"`per` is one of: {', '.join(get_args(Per))}")
        deferred = inspect.iscoroutinefunction(fold) or inspect.isgeneratorfunction(fold)
        if deferred or not callable(fold):
            raise InvalidInput(f"the fold of {name!r} must be a plain function")
        self.name, self.version, self.fold, self.per = name, version, fold, per
        self.events = event_types(events)
        self.codec: Codec[V] = Codec(value)
        self.shape = " ".join([per, *sorted(str(e.__struct_config__.tag) for e in self.events)])

    def __repr__(self) -> str:
        return f"<Projection {self.name!r}, version {self.version}>"

    def made(self, generation: Generation) -> bool:
        return generation.version == self.version and generation.shape == self.shape


def projection(
    name: str,
    *,
    version: int = 1,
    events: Iterable[type[Event]],
    value: type[V] | Any = Any,
    per: Per = "account",
) -> Callable[[Fold[V]], Projection[V]]:
    """Define a projection by its fold, `fold(view, event, at)`, which must be pure.

    `view` maps strings to values of the type `value`. Each run, thread or account has a view of
    its own, as `per` says. Raise `version` whenever the fold or the type changes.
    """
    return lambda fold: Projection(name, fold, version=version, events=events, value=value, per=per)
