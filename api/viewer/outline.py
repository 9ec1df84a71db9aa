"""What the graph and the timeline both show: a run's parts in order, with sub-agents inside."""

from collections.abc import Callable, Iterator

from msgspec import Struct
from msgspec.structs import replace

from refold.events.ids import RunId
from refold.events.messages import Usage
from refold.projections.graph import AttemptRecord, ToolCallRecord, graph_of
from refold.projections.state import micros
from refold.projections.trace import Asked, Attempt, CallTrace, CompactionTrace, StepTrace
from refold.viewer.reading import Run, Window
from refold.viewer.rendering import duration, joined, tokens

SUB_AGENTS, SUB_AGENT_STEPS = 25, 10
"""How much of its sub-agents one served page draws."""
_DECIDED = {
    "approve": "approved",
    "reject": "rejected",
    "answer": "answered",
    "result": "settled",
    "error": "settled as failed",
    "retry": "retried",
}


class Node(Struct, frozen=True):
    kind: str
    """`start`, `retry`, `step`, `call`, `wait`, `note` or `end`."""
    title: str
    status: str = ""
    facts: tuple[str, ...] = ()
    span: tuple[int, int | None] | None = None
    """When it began and, if it has, when it ended."""
    milliseconds: float | None = None
    href: str | None = None
    branches: tuple["Node", ...] = ()
    """A step's calls, or the waits of a call."""
    sub_run: tuple["Node", ...] = ()


class Outliner:
    """`link(run, step)` gives the address of a step's reply, or with no step that of the run."""

    def __init__(self, link: Callable[[RunId, int | None], str | None], *, whole: bool) -> None:
        self._link, self._whole, self._opened = link, whole, 0

    def outline(self, run: Run, window: Window) -> Iterator[Node]:
        state, trace = run.state, run.trace
        if window.start:
            yield Node("note", f"{window.start:,} earlier steps")
        else:
            href = self._link(run.id, None)
            yield Node("start", state.start.agent, facts=(f"run {str(run.id)[:13]}",), href=href)
        between: dict[int, list[Node]] = {}
        for before, agent in trace.handoffs:
            between.setdefault(before, []).append(
                Node("note", f"handoff to {agent.definition.name}")
            )
        for compaction in trace.compactions:
            between.setdefault(compaction.steps, []).append(_compaction(compaction))
        for step in window.of(trace.steps):
            yield from between.get(step.start.step, ())
            yield from self._step(run, step)
        if left := window.total - window.stop:
            yield Node("note", f"{left:,} more steps", href=self._link(run.id, None))
        else:
            yield from between.get(state.steps, ())
            yield Node("end", state.status, state.status, (run.reason,))

    def _step(self, run: Run, step: StepTrace) -> Iterator[Node]:
        (drawn,) = graph_of(replace(run.trace, steps=[step], handoffs=[], compactions=[])).steps
        *earlier, (last, attempt) = zip(drawn.attempts, step.attempts, strict=True)
        title = f"Step {step.start.step:,}"
        for number, pair in enumerate(earlier, 1):
            yield _attempt("retry", f"{title}, try {number}", *pair)
        href = self._link(run.id, step.start.step)
        node = _attempt("step", title, last, attempt)
        if step.reply:
            used = tokens(step.reply.usage or Usage())
            node = replace(node, facts=(last.model, used))
        calls = zip(drawn.tool_calls, step.calls, strict=True)
        branches = [self._call(run, *pair, href) for pair in calls]
        if drawn.output_problem is not None:
            branches.append(Node("call", "answer discarded", "refused", (drawn.output_problem,)))
        yield replace(node, href=href, branches=tuple(branches))

    def _call(self, run: Run, call: ToolCallRecord, traced: CallTrace, href: str | None) -> Node:
        waits = tuple(map(_wait, traced.asked))
        standing = "outcome unknown" if call.status == "unknown" else call.status
        tries = f"{call.attempts} attempts" if call.attempts > 1 else ""
        facts = (joined(standing, tries), *(wait.title for wait in waits), call.reason)
        sub_run = () if call.sub_run is None else self._sub_run(run, call.sub_run)
        span = _span(traced)
        return Node(
            "call", call.tool_name, call.status, facts, span, call.duration_ms, href, waits, sub_run
        )

    def _sub_run(self, parent: Run, run_id: RunId) -> tuple[Node, ...]:
        self._opened += 1
        href, name = self._link(run_id, None), f"run {str(run_id)[:13]}"
        if self._opened > SUB_AGENTS and not self._whole:
            return (Node("start", "sub-agent", facts=(name,), href=href),)
        if (run := parent.relative(run_id)) is None:
            return (Node("start", "erased or damaged", "failed", (name,), href=href),)
        window = Window.at(None if self._whole else 1, SUB_AGENT_STEPS, len(run.trace.steps))
        return tuple(self.outline(run, window))


def _attempt(kind: str, title: str, record: AttemptRecord, attempt: Attempt) -> Node:
    facts = (record.model, record.error or record.status.replace("_", " "))
    span = (attempt.started, attempt.ended)
    return Node(kind, title, record.status, facts, span, record.duration_ms)


def _span(traced: CallTrace) -> tuple[int, int | None] | None:
    """Results commit in call order, so a call's own duration says better when it ended."""
    if traced.started is None:
        return None
    if traced.micros is not None and traced.attempts == 1:
        return traced.started, traced.started + traced.micros
    since = (micros(asked.shown.since) for asked in traced.asked)
    return traced.started, next((time for time in since if time > traced.started), traced.ended)


def _wait(asked: Asked) -> Node:
    kind, since = asked.shown.kind.replace("_", " "), micros(asked.shown.since)
    if asked.closed is None:
        return Node("wait", f"{kind} pending", "waiting", span=(since, None))
    decision = asked.decision
    title = f"{_DECIDED[decision.choice]} by {decision.by}" if decision else f"{kind} lapsed"
    return Node("wait", title, "waiting", (), (since, asked.closed), (asked.closed - since) / 1000)


def _compaction(traced: CompactionTrace) -> Node:
    outcome, span = traced.outcome, (traced.started, traced.ended)
    if outcome is None or traced.ended is None:
        return Node("step", "Compaction", "running", ("running",), span)
    error = getattr(outcome, "error", None)
    facts = (error or "history shortened", tokens(outcome.usage or Usage()))
    took = (traced.ended - traced.started) / 1000
    return Node("step", "Compaction", "failed" if error else "succeeded", facts, span, took)


def tooltip(node: Node) -> str:
    return joined(node.title, duration(node.milliseconds), *node.facts)[:500]
