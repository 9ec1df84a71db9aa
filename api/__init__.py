"""An embedded runtime for LLM agents in which the log is the truth."""

from refold.actors.following import Chunk
from refold.actors.handle import RunHandle
from refold.actors.runtime import Runtime
from refold.actors.stats import Stats
from refold.agents.agent import Agent
from refold.agents.context import RunContext, ToolContext, UnknownOutcome
from refold.agents.middleware import Middleware, ProposedCall, Skip, Terminate
from refold.agents.model import Model, ModelError
from refold.agents.sender import Refused, Undelivered, sender
from refold.agents.tool import NOT_DONE, Tool, tool
from refold.events.definitions import Compaction, Price, Prompt, Retry, Stop
from refold.events.errors import (
    AlreadyDecided,
    InvalidInput,
    MissingExtra,
    NotFound,
    RefoldError,
    RuntimeClosed,
)
from refold.events.ids import RunId, StepId
from refold.events.messages import File, Image, Message, Text, ToolCall, ToolResult, Usage
from refold.events.requests import Completion, Request, Settings, TextDelta, ToolSchema
from refold.projections.graph import ExecutionGraph, RunTelemetry, ToolCallRecord
from refold.projections.keys import Case, Merge, Scope, StateKey
from refold.projections.log import Log, open_log
from refold.projections.outbox import Delivery
from refold.projections.record import ReplayRecord
from refold.projections.results import RunResult
from refold.projections.sequences import SequenceDiff
from refold.projections.state import PendingItem
from refold.store.interface import DamagedLog, StoreError

__all__ = [
    "NOT_DONE",
    "Agent",
    "AlreadyDecided",
    "Case",
    "Chunk",
    "Compaction",
    "Completion",
    "DamagedLog",
    "Delivery",
    "ExecutionGraph",
    "File",
    "Image",
    "InvalidInput",
    "Log",
    "Merge",
    "Message",
    "Middleware",
    "MissingExtra",
    "Model",
    "ModelError",
    "NotFound",
    "PendingItem",
    "Price",
    "Prompt",
    "ProposedCall",
    "RefoldError",
    "Refused",
    "ReplayRecord",
    "Request",
    "Retry",
    "RunContext",
    "RunHandle",
    "RunId",
    "RunResult",
    "RunTelemetry",
    "Runtime",
    "RuntimeClosed",
    "Scope",
    "SequenceDiff",
    "Settings",
    "Skip",
    "StateKey",
    "Stats",
    "StepId",
    "Stop",
    "StoreError",
    "Terminate",
    "Text",
    "TextDelta",
    "Tool",
    "ToolCall",
    "ToolCallRecord",
    "ToolContext",
    "ToolResult",
    "ToolSchema",
    "Undelivered",
    "UnknownOutcome",
    "Usage",
    "open_log",
    "sender",
    "tool",
]
