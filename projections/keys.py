"""State keys: typed values that are the fold of their updates."""

from enum import Enum
from types import NoneType, UnionType
from typing import Any, ClassVar, Generic, TypeVar, Union, get_args, get_origin

import msgspec

from refold.events.errors import InvalidInput
from refold.events.run import SavedKey, Update
from refold.events.values import plain, to_json, typed

V = TypeVar("V")
U = TypeVar("U")


class Merge(Enum):
    Exclusive = "exclusive"
    """Of two overlapping writers, the first wins and the other runs again."""
    Commutative = "commutative"
    """Overlapping writers all count, in call order."""


class Scope(Enum):
    Run = "run"
    Thread = "thread"


class Reducer(Generic[V, U]):
    """A value of type `V` that changes only by updates of type `U`. It is never instantiated."""

    KEY: ClassVar[str]
    """The name in the log. It must outlive any renaming of the class."""
    _types: ClassVar[tuple[Any, ...]] = (Any, Any)

    def __init_subclass__(cls) -> None:
        super().__init_subclass__()
        for base in vars(cls).get("__orig_bases__", ()):
            origin = get_origin(base)
            if (
                isinstance(origin, type)
                and issubclass(origin, Reducer)
                and len(get_args(base)) == 2
            ):
                cls._types = get_args(base)

    @classmethod
    def default(cls) -> V:
        """The value before any update: None if `V` allows it, else `V()`."""
        kind = cls._types[0]
        optional = get_origin(kind) in (Union, UnionType) and NoneType in get_args(kind)
        value: Any = None if optional or kind is Any else (get_origin(kind) or kind)()
        return value  # type: ignore[no-any-return]

    @classmethod
    def apply(cls, value: V, update: U) -> V:
        """The next value. It must be pure, since every rebuild runs it again."""
        raise NotImplementedError(f"{cls.__name__} needs an apply method")

    @classmethod
    def encode(cls, value: V) -> Any:
        """The value as something that JSON can carry."""
        return value

    @classmethod
    def decode(cls, data: Any) -> V:
        value: V = typed(data, cls._types[0])
        return value


class StateKey(Reducer[V, U]):
    """A value that belongs to a run or to its thread."""

    MERGE: ClassVar[Merge] = Merge.Exclusive
    SCOPE: ClassVar[Scope] = Scope.Run


class Case(Reducer[V, U]):
    """A kind of business entity. Each one belongs to an account and counts its revisions."""

    VERSION: ClassVar[str] = "1"


class Trail:
    """The updates of one key up to some moment, newest first, and their value once it is known.

    Folding a run only links updates, so it needs no user code. The value is kept as JSON: every
    reader gets a copy of its own, and the live value is the one that a rebuild would give.
    """

    __slots__ = ("_link", "thread")

    def __init__(self, previous: "Trail | None", update: Any, thread: bool = False) -> None:
        # One field, so that a reader on another thread sees either the link or the value.
        self._link: tuple[Trail | None, Any] | bytes = (previous, update)
        self.thread = thread

    @classmethod
    def restore(cls, saved: SavedKey) -> "Trail | None":
        trail = None
        if saved.value is not None:
            trail = cls(None, None, thread=True)
            trail._link = saved.value.encode()
        for update in saved.updates:
            trail = cls(trail, update, thread=True)
        return trail

    def save(self) -> SavedKey:
        known, updates = self._unwind()
        return SavedKey(None if known is None else known.decode(), tuple(updates))

    def _unwind(self) -> tuple[bytes | None, list[Any]]:
        updates = []
        trail: Trail | None = self
        while trail is not None and not isinstance(link := trail._link, bytes):
            trail, update = link
            updates.append(update)
        return (link if isinstance(link, bytes) else None), updates[::-1]

    def settle(self, key: type[Reducer[Any, Any]]) -> bytes:
        """Work the value out, or raise `InvalidInput` naming the key."""
        if isinstance(self._link, bytes):
            return self._link
        known, updates = self._unwind()
        try:
            value = key.default() if known is None else key.decode(msgspec.json.decode(known))
            for update in updates:
                # A copy, because `apply` may keep the update in a value that it later changes.
                value = key.apply(value, typed(plain(update), key._types[1]))
            data = to_json(key.encode(value))
            key.decode(msgspec.json.decode(data))
        except Exception as error:
            raise InvalidInput(f"{key.KEY!r} cannot take this update: {error}") from error
        self._link = data
        return data


def value_of(key: type[Reducer[V, Any]], trail: Trail | None) -> V:
    return key.default() if trail is None else key.decode(msgspec.json.decode(trail.settle(key)))


def update_of(key: type[StateKey[Any, U]], update: U) -> Update:
    try:
        data = plain(update)
    except InvalidInput as error:
        raise InvalidInput(f"{key.KEY!r} cannot store this update: {error}") from None
    return Update(key.KEY, data, key.MERGE is Merge.Exclusive, key.SCOPE is Scope.Thread)


def with_updates(trails: dict[str, Trail], updates: tuple[Update, ...]) -> dict[str, Trail]:
    trails = trails.copy()
    for update in updates:
        trails[update.key] = Trail(trails.get(update.key), update.value, update.thread)
    return trails
