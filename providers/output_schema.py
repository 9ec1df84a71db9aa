"""Asking for an answer that fits a schema: by the server's grammar where it can, else in words."""

import json
from typing import Any

from refold.events.requests import Request
from refold.providers.chat_format import Json

_KEPT = ("type", "enum", "const", "title", "description")
_OPEN_ENDED = ("prefixItems", "patternProperties", "allOf", "not", "if")


class _Inexpressible(Exception):
    """Strict mode has no way to say this."""


def ask_for_output(request: Request, *, first_party: bool) -> tuple[Json | None, str]:
    """The schema for the server to enforce, if any, and the words to add to the prompt, if any.

    Servers other than the API's maker may not show the model the schema, and may force it on
    every reply, so that no tool is ever called.
    """
    if request.output_schema is None:
        return None, ""
    enforced = strict(request.output_schema) if first_party or not request.tools else None
    if enforced and first_party:
        return enforced, ""
    schema = json.dumps(request.output_schema, ensure_ascii=False)
    return enforced, f"Give your final answer as JSON alone, fitting this schema: {schema}"


def strict(schema: Json) -> Json | None:
    """The schema in the subset that both OpenAI and Anthropic enforce, if it has such a form.

    Objects are closed and list every key as required. Bounds and the like move to descriptions.
    """
    definitions = schema.get("$defs", {})
    converted: dict[str, Json | None] = {}

    def define(reference: str) -> Json:
        name = reference.removeprefix("#/$defs/")
        if name in definitions and name not in converted:
            converted[name] = None
            converted[name] = convert(definitions[name])
        if (definition := converted.get(name)) is None:  # unknown, or inside itself
            raise _Inexpressible
        return definition

    def convert(node: Any) -> Json:
        if not isinstance(node, dict) or any(key in node for key in _OPEN_ENDED):
            raise _Inexpressible
        if "$ref" in node:
            define(node["$ref"])
            return {"$ref": node["$ref"]}
        rest = {key: value for key, value in node.items() if not key.startswith("$")}
        result = {key: rest.pop(key) for key in _KEPT if key in rest}
        kinds = result.get("type", ())
        if options := rest.pop("anyOf", None) or rest.pop("oneOf", None):
            result.pop("type", None)
            result["anyOf"] = [convert(option) for option in options]
        elif "object" in kinds:
            if rest.pop("additionalProperties", "properties" not in rest) is not False:
                raise _Inexpressible  # a mapping with free keys
            fields = {key: convert(value) for key, value in rest.pop("properties", {}).items()}
            rest.pop("required", None)
            result |= {"properties": fields, "required": [*fields], "additionalProperties": False}
        elif "array" in kinds:
            result["items"] = convert(rest.pop("items", None))
        elif not kinds:
            result["type"] = _type_of(result.get("enum", [result.get("const")]))
        if rest:
            result["description"] = f"{result.get('description', '')} {json.dumps(rest)}".strip()
        return result

    try:
        root = define(schema["$ref"]) if "$ref" in schema else convert(schema)
    except _Inexpressible:
        return None
    if root.get("type") != "object":
        return None
    used = {name: definition for name, definition in converted.items() if definition is not root}
    return root | {"$defs": used} if used else root


def _type_of(values: list[object]) -> str:
    for name, kind in (("string", str), ("integer", int), ("boolean", bool)):
        if all(type(value) is kind for value in values):
            return name
    raise _Inexpressible
