"""Reading the JSON files that an auditor is handed: anchors and bundles."""

import json
from typing import Annotated, Any, TypeVar

import msgspec
from msgspec import Meta

from refold.events.errors import InvalidInput
from refold.events.values import typed

D = TypeVar("D")
VERSION = 1
Hash = Annotated[str, Meta(pattern=r"\A[0-9a-fA-F]{64}\Z")]
Count = Annotated[int, Meta(ge=0, le=2**63 - 1)]


def _object(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    if len(found := dict(pairs)) < len(pairs):  # readers would disagree about which one counts
        raise ValueError("an object has the same key twice")
    return found


def read_document(data: bytes | str, kind: type[D], name: str) -> D:
    try:
        found = json.loads(data, object_pairs_hook=_object)
        if not isinstance(found, dict) or found.get("format") != f"refold-{name}":
            raise ValueError(f'it lacks "format": "refold-{name}"')
        if found.get("version") != VERSION:
            raise ValueError(f"this refold reads version {VERSION} only")
        document: D = typed(found, kind)
    except (ValueError, RecursionError, msgspec.ValidationError) as error:
        raise InvalidInput(f"this is no {name} that can be read: {error}") from None
    return document
