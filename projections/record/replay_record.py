"""The replay record, and the fold that fills it."""

from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from datetime import datetime
from typing import Self, TypeVar
from uuid import UUID

from msgspec import Struct

from refold.events import run as ev
from refold.events.definitions import Effort
from refold.events.errors import NotFound
from refold.events.ids import RunId
from refold.events.messages import Message, text_of
from refold.events.outbox import DeliveryQueued, delivery_id
from refold.projections.digests import digest
from refold.projections.fold import Sources
from refold.projections.loading import Timeline
from refold.projections.outbox import Delivery, begin_delivery, fold_delivery
from refold.projections.record import commands, parts
from refold.projections.record.tasks import budget_of, tasks_of
from refold.projections.state import Status, moment
from refold.projections.trace import Asked, CallTrace, Trace, trace_of

T = TypeVar("T")


class ReplayRecord(Struct, frozen=True, kw_only=True):
    """What one run read, proposed, was allowed and did, and what is still unsettled."""

    turn_id: RunId
    conversation_id: str | None
    account_id: str | None
    phase: parts.TurnPhase = "received"
    workflow_versions: tuple[parts.WorkflowVersionRecord, ...] = ()
    loaded_cases: tuple[ev.CaseRef, ...] = ()
    understanding: parts.Understanding | None = None
    plan_hash: str | None = None
    act_outcomes: tuple[parts.ActOutcome, ...] = ()
    reduction_plan_hash: str | None = None
    target_resolutions: tuple[parts.TargetResolution, ...] = ()
    policy_decisions: tuple[parts.PolicyDecision, ...] = ()
    command_outcomes: tuple[parts.CommandOutcomeRecord, ...] = ()
    interactions_created: tuple[str, ...] = ()
    event_ids: tuple[UUID, ...] = ()
    response_block_ids: tuple[str, ...] = ()
    outbox_ids: tuple[UUID, ...] = ()
    reconciliation_attempt_ids: tuple[str, ...] = ()
    """Every attempt whose outcome was ever unknown, settled since or not."""
    provider_attempts: tuple[parts.ProviderAttemptRecord, ...] = ()
    prompt_refs: tuple[parts.PromptRef, ...] = ()
    tasks: tuple[parts.TaskRecord, ...] = ()
    budget: parts.BudgetReport | None = None
    effort: Effort = "medium"
    recorded_at: datetime

    # What the ids above stand for, and where the turn stands, so that a record needs no log.
    position: int = 0
    """Of the last record of the log that went into this one."""
    status: Status = "running"
    reason: ev.Reason | None = None
    effects_may_exist: bool = False
    """True from the moment that any command has started."""
    input: tuple[Message, ...] = ()
    previous_turn_id: RunId | None = None
    """The turn whose history this one was given."""
    parent_turn_id: RunId | None = None
    fork: ev.Fork | None = None
    imported: bool = False
    """It re-enacts a transcript that was made elsewhere, so its tools did not run here."""
    interactions: tuple[parts.Interaction, ...] = ()
    outbox: tuple[Delivery, ...] = ()

    @classmethod
    def received(
        cls, turn_id: RunId, conversation_id: str | None, account_id: str | None, now: datetime
    ) -> Self:
        """The record of a turn in which nothing has happened yet."""
        return cls(
            turn_id=turn_id, conversation_id=conversation_id, account_id=account_id, recorded_at=now
        )

    def discarded_answers(self) -> list[parts.DiscardedAnswer]:
        """The answers that a model gave and the run did not take, in order."""
        rounds: Counter[tuple[str, str]] = Counter()
        discarded = []
        for task in self.tasks:
            if isinstance(verdict := task.verdict, parts.Rejected):
                rounds[chain := (task.task_id.partition("/")[0], task.kind)] += 1
                discarded.append(
                    parts.DiscardedAnswer(task.kind, rounds[chain], verdict.code, verdict.reason)
                )
        return discarded

    def pending_reconciliations(self) -> list[str]:
        """The attempts whose outcome is still unknown, as `settle` takes them: commands first."""
        outcomes = (command.outcome for command in self.command_outcomes)
        unknown = [each.attempt_id for each in outcomes if isinstance(each, parts.OutcomeUnknown)]
        settled = {each.item.id for each in self.interactions if each.status != "active"}
        attempts = _distinct([*unknown, *self.reconciliation_attempt_ids])
        return [attempt for attempt in attempts if attempt not in settled]


def record_of(
    run_id: RunId, timeline: Timeline, sources: Sources, read: Callable[[UUID], Timeline]
) -> ReplayRecord:
    """Fold a run's timeline. `read` gives each outbox message's, up to the same position."""
    trace = trace_of(run_id, timeline, sources)
    state, start = trace.state, trace.state.start
    calls = [call for step in trace.steps for call in step.calls]
    acts = tuple(map(commands.act_of, calls))
    units = tuple(
        parts.Unit(commands.unit_id(reply.step), step.agent.definition.name, text_of(reply.parts))
        for step in trace.steps
        if (reply := step.reply)
    )
    gated = [commands.gate_result(call) for call in calls if call.call.verdict]
    tasks = tasks_of(trace)
    sent = [
        _trace_delivery(read(delivery_id(run_id, call.step, call.call.index, number)), call)
        for call in calls
        for number in range(len(call.changes.outbox))
    ]
    asked = [*trace.asked.values(), *(doubt for each in sent for doubt in each.doubts)]
    asked.sort(key=lambda each: each.shown.since)
    first_readings: dict[tuple[str, str], ev.CaseRef] = {}
    for case in trace.cases:
        first_readings.setdefault((case.workflow, case.case_id), case)
    return ReplayRecord(
        turn_id=run_id,
        conversation_id=start.thread,
        account_id=start.account,
        phase=_phase(trace, calls),
        workflow_versions=_distinct(_versions(trace, calls)),
        loaded_cases=tuple(first_readings.values()),
        understanding=parts.Understanding(units, acts) if units else None,
        plan_hash=digest(acts) if units else None,
        act_outcomes=tuple(commands.ACT_OUTCOMES[call.call.verdict] for call in calls),
        reduction_plan_hash=digest({"turn_id": run_id, "acts": gated}) if gated else None,
        target_resolutions=tuple(each for call in calls for each in commands.resolutions(call)),
        policy_decisions=tuple(filter(None, map(commands.policy_decision, calls))),
        command_outcomes=tuple(
            commands.command_outcome(state, *pair) for pair in zip(calls, acts, strict=True)
        ),
        interactions_created=tuple(each.shown.id for each in asked if not _is_doubt(each)),
        event_ids=tuple(each for call in calls for each in commands.case_event_ids(state, call)),
        response_block_ids=tuple(f"{run_id}/{block}" for block in _blocks(trace, calls)),
        outbox_ids=tuple(each.row.outbox_id for each in sent),
        reconciliation_attempt_ids=tuple(each.shown.id for each in asked if _is_doubt(each)),
        provider_attempts=tuple(attempt for task in tasks for attempt in task.attempts),
        prompt_refs=_distinct(filter(None, (task.record.prompt_ref for task in tasks))),
        tasks=tuple(task.record for task in tasks),
        budget=budget_of(state, tasks),
        effort=start.effort,
        recorded_at=moment(max([state.updated_at, *(each.time for each in sent)])),
        position=max([trace.position, *(each.position for each in sent)]),
        status=state.status,
        reason=state.reason,
        effects_may_exist=any(call.attempts for call in calls),
        input=tuple(trace.heard),
        previous_turn_id=state.previous,
        parent_turn_id=start.parent.run_id if start.parent else None,
        fork=start.fork,
        imported=state.origin.definition.imported,
        interactions=tuple(map(commands.interaction, asked)),
        outbox=tuple(each.row for each in sent),
    )


def _distinct(values: Iterable[T]) -> tuple[T, ...]:
    return tuple(dict.fromkeys(values))


def _is_doubt(asked: Asked) -> bool:
    return asked.shown.kind == "unknown_outcome"


class _Sent(Struct):
    """A message of the outbox, the times that its outcome was unknown, and its last record."""

    row: Delivery
    doubts: list[Asked]
    position: int
    """0 while it is only queued, which the run's own record says."""
    time: int


def _trace_delivery(timeline: Timeline, call: CallTrace) -> _Sent:
    row, doubts = None, list[Asked]()
    for record, events in timeline:
        for event in events:
            if isinstance(event, DeliveryQueued):
                row = begin_delivery(event, record.time)
            elif row is not None:
                doubted, row = row.item, fold_delivery(row, event, record.time)
                if doubted == row.item:
                    if isinstance(event, ev.ReconcileFailed):
                        doubts[-1].failures += (event.error,)
                    continue
                if doubted is not None:
                    doubts[-1].closed, doubts[-1].closer = record.time, event
                if row.item is not None:  # after a restore, it takes the place of the last
                    doubts.append(Asked(row.item, call))
    if row is None:
        raise NotFound(f"a message that {commands.act_id(call)} put in the outbox is missing")
    return _Sent(row, doubts, record.position if record.seq > 1 else 0, record.time)


def _versions(trace: Trace, calls: list[CallTrace]) -> Iterator[parts.WorkflowVersionRecord]:
    for agent in (trace.state.origin, *(step.agent for step in trace.steps)):
        yield parts.WorkflowVersionRecord(agent.definition.name, agent.definition.version, "agent")
    for traced in calls:
        if traced.cases and (tool := traced.call.tool) and tool.case:
            yield parts.WorkflowVersionRecord(tool.case.workflow, tool.case.version, "case")


def _left_a_mark(traced: CallTrace) -> bool:
    """Whether a call is known to have changed something, or handed work to a sub-agent."""
    acted = traced.standing == "succeeded" and traced.call.may_have_acted
    return acted or traced.child is not None or bool(traced.changes.case or traced.changes.outbox)


def _phase(trace: Trace, calls: list[CallTrace]) -> parts.TurnPhase:
    state = trace.state
    if state.status == "completed":
        return "delivered"
    if state.finished:  # `failed` promises that nothing was done and nothing is in doubt
        if any(call.standing == "unknown" for call in calls):
            return "executing"
        return "committed" if any(map(_left_a_mark, calls)) else "failed"
    step = next((step for step in reversed(trace.steps) if step.reply), None)
    if step is None:
        return "received"
    if not step.calls:
        return "composed"
    if step.calls[0].call.verdict is None:
        return "interpreted"
    if all(call.ended_as not in (None, "unknown") for call in step.calls):
        return "committed"
    return "executing" if any(call.attempts for call in step.calls) else "reduced"


def _blocks(trace: Trace, calls: list[CallTrace]) -> Iterator[str]:
    """What there is to show the user: receipts, open cards, why the run stopped, its answer."""
    state = trace.state
    for call in calls:
        if call.standing == "succeeded" and _left_a_mark(call):
            yield f"receipt/{commands.act_id(call)}"
    yield from (f"card/{number}" for number in state.items)
    if state.finished and state.reason and state.reason.code != "end_turn":
        yield f"notice/{state.reason.code}"
    if state.status == "completed" and not state.calls:
        yield f"answer/{commands.unit_id(state.steps - 1)}"
