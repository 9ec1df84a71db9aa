"""Folding the two ways in which a run comes to have a twin: a fork, and a restored backup.

Either way the twin may have done what this run is about to do, so the run becomes cautious.
"""

from msgspec.structs import replace

from refold.events import run as ev
from refold.events.errors import InvalidInput
from refold.events.messages import Content, Message
from refold.projections.fold.common import Sources, change_call, on, relist, stir
from refold.projections.state import RunState

WARNINGS: dict[ev.Caution, str] = {
    "fork": "this is a fork, so the call may repeat an effect of the run that it was forked from",
    "restore": "the log was restored from a backup, so this call may already have happened",
}
_SHARED = (
    "messages",
    "history",
    "trails",
    "forbid",
    "errors",
    "repairs",
    "recent",
    "boundaries",
    "compacted_at",
)
"""What a fork takes over. Its spending, deadline, approvals and sub-agents are its own."""


def branch(state: RunState, fork: ev.Fork, sources: Sources) -> None:
    state.agent, state.steps = sources.definition(fork.definition), fork.step
    state.prepared = True  # the source's hooks have shaped this step's request already
    state.caution = state.caution or (None if fork.repeat else "fork")
    if (source := sources.prefix(fork.source, fork.step)) is not None:
        for name in _SHARED:
            setattr(state, name, getattr(source, name))
        for call, content in fork.results:
            _replace_result(source, call, content)
        if (earlier := source.variant) is not None:
            prompt = earlier.prompt if fork.prompt is None else fork.prompt
            fork = replace(fork, prompt=prompt, model=fork.model or earlier.model)
    if fork.prompt is not None or fork.model is not None:
        state.variant = fork
    if fork.prompt is not None:
        state.prompts = ()


def _replace_result(source: RunState, call: int, content: Content) -> None:
    history, old = source.history, source.calls[call].result
    for messages in (history.tail, source.messages):
        places = (n for n, m in enumerate(messages) if m.role == "tool" and m.parts[0] is old)
        if (place := next(places, None)) is None or old is None:
            raise InvalidInput(f"compaction dropped the result of call {call} before that step")
        new = replace(old, content=content, is_error=False)
        messages[place] = Message("tool", (new,), pinned=messages[place].pinned)
    history.rehash()


@on(ev.LogRestored)
def _restored(state: RunState, event: ev.LogRestored, sources: Sources) -> None:
    state.caution, warning = "restore", WARNINGS["restore"]
    if state.ending is not None:
        # Nothing more can run, but whoever settles a doubt should know what the log may lack.
        state.items = {
            number: replace(item, shown=replace(item.shown, reason=_warned(item.shown.reason)))
            for number, item in state.items.items()
        }
        relist(state)
        return
    for call in state.calls[state.answered :]:
        change_call(state, call.index, cleared=False)
        if call.acts and call.status == "running":
            change_call(state, call.index, status="doubted", note=warning)
        elif call.acts and call.status in ("doubted", "unknown"):
            change_call(state, call.index, status="doubted", note=_warned(call.note))
    # What was asked without the warning is asked again, with it and under another id.
    for number, item in state.items.items():
        if item.call is None or not state.calls[item.call].acts or item.shown.kind == "question":
            continue
        if item.shown.kind == "approval":
            change_call(state, item.call, status="unapproved")
        state.items = {n: kept for n, kept in state.items.items() if n != number}
        stir(state)
    relist(state)


def _warned(reason: str) -> str:
    warning = WARNINGS["restore"]
    return reason if reason.startswith(warning) else f"{warning}; {reason}"
