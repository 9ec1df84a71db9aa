"""The spans of one stretch of a run: from when a process takes it up until it lets go.

They follow from records and their times alone, so a live run and its log give the same spans.
"""

from collections.abc import Sequence

from opentelemetry.context import Context
from opentelemetry.trace import Span, SpanKind, StatusCode, Tracer, set_span_in_context

from refold.events import run as ev
from refold.events.ids import RunId
from refold.projections import genai
from refold.projections.genai import Attributes
from refold.projections.request import request_of
from refold.projections.state import RunState

Part = int | RunId | None
"""What a span stands for: a call of the present step, a sub-agent's call, or the model call."""

_NOTED = (
    ev.ApprovalRequested,
    ev.ApprovalExpired,
    ev.QuestionAsked,
    ev.OutcomeUnknown,
    ev.Decided,
    ev.ToolAnswered,
    ev.HandedOff,
    ev.Compacted,
    ev.RunBlocked,
)
_NOT_CONTENT = ("step", "call", "item", "choice", "agent")


class Stretch:
    def __init__(
        self, tracer: Tracer, content: bool, state: RunState, time: int, parent: Context | None
    ) -> None:
        self.time = time
        """Of the latest record."""
        self.parent = state.start.parent.run_id if state.start.parent else None
        self.open: dict[Part, Span] = {}
        self._tracer, self._content = tracer, content
        self._overlapping: dict[int, int] = {}
        """When each call started that did so while an earlier one ran."""
        self.span = tracer.start_span(
            f"invoke_agent {state.agent.definition.name}",
            parent,
            attributes=_given(genai.common(state) | genai.agent(state)),
            start_time=time * 1000,
        )

    def record(self, state: RunState, events: Sequence[ev.Event], time: int) -> None:
        """`state` is the run after all of these events, so it may be a step ahead of some."""
        self.time = time
        for event in events:
            self._follow(state, event)
            if isinstance(event, _NOTED):
                noted = {f"refold.{name}": getattr(event, name, None) for name in _NOT_CONTENT}
                self.span.add_event(f"refold.{event.tag}", _given(noted), time * 1000)
        for part in list(self.open):
            if isinstance(part, RunId) and state.children[part].status != "running":
                self.child_finished(part, state.children[part].status, time)
        if state.status != "running":
            self._describe_rest(state)

    def child_finished(self, child: RunId, status: str, time: int) -> None:
        self.time = max(self.time, time)
        self._end(child, error=None if status == "completed" else status)

    def end(self) -> None:
        for part in list(self.open):
            # A sub-agent goes on without this span. Anything else that is open has lost its result.
            self._end(part, error=None if isinstance(part, RunId) else "interrupted")
        self.span.end(self.time * 1000)

    def _follow(self, state: RunState, event: ev.Event) -> None:
        match event:
            case ev.StepStarted() | ev.StepRetried():
                self._ask(state)
            case ev.ModelReplied():
                shown = genai.reply_content(event) if self._content else {}
                self._end(None, genai.reply(event) | shown)
            case ev.ModelFailed():
                self._end(None, error=event.code, detail=event.message)
            case ev.CompactionStarted():
                self._summarize(state)
            case ev.Compacted():
                self._end(None, genai.usage(event.usage))
            case ev.CompactionFailed():
                self._end(None, genai.usage(event.usage), "compaction_failed", event.error)
            case ev.ToolStarted():
                self._call(state, event)
            case ev.ToolFinished():
                self._finish(event)
            case ev.ToolDoubted():
                self._end(event.call, error="unknown_outcome", detail=event.reason)
            case ev.KeyConflict() | ev.CodeMissing() if event.call is not None:
                self._end(event.call, error=event.tag)
            case ev.QuestionAsked():
                self._end(event.call)
            case ev.ChildStarted():
                self._delegate(state, event)

    def _ask(self, state: RunState) -> None:
        if (step := state.step) is not None:
            attributes = genai.model(step.model) | genai.settings(step.frame.settings)
            attributes |= {"refold.step": step.iteration, "refold.attempt": step.attempt}
            if self._content:
                attributes |= genai.request_content(request_of(state, step))
            self._start(state, None, attributes)

    def _summarize(self, state: RunState) -> None:
        rule = state.agent.definition.compaction
        if rule is not None and rule.strategy == "summarize":
            model = genai.model(state.agent.frame.models[0])
            self._start(state, None, model | {"refold.compaction": True})

    def _call(self, state: RunState, event: ev.ToolStarted) -> None:
        call = state.calls[event.call]
        attributes = genai.tool(call.proposal.name, call.proposal.id)
        attributes |= {"refold.step": event.step, "refold.attempt": event.attempt}
        attributes |= genai.call_content(call) if self._content else {}
        self._start(state, event.call, attributes)
        if event.call > state.answered:
            self._overlapping[event.call] = self.time

    def _finish(self, event: ev.ToolFinished) -> None:
        # Results are recorded in call order, so this one may have waited for a slower neighbour.
        started = self._overlapping.get(event.call)
        time = self.time if started is None else min(self.time, started + event.micros)
        shown = genai.result_content(event.content) if self._content else {}
        self._end(event.call, shown, "tool_error" if event.is_error else None, time=time)

    def _delegate(self, state: RunState, event: ev.ChildStarted) -> None:
        agent = state.children[event.run_id].agent
        if event.step == state.steps - 1:
            call = state.calls[event.call]
            attributes = genai.tool(call.proposal.name, call.proposal.id)
            attributes |= genai.call_content(call) if self._content else {}
        else:  # it runs in the background, and the next step has begun
            tools = state.agent.tools.items()
            names = (name for name, tool in tools if tool.agent == agent and tool.background)
            attributes = genai.tool(next(names, agent), None)
        self._start(state, event.run_id, attributes | {"refold.step": event.step})

    def _describe_rest(self, state: RunState) -> None:
        reason = state.reason if state.finished else None
        self.span.set_attributes(
            {
                "refold.run.status": state.status,
                "refold.run.reason": reason.code if reason else state.waiting_on or "",
            }
        )
        if reason is not None and state.status != "completed" and reason.code != "cancelled":
            _fail(self.span, reason.code, reason.detail if self._content else None)

    def _start(self, state: RunState, part: Part, attributes: Attributes) -> None:
        self._end(part, error="interrupted")
        target = attributes["gen_ai.request.model" if part is None else "gen_ai.tool.name"]
        self.open[part] = self._tracer.start_span(
            f"{attributes['gen_ai.operation.name']} {target}",
            set_span_in_context(self.span),
            SpanKind.CLIENT if part is None else SpanKind.INTERNAL,
            _given(genai.common(state) | attributes),
            start_time=self.time * 1000,
        )

    def _end(
        self,
        part: Part,
        attributes: Attributes | None = None,
        error: str | None = None,
        detail: str | None = None,
        time: int | None = None,
    ) -> None:
        if isinstance(part, int):
            self._overlapping.pop(part, None)
        if (span := self.open.pop(part, None)) is not None:
            span.set_attributes(_given(attributes or {}))
            if error is not None:
                _fail(span, error, detail if self._content else None)  # messages quote content
            span.end((time or self.time) * 1000)


def _given(attributes: Attributes) -> Attributes:
    return {name: value for name, value in attributes.items() if value is not None}


def _fail(span: Span, kind: str, detail: str | None = None) -> None:
    span.set_attribute("error.type", kind)
    span.set_status(StatusCode.ERROR, detail)
