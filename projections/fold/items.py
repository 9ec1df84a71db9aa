"""Folding what a run asks of people, and what they decide."""

from typing import Any

from msgspec.structs import replace

from refold.events import run as ev
from refold.events.messages import text_of
from refold.projections.fold.branching import WARNINGS
from refold.projections.fold.common import (
    Sources,
    answer,
    change_call,
    leave_case,
    on,
    relist,
    rest_later_calls,
    stir,
    write_keys,
)
from refold.projections.state import Item, PendingItem, RunState, arguments_of, moment

MAX_RECONCILES = 20
"""With delays that double from a second to an hour, a reconciler is asked for about 8 hours."""


def next_reconcile(earlier_failures: int, time: int) -> int | None:
    if earlier_failures + 1 >= MAX_RECONCILES:
        return None
    return time + min(1 << earlier_failures, 3600) * 1_000_000


def _open(state: RunState, index: int | None, due: int | None = None, **shown: Any) -> None:
    if index is not None:
        call = state.calls[index]
        shown |= {
            "tool": call.proposal.name,
            "arguments": arguments_of(call.arguments),
            "case": call.case,
        }
    state.items_opened += 1
    item = PendingItem(
        id=f"{state.id}:{state.items_opened}",
        run_id=state.id,
        since=moment(state.updated_at),
        account=state.start.account,
        **shown,
    )
    state.items = {**state.items, state.items_opened: Item(item, index, due=due)}
    relist(state)


def _close(state: RunState, number: int) -> Item:
    item = state.items[number]
    state.items = {other: kept for other, kept in state.items.items() if other != number}
    return item


@on(ev.ApprovalRequested)
def _approval_requested(state: RunState, event: ev.ApprovalRequested, sources: Sources) -> None:
    change_call(state, event.call, status="suspended")
    expires = None if event.expires is None else moment(event.expires)
    call = state.calls[event.call]
    warning = WARNINGS[state.caution] if state.caution and call.acts else ""
    reason = "; ".join(filter(None, (warning, call.note)))
    _open(state, event.call, event.expires, kind="approval", expires=expires, reason=reason)


@on(ev.ApprovalExpired)
def _approval_expired(state: RunState, event: ev.ApprovalExpired, sources: Sources) -> None:
    if (index := _close(state, event.item).call) is not None:
        change_call(state, index, status="refused", note="Tool not run: its approval expired")
    relist(state)


@on(ev.QuestionAsked)
def _question_asked(state: RunState, event: ev.QuestionAsked, sources: Sources) -> None:
    change_call(state, event.call, status="suspended", unstarted=event.attempt)
    rest_later_calls(state)
    leave_case(state)
    state.crashes = 0
    _open(state, event.call, kind="question", reason=event.question, options=event.options)


@on(ev.OutcomeUnknown)
def _outcome_unknown(state: RunState, event: ev.OutcomeUnknown, sources: Sources) -> None:
    call = state.calls[event.call]
    change_call(state, event.call, status="unknown")
    rest_later_calls(state)
    due = state.updated_at if call.tool is not None and call.tool.reconciled else None
    _open(state, event.call, due, kind="unknown_outcome", reason=call.note)


@on(ev.ReconcileFailed)
def _reconcile_failed(state: RunState, event: ev.ReconcileFailed, sources: Sources) -> None:
    item = state.items[event.item]
    due = next_reconcile(item.reconciles, state.updated_at)
    item = replace(item, reconciles=item.reconciles + 1, due=due)
    state.items = {**state.items, event.item: item}
    state.driven = not state.finished


@on(ev.CodeMissing)
def _code_missing(state: RunState, event: ev.CodeMissing, sources: Sources) -> None:
    state.missing = event
    if event.call is not None:
        attempt = state.calls[event.call].attempt
        change_call(state, event.call, status="ready", unstarted=attempt)
        rest_later_calls(state)


@on(ev.RunBlocked)
def _blocked(state: RunState, event: ev.RunBlocked, sources: Sources) -> None:
    state.blocked = True
    _open(state, None, kind="blocked", reason=event.reason)


def _unblock(state: RunState, event: ev.Decided) -> None:
    state.blocked = False
    if event.choice == "retry":
        state.crashes, state.missing = 0, None
    else:
        state.stop = ev.RunEnding("failed", ev.Reason("abandoned", text_of(event.content)))


def _decide_call(state: RunState, index: int, shown: PendingItem, event: ev.Decided) -> None:
    call, text = state.calls[index], text_of(event.content)
    if event.choice in ("approve", "retry"):
        change_call(state, index, cleared=True)
    match event.choice:
        case "approve":
            arguments = text or call.arguments
            change_call(state, index, status="ready", approval=event, arguments=arguments, note="")
        case "reject":
            note = f"Tool not run: rejected by {event.by}" + (f": {text}" if text else "")
            change_call(state, index, status="refused", note=note)
        case "answer":
            answers = (*call.answers, (shown.reason, shown.options, text))
            change_call(state, index, status="ready", answers=answers)
        case "retry":
            change_call(state, index, status="ready", doubts=0, unstarted=call.attempt)
        case "result" | "error":
            leave_case(state)
            if call.status == "unknown":  # else the run has ended, and history has its answer
                if event.changes is not None:
                    write_keys(state, event.changes.updates)
                answer(state, event.content, event.choice == "error")


@on(ev.Decided)
def _decided(state: RunState, event: ev.Decided, sources: Sources) -> None:
    item = _close(state, event.item)
    state.decisions[event.item] = event
    if item.call is None:
        _unblock(state, event)
    else:
        _decide_call(state, item.call, item.shown, event)
    state.driven &= not state.finished
    stir(state)
    relist(state)
