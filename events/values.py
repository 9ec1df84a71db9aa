"""Users' values as JSON, under one rule for what JSON and UTF-8 cannot carry.

A lone surrogate becomes U+FFFD, NaN and the infinities become null, and anything else that does
not fit is refused.
"""

import re
from collections.abc import Callable
from pathlib import PurePath
from typing import Any, TypeVar
from uuid import UUID

import msgspec

from refold.events.errors import InvalidInput

MAX_BYTES = 32 * 2**20
"""The largest input, reply or result."""
MAX_DEPTH = 100
"""Far enough below the interpreter's limit that a stored value decodes from any stack depth."""

T = TypeVar("T")

# HTTP clients put URLs and headers into their exceptions.
_CREDENTIAL = re.compile(
    r"(://[^/\s:@]{0,200}:)[^/\s@]{1,500}(?=@)"
    r"|(\bBearer +|[?&][\w-]{0,30}(?:key|token|secret|password|signature)="
    r"|\b[rs]k[-_](?=[\w-]{16}))"
    r"[^\s&'\"]+",
    re.IGNORECASE,
)


def is_pydantic(kind: object) -> bool:
    return isinstance(kind, type) and hasattr(kind, "model_json_schema")


def _from_foreign(value: Any) -> Any:
    if is_pydantic(type(value)):
        return value.model_dump(mode="json", by_alias=True)
    if isinstance(value, PurePath):
        return str(value)
    raise TypeError(f"objects of type {type(value).__name__} are not JSON")


def to_foreign(kind: Any, data: Any) -> Any:
    if is_pydantic(kind):
        return kind.model_validate_json(_encode(data))  # strict models read dates only from JSON
    if isinstance(kind, type) and issubclass(kind, UUID | PurePath):
        return kind(str(data))
    raise TypeError(f"{kind!r} cannot be read from JSON")


_encode: Callable[[Any], bytes] = msgspec.json.Encoder(enc_hook=_from_foreign).encode
_decode: Callable[[bytes], Any] = msgspec.json.Decoder().decode


def clean(text: str) -> str:
    """The text with surrogate pairs joined and lone surrogates replaced."""
    if text.isascii():
        return text
    return text.encode("utf-16", "surrogatepass").decode("utf-16", "replace")


def _cleaned(data: Any) -> Any:
    if isinstance(data, str):
        return clean(data)
    if isinstance(data, dict):
        return {_cleaned(key): _cleaned(value) for key, value in data.items()}
    if isinstance(data, list | tuple):
        return [_cleaned(item) for item in data]
    return data


def too_deep(data: bytes) -> bool:
    """Whether JSON is nested beyond the limit. Raises `msgspec.DecodeError` if it has to look."""
    if len(data) <= MAX_DEPTH or data.count(b"[") + data.count(b"{") <= MAX_DEPTH:
        return False
    try:
        level = [_decode(data)]
    except RecursionError:
        return True
    for _ in range(MAX_DEPTH + 1):
        level = [
            item
            for nest in level
            if isinstance(nest, dict | list)
            for item in (nest.values() if isinstance(nest, dict) else nest)
        ]
        if not level:
            return False
    return True


def to_json(value: object) -> bytes:
    """Strict JSON within the limits of size and nesting, or `InvalidInput`."""
    try:
        try:
            data = _encode(value)
        except UnicodeEncodeError:
            data = _encode(_cleaned(msgspec.to_builtins(value, enc_hook=_from_foreign)))
        if len(data) > MAX_BYTES:
            raise InvalidInput(f"{len(data):,} bytes is over the limit of {MAX_BYTES:,}")
        if too_deep(data):
            raise RecursionError
    except RecursionError:
        raise InvalidInput(f"it is nested more than {MAX_DEPTH} levels deep") from None
    except (TypeError, ValueError, msgspec.MsgspecError) as error:
        raise InvalidInput(str(error)) from None
    return data


def plain(value: object) -> Any:
    """The value as it reads back from JSON: dicts, lists, strings, numbers, booleans and None."""
    return value if value is None or type(value) in (int, bool) else _decode(to_json(value))


def typed(data: Any, kind: Any, *, strict: bool = True) -> Any:
    """Plain data as an instance of a type. Raises `msgspec.ValidationError`."""
    return msgspec.convert(data, kind, strict=strict, str_keys=True, dec_hook=to_foreign)


def checked(value: T, kind: Any = None) -> T:
    """The value as it would read back, since constructors check nothing; or `InvalidInput`."""
    try:
        again: T = typed(plain(value), kind or type(value))
    except msgspec.ValidationError as error:
        raise InvalidInput(str(error)) from None
    return again


def leaves(error: BaseException) -> list[BaseException]:
    """The exception or, from a task group, those that it stands for."""
    if isinstance(error, BaseExceptionGroup):
        return [leaf for inner in error.exceptions for leaf in leaves(inner)]
    return [error]


def describe(error: BaseException) -> str:
    """An exception as text that is fit for the log: bounded, encodable and without credentials."""
    if isinstance(error, BaseExceptionGroup):
        return "; ".join(map(describe, leaves(error)[:10]))
    try:
        message = _CREDENTIAL.sub(r"\1\2[hidden]", clean(str(error)[:10_000]))
    except Exception:
        message = ""
    return message or type(error).__name__
