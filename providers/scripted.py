"""Models that answer from a script or a function, for tests and examples."""

from collections.abc import AsyncGenerator, Awaitable, Callable, Mapping, Sequence
from typing import Any

from msgspec import Struct

from refold.agents.model import ModelError
from refold.agents.pool import Callback
from refold.events.messages import Part, Text, ToolCall, Usage
from refold.events.requests import Completion, Delta, Request, TextDelta
from refold.events.values import to_json


class Call(Struct, frozen=True):
    name: str
    args: Mapping[str, Any] | str = "{}"
    """A string is sent as it is, so it can be malformed."""
    id: str = ""


class Reply(Struct, frozen=True):
    text: str = ""
    calls: Sequence[Call] = ()
    usage: Usage | None = None


def _completion(reply: Reply) -> Completion:
    parts: list[Part] = [Text(reply.text)] if reply.text else []
    for call in reply.calls:
        arguments = call.args if isinstance(call.args, str) else to_json(call.args).decode()
        parts.append(ToolCall(call.id, call.name, arguments))
    return Completion(tuple(parts), "tool_use" if reply.calls else "end_turn", reply.usage)


class FunctionModel:
    """Answers with what `function(request)` returns. It may be async, or raise `ModelError`."""

    def __init__(
        self,
        function: Callable[[Request], Reply | str | Awaitable[Reply | str]],
        name: str = "testing:function",
    ) -> None:
        self.name = name
        self._answer = Callback(function)

    async def stream(self, request: Request) -> AsyncGenerator[Delta | Completion, None]:
        reply = await self._answer(request)
        if isinstance(reply, str):
            reply = Reply(reply)
        elif not isinstance(reply, Reply):
            raise ModelError(f"the model's function returned {type(reply).__name__}, not a Reply")
        if reply.text:
            yield TextDelta(reply.text)
        yield _completion(reply)


class ScriptedModel(FunctionModel):
    """Picks the reply by the step's number in its run, so it survives a restart."""

    def __init__(self, replies: Sequence[Reply | str], name: str = "testing:scripted") -> None:
        script = tuple(replies)

        async def pick(request: Request) -> Reply | str:
            if request.iteration >= len(script):
                raise ModelError(
                    f"the script has {len(script)} replies, and none for step {request.iteration}"
                )
            return script[request.iteration]

        super().__init__(pick, name)
