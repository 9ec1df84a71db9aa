"""Tools: functions that a model may call, with what the runtime must know of their effects."""

import inspect
import re
from collections.abc import Callable
from enum import Enum
from typing import TYPE_CHECKING, Any, Generic, ParamSpec, TypedDict, TypeVar, Unpack, overload

from msgspec.structs import replace

from refold.agents.pool import Callback
from refold.agents.schema import parser
from refold.agents.signature import Signature
from refold.events.definitions import CaseBinding, Effect, Risk, ToolDefinition
from refold.events.errors import InvalidInput
from refold.events.messages import Content, File, Image, Opaque, Text
from refold.events.requests import ToolSchema
from refold.events.values import checked, to_json
from refold.projections.keys import Case, check_declaration

if TYPE_CHECKING:
    from refold.agents.agent import Agent

P = ParamSpec("P")
R = TypeVar("R")
F = TypeVar("F", bound=Callable[..., Any])

_NAME = re.compile(r"[A-Za-z0-9_-]{1,64}")
_parse_object = parser(dict[str, Any])


class Finding(Enum):
    NOT_DONE = "not done"


NOT_DONE = Finding.NOT_DONE
"""A reconciler's answer when it is certain that the effect never happened, and never will."""


class ToolOptions(TypedDict, total=False):
    name: str
    description: str
    effect: Effect
    """`read` changes nothing, `idempotent` is safe to repeat, and `once`, the default, is not."""
    risk: Risk
    approval: bool | Callable[..., bool]
    """Whether a person must approve a call. A rule is given the arguments that it names."""
    approval_seconds: float | None
    timeout: float | None
    active: bool
    """If false, the tool is offered only after `ctx.activate`."""
    pin: bool
    """Compaction keeps its results."""
    case: tuple[type[Case[Any, Any]], str]
    """The kind of case that it works on, and the argument that holds the case's id."""


class Tool(Generic[P, R]):
    """A function with its schema and declarations. Calling it just calls the function."""

    def __init__(
        self,
        function: Callable[P, R],
        schema: ToolSchema,
        parse: Callable[[str], dict[str, Any]],
        context_name: str | None,
        options: ToolOptions,
    ) -> None:
        self.name = schema.name
        self.callback = Callback(function)
        self.parse = parse
        self.context_name = context_name
        self.approval = options.get("approval", False)
        self.case = options.get("case")
        self.reconcile: Callback | None = None
        self.in_use = False
        self.agent: Agent | None = None
        self.__doc__ = function.__doc__
        try:
            self.definition = _define(schema, options)
            self._approval_reads = _named_by(self.approval, schema)
        except InvalidInput as error:
            raise InvalidInput(f"the tool {schema.name!r} is declared wrongly: {error}") from None

    @staticmethod
    def from_schema(
        schema: ToolSchema, handler: Callable[..., Any], **options: Unpack[ToolOptions]
    ) -> "Tool[..., Any]":
        """A tool with a ready JSON schema. `handler(ctx, arguments)` checks what it is given."""
        if "case" in options or callable(options.get("approval")):
            raise InvalidInput("cases and approval rules need typed arguments: use @tool")
        if not isinstance(schema, ToolSchema) or options.keys() & {"name", "description"}:
            raise InvalidInput(
                "name and describe it in a ToolSchema(name, description, parameters)"
            )
        context, arguments, *_ = (*inspect.signature(handler).parameters, None, None)
        if arguments is None:
            raise InvalidInput("a handler takes the context and a dict of the arguments")

        def parse(text: str) -> dict[str, Any]:
            return {arguments: _parse_object(text.strip() or "{}")}

        return Tool(handler, schema, parse, context, options)

    def __call__(self, *args: P.args, **kwargs: P.kwargs) -> R:
        result: R = self.callback.function(*args, **kwargs)
        return result

    async def needs_approval(self, arguments: dict[str, Any]) -> bool:
        if not callable(self.approval):
            return self.approval
        wanted = {name: arguments[name] for name in self._approval_reads or arguments}
        return bool(await Callback(self.approval)(**wanted))

    def __repr__(self) -> str:
        return f"<Tool {self.name}>"

    def reconciler(self, function: F) -> F:
        """Register what asks the remote system about a call whose outcome is unknown.

        It is called as `function(ctx, **arguments)`, and returns the call's result or `NOT_DONE`.
        If it returns None or raises, it is asked again later.
        """
        if self.in_use:
            raise InvalidInput(f"register the reconciler of {self.name!r} before an agent has it")
        self.reconcile = Callback(function)
        self.definition = replace(self.definition, reconciled=True)
        return function


def _named_by(rule: object, schema: ToolSchema) -> list[str]:
    """The arguments that an approval rule takes; none if it takes them all."""
    parameters = inspect.signature(rule).parameters.values() if callable(rule) else ()
    if any(parameter.kind is parameter.VAR_KEYWORD for parameter in parameters):
        return []
    names = [parameter.name for parameter in parameters]
    if callable(rule) and not (
        names and set(names) <= set(schema.parameters.get("properties", ()))
    ):
        raise InvalidInput("the parameters of an approval rule must be some of the tool's own")
    return names


def _define(schema: ToolSchema, options: ToolOptions) -> ToolDefinition:
    if unknown := options.keys() - ToolOptions.__optional_keys__:
        raise InvalidInput(f"there is no option {min(unknown)!r}")
    if not _NAME.fullmatch(schema.name):
        raise InvalidInput("a name is 1 to 64 letters, digits, underscores and hyphens")
    for name, limit in ((name, options.get(name)) for name in ("timeout", "approval_seconds")):
        if limit is not None and not (isinstance(limit, int | float) and 0 < limit < 1e9):
            raise InvalidInput(f"{name} must be a positive number of seconds")
    if options.get("effect", "once") not in ("read", "idempotent", "once"):
        raise InvalidInput("its effect must be 'read', 'idempotent' or 'once'")
    binding = None
    if "case" in options:
        kind, argument = options["case"]
        check_declaration(kind)
        if argument not in schema.parameters.get("properties", ()):
            raise InvalidInput(f"it has no argument {argument!r} to name its case")
        binding = CaseBinding(kind.KEY, kind.VERSION, argument)
    approval = options.get("approval", False)
    return checked(
        ToolDefinition(
            schema,
            effect=options.get("effect", "once"),
            risk=options.get("risk"),
            approval="depends" if callable(approval) else "always" if approval else "never",
            approval_seconds=options.get("approval_seconds"),
            timeout=options.get("timeout"),
            active=options.get("active", True),
            pin=options.get("pin", False),
            case=binding,
        )
    )


@overload
def tool(function: Callable[P, R], /, **options: Unpack[ToolOptions]) -> Tool[P, R]: ...
@overload
def tool(**options: Unpack[ToolOptions]) -> Callable[[Callable[P, R]], Tool[P, R]]: ...
def tool(function: Callable[..., Any] | None = None, /, **options: Unpack[ToolOptions]) -> Any:
    """Make a sync or async function a tool. Its type hints and docstring give the schema."""
    if function is None:
        return lambda function: tool(function, **options)
    if not callable(function):
        raise InvalidInput(f"a tool is a function, not {function!r}")
    signature = Signature(function)
    name, arguments = options.get("name") or signature.name, signature.arguments
    schema = ToolSchema(name, options.get("description", signature.description), arguments.schema)
    return Tool(function, schema, arguments.parse, signature.context_name, options)


def content_of(value: object) -> Content:
    """A result as the model will see it: text and media as they are, the rest as JSON."""
    if isinstance(value, str):
        return value
    parts = value if isinstance(value, list | tuple) else (value,)
    if any(isinstance(part, Text | Image | File | Opaque) for part in parts):
        return tuple(Text(part) if isinstance(part, str) else part for part in parts)
    return to_json(value).decode()
