"""JSON schemas and parsers from type hints and docstrings."""

import inspect
import re
from collections.abc import Callable
from copy import deepcopy
from functools import partial
from typing import Annotated, Any, get_origin, get_type_hints

import msgspec

from refold.agents.context import RunContext
from refold.events.errors import InvalidInput
from refold.events.values import MAX_DEPTH, is_pydantic, to_foreign, too_deep

_GOOGLE = re.compile(r"^(?:Args|Arguments|Parameters):\n((?:[ \t]+.*\n?|\n)+)", re.M)
_GOOGLE_ENTRY = re.compile(r"^( +)(\w+)(?: \(.*?\))?:\s(.*(?:\n\1 +.*)*)", re.M)
_NUMPY = re.compile(r"^Parameters\n-+\n((?:(?!\w+\n-{3}).*\n?)+)", re.M)
_NUMPY_ENTRY = re.compile(r"^()(\w+)(?: *:.*)?\n((?: +.*\n?)+)", re.M)
_SPHINX_ENTRY = re.compile(r"^():param (?:.*? )??(\w+):(.*(?:\n +.*)*)\n?", re.M)


def split_docstring(docstring: str) -> tuple[str, dict[str, str]]:
    """The description, and that of each parameter, in Google, NumPy or Sphinx style."""
    entries = _SPHINX_ENTRY.findall(docstring)
    description = _SPHINX_ENTRY.sub("", docstring)
    for section, entry in ((_GOOGLE, _GOOGLE_ENTRY), (_NUMPY, _NUMPY_ENTRY)):
        if found := section.search(description):
            entries += entry.findall(found[1])
            description = description.replace(found[0], "")
    return description.strip(), {name: " ".join(text.split()) for _, name, text in entries}


def json_schema(kind: Any) -> dict[str, Any]:
    """The schema of a type, with its root written out and all definitions under one `$defs`."""
    hoisted: dict[str, Any] = {}

    def foreign(inner: Any) -> dict[str, Any]:
        if not is_pydantic(inner):
            raise NotImplementedError
        schema: dict[str, Any] = inner.model_json_schema()
        hoisted.update(schema.pop("$defs", {}))
        return schema

    schema = msgspec.json.schema(kind, schema_hook=foreign)
    definitions = schema.pop("$defs", {}) | hoisted
    if reference := schema.pop("$ref", None):
        root = reference.rpartition("/")[2]
        schema |= definitions[root]
        if msgspec.json.encode(reference) not in msgspec.json.encode(definitions):
            del definitions[root]
    return schema | {"$defs": definitions} if definitions else schema


def parser(kind: Any) -> Callable[[str], Any]:
    """Reads a model's JSON as a type, or raises `InvalidInput`. "3" will do for a number."""
    decode = msgspec.json.Decoder(kind, strict=False, dec_hook=to_foreign).decode

    def parse(text: str) -> Any:
        try:
            if too_deep(text.encode()):
                raise InvalidInput(f"nested more than {MAX_DEPTH} levels deep")
            return decode(text)
        except msgspec.DecodeError as error:
            raise InvalidInput(str(error)) from None

    return parse


class Signature:
    """What a function takes from the model, and whether it also takes the context."""

    def __init__(self, function: Callable[..., Any]) -> None:
        source = function.func if isinstance(function, partial) else function
        name = getattr(source, "__name__", type(source).__name__)
        self.description, notes = split_docstring(inspect.getdoc(source) or "")
        self.context_name: str | None = None
        try:
            annotated = source if inspect.isroutine(source) else type(source).__call__
            hints = get_type_hints(annotated, include_extras=True)
            fixed = function.keywords if isinstance(function, partial) else {}
            fields = [
                self._field(parameter, hints.get(parameter.name, Any), notes.get(parameter.name))
                for parameter in inspect.signature(function).parameters.values()
                if parameter.name not in fixed
            ]
            arguments = msgspec.defstruct(
                "_Arguments", filter(None, fields), kw_only=True, forbid_unknown_fields=True
            )
            self.parameters = json_schema(arguments)
            self._parse = parser(arguments)
        except (NameError, TypeError, ValueError) as error:
            raise InvalidInput(f"{name!r} cannot be a tool: {error}") from None
        del self.parameters["title"]

    def _field(
        self, parameter: inspect.Parameter, hint: Any, note: str | None
    ) -> tuple[str, Any, Any] | None:
        if parameter.kind not in (parameter.POSITIONAL_OR_KEYWORD, parameter.KEYWORD_ONLY):
            raise TypeError(f"a model passes arguments by name, which {parameter} does not allow")
        origin = get_origin(hint) or hint
        if isinstance(origin, type) and issubclass(origin, RunContext):
            self.context_name = parameter.name
            return None
        if note:
            hint = Annotated[hint, msgspec.Meta(description=note)]
        default = parameter.default
        if default is parameter.empty:
            default = msgspec.NODEFAULT
        elif getattr(default, "__hash__", None) is None:  # mutable, so each call gets its own
            default = msgspec.field(default_factory=partial(deepcopy, default))
        return parameter.name, hint, default

    def parse(self, text: str) -> dict[str, Any]:
        return msgspec.structs.asdict(self._parse(text.strip() or "{}"))
