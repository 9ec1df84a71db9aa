"""How two runs differ, step by step."""

from collections.abc import Iterator
from typing import Any

from msgspec import Struct

from refold.actors.audit.findings import excerpts, first_difference
from refold.events.ids import RunId
from refold.events.messages import text_of
from refold.projections.loading import Given, Loader, timeline_of
from refold.projections.sequences import SequenceDiff
from refold.projections.state import RunState, arguments_of
from refold.projections.trace import StepTrace, trace_of

Outline = dict[str, Any]


class Difference(Struct, frozen=True):
    step: int | None
    """None for what belongs to the run as a whole."""
    field: str
    a: str
    b: str


class RunDiff(Struct, frozen=True):
    a: RunId
    b: RunId
    differences: tuple[Difference, ...]
    """The input, each step, then the outcome; but no times, token counts or providers' ids."""
    tools: SequenceDiff

    @property
    def same(self) -> bool:
        return not self.differences


def _outline(step: StepTrace) -> Outline:
    frame, reply = step.frame, step.reply
    return {
        "agent": step.agent.definition.name,
        "model": step.attempts[-1].model,
        "prompt": frame.prompt,
        "context": [message.text for message in (*frame.before, *frame.after)],
        "tools": {tool.name: tool for tool in frame.tools},
        "settings": frame.settings,
        "reply": text_of(reply.parts) if reply else None,
        "calls": [
            {"name": each.call.proposal.name, "arguments": arguments_of(each.call.arguments)}
            for each in step.calls
        ],
        "results": [
            each.call.result.content if each.call.result else f"({each.standing})"
            for each in step.calls
        ],
    }


def _read(loader: Loader, run_id: RunId) -> tuple[RunState, list[Outline]]:
    """A fork's outline starts with the steps that it shares."""
    trace = trace_of(run_id, timeline_of(loader.checked(run_id.bytes)), Given(loader))
    steps = [_outline(step) for step in trace.steps]
    if (fork := trace.state.start.fork) is not None:
        shared = _read(loader, fork.source)[1][: fork.step]
        for call, content in fork.results:
            shared[-1]["results"][call] = content
        steps = shared + steps
    return trace.state, steps


def _between(step: int | None, a: Outline, b: Outline, said: set[Any]) -> Iterator[Difference]:
    for name in a:
        if a[name] != b[name]:
            field, left, right = first_difference(a[name], b[name], name)
            found = (field, *excerpts(left, right))
            # Another prompt or model holds for step after step, and is worth saying once.
            if name in ("reply", "calls", "results") or found not in said:
                said.add(found)
                yield Difference(step, *found)


def _told(state: RunState) -> Outline:
    return {
        "input": [message.parts for message in state.messages if message.role in ("user", "system")]
    }


def _outcome(state: RunState, steps: list[Outline]) -> Outline:
    return {"steps": len(steps), "status": state.status, "reason": str(state.reason or "")}


def compare(loader: Loader, a: RunId, b: RunId) -> RunDiff:
    (one, first), (other, second) = _read(loader, a), _read(loader, b)
    said: set[Any] = set()
    differences = list(_between(None, _told(one), _told(other), said))
    for step, pair in enumerate(zip(first, second, strict=False)):
        differences += _between(step, *pair, said)
    differences += _between(None, _outcome(one, first), _outcome(other, second), said)
    names = (
        [call["name"] for step in steps for call in step["calls"]] for steps in (first, second)
    )
    return RunDiff(a, b, tuple(differences), SequenceDiff.of(*names))
