"""The built-in keys that show the run's own state. The decisions act on that very state, and
only the run's events change it, so these keys can be read but not updated."""

from typing import Any, Literal, TypeVar

from msgspec import Struct

from refold.events.errors import InvalidInput
from refold.events.ids import RunId
from refold.projections.keys import Merge, Scope, StateKey, value_of
from refold.projections.state import Boundary, Call, RunState, arguments_of
from refold.projections.steering import STEERING_KEYS, ActiveAgentKey

V = TypeVar("V")


class DerivedKey(StateKey[V, None]):
    @classmethod
    def of(cls, state: RunState) -> V:
        raise NotImplementedError

    @classmethod
    def default(cls) -> V:
        raise InvalidInput("it follows the run's events and cannot be updated")


class Lifecycle(Struct, frozen=True):
    run_id: RunId
    status: Literal["running", "waiting", "done"]
    status_reason: str | None
    updated_at: int
    step_count: int


class RunLifecycle(DerivedKey[Lifecycle]):
    KEY = "__runtime.run_lifecycle"

    @classmethod
    def of(cls, state: RunState) -> Lifecycle:
        return Lifecycle(
            state.id,
            state.status if state.status in ("running", "waiting") else "done",
            str(state.reason) if state.finished else state.waiting_on,
            state.updated_at // 1000,
            state.steps,
        )


class ToolCallState(Struct, frozen=True):
    call_id: str
    tool_name: str
    arguments: Any
    status: str
    suspension_id: str | None


class ToolCalls(Struct, frozen=True):
    calls: dict[str, ToolCallState]


def _call_status(state: RunState, call: Call) -> str:
    if any(
        i.call == call.index and i.shown.kind == "unknown_outcome" for i in state.items.values()
    ):
        return "unknown"
    if call.result is None:
        if call.status == "ready" and (call.approval or call.answers or call.attempt):
            return "resuming"
        return {"running": "running", "delegated": "running", "suspended": "suspended"}.get(
            call.status, "new"
        )
    if not call.result.is_error:
        return "succeeded"
    return (
        "cancelled" if call.attempt == 0 and call.verdict in ("allowed", "approval") else "failed"
    )


class ToolCallStates(DerivedKey[ToolCalls]):
    """The calls of the latest step."""

    KEY = "__runtime.tool_call_states"
    MERGE = Merge.Commutative

    @classmethod
    def of(cls, state: RunState) -> ToolCalls:
        suspensions = {item.call: item.shown.id for item in state.items.values()}
        return ToolCalls(
            {
                call.proposal.id: ToolCallState(
                    call.proposal.id,
                    call.proposal.name,
                    arguments_of(call.arguments),
                    _call_status(state, call),
                    suspensions.get(call.index),
                )
                for call in state.calls
            }
        )


class PendingWork(Struct, frozen=True):
    has_pending: bool


class PendingWorkKey(DerivedKey[PendingWork]):
    KEY = "__runtime.pending_work"

    @classmethod
    def of(cls, state: RunState) -> PendingWork:
        return PendingWork(any(state.children[run].background for run in state.live_children))


class Task(Struct, frozen=True):
    task_type: str
    description: str
    status: str


class Tasks(Struct, frozen=True):
    tasks: dict[str, Task]


class BackgroundTaskViewKey(DerivedKey[Tasks]):
    KEY = "background_tasks"

    @classmethod
    def of(cls, state: RunState) -> Tasks:
        return Tasks(
            {
                str(run_id): Task(
                    child.agent, child.prompt, child.status.replace("aborted", "cancelled")
                )
                for run_id, child in state.children.items()
                if child.background
            }
        )


class Compactions(Struct, frozen=True):
    boundaries: tuple[Boundary, ...]
    total_compactions: int
    in_flight: bool


class CompactionStateKey(DerivedKey[Compactions]):
    KEY = "__context_compaction"

    @classmethod
    def of(cls, state: RunState) -> Compactions:
        return Compactions(state.boundaries, len(state.boundaries), state.compacting is not None)


class StopStats(Struct, frozen=True):
    step_count: int
    total_input_tokens: int
    total_output_tokens: int
    total_cost: float
    start_time_ms: int
    consecutive_errors: int


class StopConditionStatsKey(DerivedKey[StopStats]):
    KEY = "__runtime.stop_condition_stats"

    @classmethod
    def of(cls, state: RunState) -> StopStats:
        return StopStats(
            state.steps,
            state.usage.input_tokens,
            state.usage.output_tokens,
            state.cost,
            state.started_at // 1000,
            state.errors,
        )


class ActiveAgentIdKey(DerivedKey[str | None]):
    """The agent that the thread was handed to, if any."""

    KEY = "__runtime.active_agent"
    SCOPE = Scope.Thread

    @classmethod
    def of(cls, state: RunState) -> str | None:
        return value_of(ActiveAgentKey, state.trails.get(ActiveAgentKey.KEY)).active_agent


BUILTIN_KEYS: dict[str, type[StateKey[Any, Any]]] = {
    key.KEY: key for key in (*STEERING_KEYS, *DerivedKey.__subclasses__())
}


def read_key(state: RunState, key: type[StateKey[V, Any]]) -> V:
    if issubclass(key, DerivedKey):
        value: V = key.of(state)
        return value
    return value_of(key, state.trails.get(key.KEY))
