"""What commits in other streams together with a run's events, so that neither exists alone."""

from msgspec import Struct
from msgspec.structs import replace

from refold.events import codec
from refold.events import run as ev
from refold.events.ids import RunId
from refold.events.outbox import DeliveryQueued
from refold.events.shared import CaseChanged, TurnEnded, TurnQueued
from refold.projections.effects import revises_case
from refold.projections.outbox import begin_delivery, delivery_rows
from refold.projections.state import RunState
from refold.projections.turns import (
    Queue,
    case_queue_stream,
    case_stream,
    read_queue,
    thread_stream,
    turn_rows,
)
from refold.store.interface import ANY, Append, Store


class Leaving(Struct, frozen=True):
    """A run gives up its place in a queue. Whoever is next is told `notice`."""

    stream: bytes
    ended: TurnEnded
    notice: ev.Input


def note(run_id: RunId, agent: str, event: ev.Input, time: int) -> Append:
    """Leave an event for another run, wherever its stream stands, and wake it."""
    return Append(run_id.bytes, ANY, time, codec.encode([event]), wake=(agent, time))


def _turn(queue: Queue, event: TurnQueued | TurnEnded, time: int) -> Append:
    rows = turn_rows(queue.stream, queue.seq + 1, event)
    return Append(queue.stream, queue.seq, time, codec.encode([event]), rows)


def join_queue(queue: Queue, state: RunState, time: int) -> Append:
    return _turn(queue, TurnQueued(state.id, state.start.agent), time)


def leave_queue(store: Store, leaving: Leaving, time: int) -> list[Append]:
    """Blocks. If another run joins or leaves before this commits, the commit is refused."""
    queue = read_queue(store, leaving.stream)
    if queue.seq < leaving.ended.ticket:  # it joins in this very commit, so nobody is behind it
        queue = replace(queue, seq=leaving.ended.ticket, next=None)
    appends = [_turn(queue, leaving.ended, time)]
    if leaving.ended.taken and queue.next is not None:
        appends.append(note(queue.next.run_id, queue.next.agent, leaving.notice, time))
    return appends


def leaving_thread(state: RunState) -> Leaving | None:
    start = state.start
    if start.thread is None or start.ticket is None:
        return None
    ended = TurnEnded(start.ticket, state.id, state.has_turn)
    return Leaving(thread_stream(start.account, start.thread), ended, ev.TurnBegan(state.id))


def leaving_case(state: RunState, turn: ev.CaseQueued, granted: bool) -> Leaving:
    stream = case_queue_stream(state.start.account, turn.workflow, turn.case_id)
    return Leaving(stream, TurnEnded(turn.ticket, state.id, granted), ev.CaseGranted())


def cancel_children(state: RunState, time: int) -> list[Append]:
    cancel = ev.CancelRequested("its parent ended")
    return [note(child, state.children[child].agent, cancel, time) for child in state.live_children]


def report_to_parent(state: RunState, parent: ev.Parent, status: ev.Outcome, time: int) -> Append:
    text = state.text or ""
    if status != "completed":
        text = f"sub-agent {status} ({state.reason})" + (f": {text}" if text else "")
    finished = ev.ChildFinished(state.id, status, text, state.usage, state.cost)
    return note(parent.run_id, parent.agent, finished, time)


def effects(state: RunState, event: ev.ToolFinished | ev.Decided, time: int) -> list[Append]:
    """What a call's result commits beside itself. `state` is as it was before the result."""
    index = event.call if isinstance(event, ev.ToolFinished) else state.items[event.item].call
    if index is None:
        return []
    case, changes = state.calls[index].case, event.changes or ev.Changes()
    account, place = state.start.account, (state.id, state.steps - 1, index)
    appends = [
        _enqueue(DeliveryQueued(*place, number, each.destination, each.payload, account), time)
        for number, each in enumerate(changes.outbox)
    ]
    if case is not None and revises_case(event):
        changed = CaseChanged(case.workflow, case.case_id, changes.case, *place, account)
        stream = case_stream(account, case.workflow, case.case_id)
        appends.append(Append(stream, case.expected_revision, time, codec.encode([changed])))
    return appends


def _enqueue(queued: DeliveryQueued, time: int) -> Append:
    row = begin_delivery(queued, time)
    body = codec.encode([queued])
    return Append(row.outbox_id.bytes, 0, time, body, delivery_rows(row), wake=row.wake)
