"""What a function takes from the model, read from its signature and its docstring."""

import inspect
import re
import sys
from collections.abc import Callable
from functools import partial
from types import SimpleNamespace
from typing import Any, get_args, get_origin, get_type_hints

import msgspec

from refold.agents.context import RunContext
from refold.agents.schema import Field, Fields
from refold.events.errors import InvalidInput

_CONTEXT = re.compile(r"\b(Tool|Run)Context\b")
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


def _is_context(hint: Any) -> bool:
    if isinstance(hint, str):  # unevaluated, since its type argument may exist only for checkers
        return bool(_CONTEXT.search(hint))
    origin = get_origin(hint) or hint
    if isinstance(origin, type) and issubclass(origin, RunContext):
        return True
    return any(map(_is_context, (each for each in get_args(hint) if not isinstance(each, str))))


def _callers_locals() -> dict[str, Any]:
    """Where a postponed annotation finds the types that are local to the declaring function."""
    frame = sys._getframe()
    while frame.f_back and frame.f_globals.get("__name__", "").startswith("refold."):
        frame = frame.f_back
    return {} if frame.f_locals is frame.f_globals else dict(frame.f_locals)


class Signature:
    def __init__(self, function: Callable[..., Any]) -> None:
        source = inspect.unwrap(function.func if isinstance(function, partial) else function)
        self.name: str = getattr(source, "__name__", "")
        self.description, self._notes = split_docstring(inspect.getdoc(source) or "")
        self.context_name: str | None = None
        self._routine = source if inspect.isroutine(source) else type(source).__call__
        fixed = function.keywords if isinstance(function, partial) else {}
        try:
            if inspect.isgeneratorfunction(function) or inspect.isasyncgenfunction(function):
                raise TypeError("it is a generator, and a tool returns one result")
            fields = {}
            for name, parameter in inspect.signature(function).parameters.items():
                if name not in fixed and (field := self._field(parameter)):
                    fields[name] = field
            self.arguments = Fields(fields)
        except (NameError, TypeError, ValueError) as error:
            name = self.name or type(source).__name__
            raise InvalidInput(f"{name!r} cannot be a tool: {error}") from None

    def _field(self, parameter: inspect.Parameter) -> Field | None:
        name, hint = parameter.name, parameter.annotation
        if parameter.kind not in (parameter.POSITIONAL_OR_KEYWORD, parameter.KEYWORD_ONLY):
            raise TypeError(f"a model passes arguments by name, which {parameter} does not allow")
        if hint is parameter.empty and name == "self":
            raise TypeError("the model would have to give `self`: use tool(instance.method)")
        if hint is parameter.empty and name == "ctx":
            raise TypeError("the model would have to give `ctx`: annotate it as ToolContext")
        if not _is_context(hint):
            hint = Any if hint is parameter.empty else self._evaluate(hint)
        if _is_context(hint):
            self.context_name = name
            return None
        default = msgspec.NODEFAULT if parameter.default is parameter.empty else parameter.default
        return Field(hint, default, self._notes.get(name))

    def _evaluate(self, hint: Any) -> Any:
        holder: Any = SimpleNamespace(__annotations__={"hint": hint})
        module = getattr(self._routine, "__globals__", {})
        return get_type_hints(holder, module, _callers_locals(), include_extras=True)["hint"]
