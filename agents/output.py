"""Typed final answers."""

import re
from typing import Any

import msgspec

from refold.agents.schema import json_schema, parser

_FENCED = re.compile(r"\s*```(?:json)?\s(.*)```\s*", re.DOTALL)


class OutputType:
    def __init__(self, kind: Any) -> None:
        self.schema = json_schema(kind)
        # Providers enforce a schema only if an object is at its root.
        self._wrapped = self.schema.get("type") != "object"
        if self._wrapped:
            kind = msgspec.defstruct("Output", [("result", kind)], forbid_unknown_fields=True)
            self.schema = json_schema(kind)
        self._parse = parser(kind)

    def parse(self, text: str) -> Any:
        """The answer as its type, or `InvalidInput` with what the model should mend."""
        fenced = _FENCED.fullmatch(text)
        value = self._parse(fenced[1] if fenced else text)
        return value.result if self._wrapped else value
