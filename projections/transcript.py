"""A run's own messages, read without working out the rest of its state.

Most runs hold nothing but replies and results, which need no state. Whatever else may add a
message, an event that this module does not know included, is left to the fold.
"""

from collections.abc import Iterator
from itertools import chain

from refold.events import run as ev
from refold.events.ids import RunId
from refold.events.messages import Message, ToolCall
from refold.projections.entries import reply_message, result_message
from refold.projections.fold import Sources
from refold.projections.loading import Timeline, fold_run, unfold
from refold.projections.state import RunState

_SILENT = frozenset(
    (
        *(ev.StepStarted, ev.StepRetried, ev.CallsReviewed, ev.CallsGated, ev.ToolStarted),
        *(ev.ToolDoubted, ev.KeyConflict, ev.CaseQueued, ev.CaseGranted, ev.CaseOpened),
        *(ev.ApprovalRequested, ev.ApprovalExpired, ev.QuestionAsked, ev.OutcomeUnknown),
        *(ev.HooksRan, ev.CompactionStarted, ev.Compacted, ev.CompactionFailed),
        *(ev.RunResumed, ev.RunPaused, ev.RunWaiting, ev.RunEnding, ev.RunFinished),
    )
)


def transcript_of(run_id: RunId, timeline: Timeline, sources: Sources) -> list[Message]:
    """The same as `fold_run(...).messages`."""
    events = chain.from_iterable([events for _, events in timeline])
    # How a run begins depends on its thread and on forks, so the fold reads up to its turn.
    for (_, _, state), _ in zip(unfold(run_id, timeline, sources), events, strict=True):
        if state.has_turn:
            if _skim(state, events, sources):
                return state.messages
            break
    return fold_run(run_id, timeline, sources).messages


def _skim(state: RunState, events: Iterator[ev.Event], sources: Sources) -> bool:
    """Add the events' messages to the state's, unless one of them needs the fold."""
    say, tools = state.messages.append, state.agent.tools
    unanswered: list[ToolCall] = []
    for event in events:
        if type(event) in _SILENT:
            continue
        if type(event) is ev.ModelReplied:
            say(reply_message(event))
            unanswered = [part for part in event.parts[::-1] if type(part) is ToolCall]
        elif type(event) is ev.ToolFinished:
            call = unanswered.pop()
            say(result_message(call, tools.get(call.name), event.content, event.is_error))
        elif type(event) is ev.ToolAnswered:
            say(result_message(unanswered.pop(), None, event.content, is_error=True))
        elif type(event) is ev.HandedOff:
            tools = sources.definition(event.definition).tools
        elif not _is_silent(event):
            return False
    return True


def _is_silent(event: ev.Event) -> bool:
    match event:
        case ev.ModelFailed(partial="") | ev.OutputChecked(problem=None):
            return True
        case ev.Decided(choice="approve" | "reject" | "answer" | "retry"):
            return True
    return False
