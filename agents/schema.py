"""JSON schemas and parsers from type hints.

msgspec reads every type but those that carry pydantic's rules, which pydantic reads itself.
"""

from collections.abc import Callable, Iterator, Mapping
from copy import deepcopy
from functools import partial
from pathlib import PurePath
from typing import Annotated, Any, NamedTuple, get_args

import msgspec

from refold.events.errors import InvalidInput
from refold.events.values import MAX_DEPTH, is_pydantic, to_foreign, too_deep

Schema = dict[str, Any]


def _from_pydantic(hint: Any) -> bool:
    package = type(hint).__module__.partition(".")[0]
    ruled = package in ("pydantic", "annotated_types") or hasattr(hint, "__pydantic_fields__")
    return ruled or any(map(_from_pydantic, get_args(hint)))


def _adapter(hint: Any) -> Any:
    import pydantic  # the hint came from it, so it is there

    return pydantic.TypeAdapter(hint)


def _references(schema: Any) -> Iterator[Schema]:
    if isinstance(schema, dict) and isinstance(schema.get("$ref"), str):
        yield schema
    for inner in schema.values() if isinstance(schema, dict) else schema:
        if isinstance(inner, dict | list):
            yield from _references(inner)


def _hoist(schema: Schema, definitions: Schema) -> Schema:
    """Move a schema's definitions to a shared table, renaming them if any would clash."""
    own = schema.get("$defs", {})
    suffix = ""
    while any(definitions.get(name + suffix, each) != each for name, each in own.items()):
        suffix += "_"
    for reference in _references(schema):
        reference["$ref"] += suffix
    definitions.update({name + suffix: each for name, each in schema.pop("$defs", {}).items()})
    return schema


def _foreign_schema(definitions: Schema, kind: Any) -> Schema:
    if is_pydantic(kind):
        return _hoist(kind.model_json_schema(), definitions)
    if isinstance(kind, type) and issubclass(kind, PurePath):
        return {"type": "string"}
    raise InvalidInput(f"JSON cannot carry a {getattr(kind, '__name__', kind)}")


def json_schema(kind: Any) -> Schema:
    """The schema of a type, with its root written out and all definitions under one `$defs`."""
    definitions: Schema = {}
    if _from_pydantic(kind):
        schema: Schema = _adapter(kind).json_schema()
    else:
        schema = msgspec.json.schema(kind, schema_hook=partial(_foreign_schema, definitions))
    definitions |= schema.pop("$defs", {})
    if reference := schema.pop("$ref", None):
        root = reference.rpartition("/")[2]
        schema |= deepcopy(definitions[root])
        if all(each["$ref"] != reference for each in _references(definitions)):
            del definitions[root]
    return schema | {"$defs": definitions} if definitions else schema


def parser(kind: Any) -> Callable[[str], Any]:
    """Reads a model's JSON as a type, or raises `InvalidInput`. "3" will do for a number."""
    if _from_pydantic(kind):
        decode = _adapter(kind).validate_json
    else:
        decode = msgspec.json.Decoder(kind, strict=False, dec_hook=to_foreign).decode

    def parse(text: str) -> Any:
        try:
            if too_deep(text.encode()):
                raise InvalidInput(f"nested more than {MAX_DEPTH} levels deep")
            return decode(text)
        except (ValueError, msgspec.DecodeError) as error:
            raise InvalidInput(str(error)) from None

    return parse


class Field(NamedTuple):
    hint: Any
    default: Any = msgspec.NODEFAULT
    description: str | None = None


class Fields:
    """A JSON object with these members and no others."""

    def __init__(self, fields: Mapping[str, Field]) -> None:
        fields = {name: _with_rules_in_hint(field) for name, field in fields.items()}
        ruled = {name: field.hint for name, field in fields.items() if _from_pydantic(field.hint)}
        members = [
            (name, Any if name in ruled else field.hint, _default(field, name in ruled))
            for name, field in fields.items()
        ]
        struct = msgspec.defstruct("_Fields", members, kw_only=True, forbid_unknown_fields=True)
        self._parse = parser(struct)
        self._ruled = {name: (parser(hint), fields[name].default) for name, hint in ruled.items()}
        self.schema = json_schema(struct)
        del self.schema["title"]
        properties, definitions = self.schema["properties"], self.schema.pop("$defs", {})
        for name, field in fields.items():
            if name in ruled:
                properties[name] = _hoist(json_schema(field.hint), definitions)
            if field.description:
                properties[name]["description"] = field.description
        if definitions:
            self.schema["$defs"] = definitions

    def parse(self, text: str) -> dict[str, Any]:
        values = msgspec.structs.asdict(self._parse(text.strip() or "{}"))
        for name, (parse, default) in self._ruled.items():
            try:
                given = values[name] is not msgspec.UNSET
                values[name] = parse(_json(values[name])) if given else deepcopy(default)
            except InvalidInput as error:
                raise InvalidInput(f"{error} - at `$.{name}`") from None
        return values


def _json(value: Any) -> str:
    return msgspec.json.encode(value).decode()


def _with_rules_in_hint(field: Field) -> Field:
    """`x: int = Field(3, gt=0)` says what `x: Annotated[int, Field(gt=0)] = 3` does."""
    info = field.default
    if not (_from_pydantic(info) and hasattr(info, "is_required")):
        return field
    default = (
        msgspec.NODEFAULT if info.is_required() else info.get_default(call_default_factory=True)
    )
    return Field(Annotated[field.hint, info], default, field.description)


def _default(field: Field, ruled: bool) -> Any:
    if field.default is msgspec.NODEFAULT:
        return msgspec.NODEFAULT
    if ruled:
        return msgspec.UNSET
    if getattr(field.default, "__hash__", None) is None:  # mutable, so each call gets its own
        return msgspec.field(default_factory=partial(deepcopy, field.default))
    return field.default
