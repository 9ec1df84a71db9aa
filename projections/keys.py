"""State keys: typed values that are the fold of their updates."""

from collections.abc import Callable
from enum import Enum
from functools import lru_cache
from types import NoneType, UnionType
from typing import Any, ClassVar, Generic, TypeVar, Union, cast, get_args, get_origin

import msgspec

from refold.events.errors import InvalidInput
from refold.events.run import SavedKey, Update
from refold.events.values import plain, to_foreign, to_json, typed

V = TypeVar("V")
U = TypeVar("U")
_encode = msgspec.json.Encoder().encode


class Merge(Enum):
    Exclusive = "exclusive"
    """Of two overlapping writers, the first wins and the other runs again."""
    Commutative = "commutative"
    """Overlapping writers all count, in call order."""


class Scope(Enum):
    Run = "run"
    Thread = "thread"


def _substituted(kind: Any, given: dict[Any, Any]) -> Any:
    if isinstance(kind, TypeVar):
        return given.get(kind, kind)
    free = () if isinstance(kind, type) else getattr(kind, "__parameters__", ())
    return kind[tuple(given.get(each, each) for each in free)] if free else kind


class Reducer(Generic[V, U]):
    """A value of type `V` that changes only by updates of type `U`. It is never instantiated."""

    KEY: ClassVar[str]
    """The name in the log. It must outlive any renaming of the class."""
    _types: ClassVar[tuple[Any, ...]] = (V, U)  # type: ignore[misc]

    def __init_subclass__(cls) -> None:
        super().__init_subclass__()
        for base in vars(cls).get("__orig_bases__", ()):
            origin: Any = get_origin(base)
            if isinstance(origin, type) and issubclass(origin, Reducer):
                given = dict(zip(vars(origin)["__parameters__"], get_args(base), strict=True))
                cls._types = tuple(_substituted(kind, given) for kind in origin._types)

    @classmethod
    def default(cls) -> V:
        """The value before any update: None if `V` allows it, else `V()`."""
        kind = cls._types[0]
        optional = get_origin(kind) in (Union, UnionType) and NoneType in get_args(kind)
        value: Any = (
            None
            if optional or kind is Any or isinstance(kind, TypeVar)
            else (get_origin(kind) or kind)()
        )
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

    __slots__ = ("_link", "_tried", "thread")

    def __init__(self, previous: "Trail | None", update: Any, thread: bool = False) -> None:
        # One field, so that a reader on another thread sees either the link or the value.
        self._link: tuple[Trail | None, Any] | bytes = (previous, update)
        self._tried: tuple[Any, Trail] | None = None
        self.thread = thread

    def extended(self, update: Any, thread: bool) -> "Trail":
        """With one more update. If that very update was tried out, its value is already known."""
        tried, self._tried = self._tried, None
        if tried is not None and tried[0] is update and tried[1].thread == thread:
            return tried[1]
        return Trail(self, update, thread)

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
        read_value, read_update = _readers(cast(Any, key))
        try:
            value = key.default() if known is None else read_value(known)
            data = known or b""
            for update in updates:
                # Through JSON every time, as it went when it was live: that can change a value.
                data = to_json(key.encode(key.apply(value, read_update(_encode(update)))))
                value = read_value(data)
        except Exception as error:
            raise InvalidInput(f"{key.KEY!r} cannot take this update: {error}") from error
        self._link = data
        return data


@lru_cache(maxsize=1024)
def _readers(key: Any) -> tuple[Callable[[bytes], Any], Callable[[bytes], Any]]:
    """What reads a key's value, and what reads its updates, from JSON."""
    value, update = key._types
    read_update = msgspec.json.Decoder(update, dec_hook=to_foreign).decode
    if getattr(key.decode, "__func__", None) is vars(Reducer)["decode"].__func__:
        return msgspec.json.Decoder(value, dec_hook=to_foreign).decode, read_update
    return lambda data: key.decode(msgspec.json.decode(data)), read_update


def check_declaration(key: type[Reducer[Any, Any]]) -> None:
    """Raise `InvalidInput` now for what would otherwise fail in the middle of a run."""
    try:
        if not isinstance(getattr(key, "KEY", None), str):
            raise TypeError("it needs a KEY")
        if issubclass(key, StateKey) and (type(key.MERGE), type(key.SCOPE)) != (Merge, Scope):
            raise TypeError("MERGE is a member of Merge, and SCOPE one of Scope")
        _readers(cast(Any, key))[0](to_json(key.encode(key.default())))
    except Exception as error:
        raise InvalidInput(f"{key.__name__} or its default() is not usable: {error}") from None


def value_of(key: type[Reducer[V, Any]], trail: Trail | None) -> V:
    value: V = key.default() if trail is None else _readers(cast(Any, key))[0](trail.settle(key))
    return value


def tried(
    key: type[Reducer[Any, Any]], trail: Trail | None, update: Any, thread: bool = False
) -> Trail:
    """A trail with one more update, which is known to apply; or `InvalidInput`."""
    if trail is not None:
        trail.settle(key)  # this is the one that the run keeps, so the work is not done again
    longer = Trail(trail, update, thread)
    longer.settle(key)
    if trail is not None:
        trail._tried = update, longer
    return longer


def update_of(key: type[StateKey[Any, U]], update: U) -> Update:
    try:
        data = plain(update)
    except InvalidInput as error:
        raise InvalidInput(f"{key.KEY!r} cannot store this update: {error}") from None
    return Update(key.KEY, data, key.MERGE is Merge.Exclusive, key.SCOPE is Scope.Thread)


def with_updates(trails: dict[str, Trail], updates: tuple[Update, ...]) -> dict[str, Trail]:
    trails = trails.copy()
    for update in updates:
        trail, step = trails.get(update.key), (update.value, update.thread)
        trails[update.key] = Trail(None, *step) if trail is None else trail.extended(*step)
    return trails
