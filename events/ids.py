"""Identifiers, and how they derive from names and from each other."""

from hashlib import sha256
from typing import Self
from uuid import UUID, uuid4

from refold.events.errors import InvalidInput


def derive(kind: str, *names: str | int | UUID | None) -> UUID:
    """The version 8 UUID that stands for these names. Lengths keep ("ab", "c") from ("a", "bc")."""
    digest = sha256(kind.encode())
    for name in names:
        text = b"" if name is None else str(name).encode(errors="surrogatepass")
        digest.update(b"/%d:%b" % (len(text), text))
    value = bytearray(digest.digest()[:16])
    value[6] = value[6] & 0x0F | 0x80
    value[8] = value[8] & 0x3F | 0x80
    return UUID(bytes=bytes(value))


class RunId(UUID):
    """Names one run, and is the id of its stream in the log."""

    __slots__ = ()

    @classmethod
    def new(cls) -> Self:
        return cls(int=uuid4().int)

    @classmethod
    def of(cls, name: UUID | str, account: str | None = None) -> Self:
        """A UUID or its text stands for itself; any other string derives one, per account."""
        if isinstance(name, UUID):
            return name if isinstance(name, cls) else cls(int=name.int)
        if not isinstance(name, str) or not name:
            raise InvalidInput(f"a run id is a UUID or a non-empty string, not {name!r}")
        try:
            parsed = cls(name)
        except ValueError:
            pass
        else:
            # `UUID` also reads 32 bare digits, which two accounts may well both use as a name.
            if str(parsed) == name.lower():
                return parsed
        return cls(int=derive("run", account, name).int)


class StepId(UUID):
    """Names one step: a model call and the tool calls that it asks for."""

    __slots__ = ()

    @classmethod
    def of(cls, run_id: RunId, iteration: int) -> Self:
        return cls(int=derive("step", run_id, iteration).int)
