"""The execution graph: the shape of a run, without its prompts, arguments and answers."""

from collections.abc import Iterable
from datetime import datetime, timedelta
from typing import Literal, Self

from msgspec import Struct, field

from refold.events import run as ev
from refold.events.ids import RunId
from refold.events.messages import Usage
from refold.projections.digests import digest, fingerprint, prompt_hash
from refold.projections.sequences import SequenceDiff
from refold.projections.state import Recorded, Status, arguments_of, moment
from refold.projections.trace import Attempt, CallTrace, CompactionTrace, Standing, Trace

_MILLISECOND = timedelta(milliseconds=1)


class ToolCallRecord(Struct, frozen=True):
    tool_use_id: str
    tool_name: str
    is_error: bool
    """Whether it failed, was refused or was cancelled. An unknown outcome is not an error."""
    executed_at: datetime | None
    """When its result was recorded, if it has one."""
    status: Standing = "succeeded"
    reason: str = ""
    """Why it failed, was refused, or is in doubt."""
    args_fingerprint: str = ""
    attempts: int = 1
    duration_ms: float | None = None
    """How long the attempt that gave its result ran."""
    decisions: tuple[tuple[ev.Choice, str], ...] = ()
    """What was decided about it, and by whom."""
    sub_run: RunId | None = None


class AttemptRecord(Struct, frozen=True):
    model: str
    status: Literal["running", "succeeded", "failed", "cut_off"]
    duration_ms: float | None = None
    error: str = ""


class StepNode(Struct):
    iteration: int
    """From 1."""
    started_at: datetime
    ended_at: datetime
    """When the model replied or last failed, so a step's duration leaves out its tools."""
    prompt_tokens: int = 0
    completion_tokens: int = 0
    tool_calls: list[ToolCallRecord] = field(default_factory=list)
    finish_reason: str | None = None
    attempts: tuple[AttemptRecord, ...] = ()
    output_problem: str | None = None
    """Why its answer did not fit the agent's output type."""

    @property
    def duration_ms(self) -> float:
        return (self.ended_at - self.started_at) / _MILLISECOND


class HandoffRecord(Struct, frozen=True):
    after_step: int
    agent: str
    prompt_hash: str
    schema_digest: str


class CompactionRecord(Struct, frozen=True):
    after_step: int
    prompt_tokens: int
    completion_tokens: int
    """These are the summary's, if a model wrote one."""
    error: str | None


class ExecutionGraph(Struct):
    prompt_hash: str
    """Of the prompt and the names of the tools on offer, when the run started."""
    run_started_at: datetime
    steps: list[StepNode] = field(default_factory=list)
    tool_sequence: list[str] = field(default_factory=list)
    """The name in every call that the model asked for, refused and waiting ones included."""
    schema_digest: str = ""
    """Of the prompt, every tool's name, description and schema, and the output schema."""
    run_id: RunId | None = None
    agent: str = ""
    parent: RunId | None = None
    status: Status = "running"
    reason: str = ""
    """Why it ended, or what it waits on."""
    run_ended_at: datetime | None = None
    handoffs: list[HandoffRecord] = field(default_factory=list)
    compactions: list[CompactionRecord] = field(default_factory=list)

    @classmethod
    def new(cls, prompt_hash: str, run_started_at: datetime) -> Self:
        return cls(prompt_hash, run_started_at)

    def push_step(self, iteration: int, started_at: datetime) -> int:
        """Append a step, and return its index."""
        self.steps.append(StepNode(iteration, started_at, started_at))
        return len(self.steps) - 1

    def finalize_step(
        self,
        step_idx: int,
        ended_at: datetime,
        prompt_tokens: int,
        completion_tokens: int,
        finish_reason: str | None,
    ) -> None:
        """Note how a step's model call ended. An index that names no step is ignored."""
        if 0 <= step_idx < len(self.steps):
            step = self.steps[step_idx]
            step.ended_at, step.finish_reason = ended_at, finish_reason
            step.prompt_tokens, step.completion_tokens = prompt_tokens, completion_tokens

    def record_tool_call(self, step_idx: int, record: ToolCallRecord) -> None:
        """Extend the tool sequence, and attach the call to its step if there is one."""
        self.tool_sequence.append(record.tool_name)
        if 0 <= step_idx < len(self.steps):
            self.steps[step_idx].tool_calls.append(record)

    def diff_against(self, expected: Iterable[str]) -> SequenceDiff:
        return SequenceDiff.of(expected, self.tool_sequence)


class RunTelemetry(Struct, frozen=True):
    prompt_hash: str
    run_started_at: datetime
    run_ended_at: datetime
    duration_ms: int
    total_iterations: int
    total_tool_calls: int
    tool_error_count: int
    tools_used: tuple[str, ...]
    total_prompt_tokens: int
    total_completion_tokens: int
    total_cost_usd: float
    success: bool

    @classmethod
    def from_graph(
        cls, graph: ExecutionGraph, run_ended_at: datetime, success: bool, total_cost_usd: float
    ) -> Self:
        calls = [call for step in graph.steps for call in step.tool_calls]
        return cls(
            prompt_hash=graph.prompt_hash,
            run_started_at=graph.run_started_at,
            run_ended_at=run_ended_at,
            duration_ms=max(0, (run_ended_at - graph.run_started_at) // _MILLISECOND),
            total_iterations=len(graph.steps),
            total_tool_calls=len(calls),
            tool_error_count=sum(call.is_error for call in calls),
            tools_used=tuple(dict.fromkeys(graph.tool_sequence)),
            total_prompt_tokens=sum(step.prompt_tokens for step in graph.steps),
            total_completion_tokens=sum(step.completion_tokens for step in graph.steps),
            total_cost_usd=total_cost_usd,
            success=success,
        )


def graph_of(trace: Trace) -> ExecutionGraph:
    state = trace.state
    hashed, schemas = _hashes(*trace.opening)
    graph = ExecutionGraph(
        hashed,
        moment(state.started_at),
        schema_digest=schemas,
        run_id=state.id,
        agent=state.start.agent,
        parent=state.start.parent.run_id if state.start.parent else None,
        status=state.status,
        reason=str(state.reason or "") if state.finished else state.waiting_on or "",
        run_ended_at=None if trace.ended is None else moment(trace.ended),
        handoffs=[
            HandoffRecord(steps, agent.definition.name, *_hashes(agent, agent.frame.prompt))
            for steps, agent in trace.handoffs
        ],
        compactions=[_compaction(each) for each in trace.compactions if each.outcome],
    )
    for step in trace.steps:
        index = graph.push_step(step.start.step + 1, moment(step.attempts[0].started))
        reply, last = step.reply, step.attempts[-1]
        usage = (reply and reply.usage) or Usage()
        ended, finish = moment(last.ended or last.started), reply.finish if reply else None
        graph.finalize_step(index, ended, usage.input_tokens, usage.output_tokens, finish)
        graph.steps[index].attempts = tuple(map(_attempt, step.attempts))
        graph.steps[index].output_problem = step.checked.problem if step.checked else None
        for call in step.calls:
            graph.record_tool_call(index, _call(call))
    return graph


def telemetry_of(trace: Trace) -> RunTelemetry:
    """A run that has not ended is measured up to its latest event."""
    state = trace.state
    ended = moment(trace.ended or state.updated_at)
    return RunTelemetry.from_graph(graph_of(trace), ended, state.status == "completed", state.cost)


def _hashes(agent: Recorded, prompt: str) -> tuple[str, str]:
    told = {
        "prompt": prompt,
        "tools": {name: tool.schema for name, tool in agent.tools.items()},
        "output": agent.definition.output_schema,
    }
    return prompt_hash(prompt, (tool.name for tool in agent.frame.tools)), digest(told)


def _attempt(attempt: Attempt) -> AttemptRecord:
    if attempt.ended is None or attempt.outcome is None:
        return AttemptRecord(attempt.model, "running" if attempt.ended is None else "cut_off")
    duration = (attempt.ended - attempt.started) / 1000
    if isinstance(failure := attempt.outcome, ev.ModelFailed):
        error = f"{failure.code}: {failure.message}"
        return AttemptRecord(attempt.model, "failed", duration, error)
    return AttemptRecord(attempt.model, "succeeded", duration)


def _call(traced: CallTrace) -> ToolCallRecord:
    call, status = traced.call, traced.standing
    decided = (asked.decision for asked in traced.asked)
    return ToolCallRecord(
        tool_use_id=call.proposal.id,
        tool_name=call.proposal.name,
        is_error=status in ("failed", "refused", "cancelled"),
        executed_at=None if traced.ended is None else moment(traced.ended),
        status=status,
        reason=traced.why,
        args_fingerprint=fingerprint(arguments_of(call.arguments)),
        attempts=traced.attempts,
        duration_ms=None if traced.micros is None else traced.micros / 1000,
        decisions=tuple((each.choice, each.by) for each in decided if each),
        sub_run=traced.child,
    )


def _compaction(traced: CompactionTrace) -> CompactionRecord:
    outcome = traced.outcome
    usage = (outcome and outcome.usage) or Usage()
    error = outcome.error if isinstance(outcome, ev.CompactionFailed) else None
    return CompactionRecord(traced.steps, usage.input_tokens, usage.output_tokens, error)
