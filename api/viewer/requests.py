"""Every request of a run, each told by what it adds, since in full they grow with its square."""

from collections.abc import Iterator, Sequence
from typing import Any

from msgspec import Struct

from refold.events.messages import Message
from refold.events.requests import Request
from refold.events.run import StepStarted
from refold.projections.loading import unfold
from refold.projections.log import reader_of
from refold.projections.state import Frame
from refold.viewer.reading import Run, shared_start
from refold.viewer.rendering import compact


class Addition(Struct, frozen=True):
    start: StepStarted
    parts: dict[str, Any]
    """The parts of its frame that no earlier request had."""
    repeats: dict[str, int]
    """Its other parts, each with the first step that had it."""
    kept: int
    """How many messages of history it shares with the request before, from the first on."""
    messages: Sequence[Message]


def parts_of(frame: Frame | Request) -> dict[str, Any]:
    """All that a request has but its history."""
    parts = {
        "prompt": frame.prompt,
        "tools": frame.tools,
        "settings": frame.settings,
        "output schema": frame.output_schema,
    }
    if isinstance(frame, Frame):
        parts |= {"context before": frame.before, "context after": frame.after}
    return {name: part for name, part in parts.items() if part}


def additions(run: Run) -> Iterator[Addition]:
    first_in: dict[tuple[str, str], int] = {}
    frame, sources = None, dict[str, int]()
    history, told = None, list[Message]()
    for _, event, state in unfold(run.id, run.timeline, reader_of(run.log).loader):
        if type(event) is not StepStarted or state.step is None:
            continue
        parts = parts_of(state.step.frame)
        if state.step.frame is not frame:
            frame = state.step.frame
            sources = {
                name: first_in.setdefault((name, compact(part)), event.step)
                for name, part in parts.items()
            }
        head, tail = state.history.head, state.history.tail
        if history is not None and history[0] is head and history[1] is tail:
            kept, new = len(told), tail[len(told) - len(head) :]
        else:
            now = [*head, *tail]
            kept = shared_start(told, now)
            new = now[kept:]
        history, told[kept:] = (head, tail), new
        fresh = {name: part for name, part in parts.items() if sources[name] == event.step}
        repeats = {name: step for name, step in sources.items() if step != event.step}
        yield Addition(event, fresh, repeats, kept, new)
