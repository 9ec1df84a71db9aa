"""The messages that replies and results add to a transcript, whichever reader adds them."""

from refold.events.definitions import ToolDefinition
from refold.events.messages import Content, Message, ToolCall, ToolResult
from refold.events.run import ModelReplied


def reply_message(event: ModelReplied) -> Message:
    return Message("assistant", event.parts)


def result_message(
    proposal: ToolCall, tool: ToolDefinition | None, content: Content, is_error: bool
) -> Message:
    pinned = tool is not None and tool.pin and not is_error
    return Message(
        "tool", (ToolResult(proposal.id, proposal.name, content, is_error),), False, pinned
    )
