"""Digests that any program can work out again, in any language."""

from collections.abc import Iterable
from hashlib import sha256

import msgspec

_canonical = msgspec.json.Encoder(order="sorted").encode


def digest(value: object) -> str:
    """SHA-256 of compact JSON in UTF-8, with the keys sorted at every depth."""
    return sha256(_canonical(value)).hexdigest()


def fingerprint(arguments: object) -> str:
    """16 hex digits that tell one call's arguments from another's."""
    return digest(arguments)[:16]


def prompt_hash(prompt: str, tool_names: Iterable[str]) -> str:
    """SHA-256 of the prompt and then the tools' names, sorted bytewise, with nothing between."""
    return sha256(b"".join([prompt.encode(), *sorted(map(str.encode, tool_names))])).hexdigest()
