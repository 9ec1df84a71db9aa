"""Typed final answers."""

import re
from typing import Any

from refold.agents.schema import Field, Fields, json_schema, parser

_FENCED = re.compile(r"\s*```(?:json)?\s(.*)```\s*", re.DOTALL)


class OutputType:
    def __init__(self, kind: Any) -> None:
        self.schema, self._parse = json_schema(kind), parser(kind)
        if self.schema.get("type") != "object":  # providers enforce only an object's schema
            wrapper = Fields({"result": Field(kind)})
            self.schema, self._parse = wrapper.schema, lambda text: wrapper.parse(text)["result"]

    def parse(self, text: str) -> Any:
        """The answer as its type, or `InvalidInput` with what the model should mend."""
        fenced = _FENCED.fullmatch(text)
        return self._parse(fenced[1] if fenced else text)
