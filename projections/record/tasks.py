"""Model calls in the record's words: each task, the attempts that it took, and the budget."""

from collections import Counter
from collections.abc import Iterator
from functools import cache
from hashlib import sha256
from itertools import zip_longest

from msgspec import Struct

from refold.events import run as ev
from refold.projections.record import parts
from refold.projections.record.commands import unit_id
from refold.projections.state import RunState
from refold.projections.trace import Attempt, CompactionTrace, StepTrace, Trace

_BOUNDS: dict[ev.ReasonCode, parts.Bound] = {
    "max_iterations": "model_calls",
    "invalid_output": "chain_depth",
    "token_budget": "prompt_tokens",
    "timeout": "wall_clock",
    "cost_budget": "cost",
}
_CUT_OFF = parts.Failed("cut_off", "its process stopped before the reply was recorded")


class Task(Struct, frozen=True):
    record: parts.TaskRecord
    attempts: list[parts.ProviderAttemptRecord]


def tasks_of(trace: Trace) -> list[Task]:
    summaries = [
        (each.steps, _summary(trace.state, each))
        for each in trace.compactions
        if (rule := each.agent.definition.compaction) and rule.strategy == "summarize"
    ]
    tasks = [*summaries, *_steps(trace), *_sub_agents(trace)]
    return [task for _, task in sorted(tasks, key=lambda pair: pair[0])]


def budget_of(state: RunState, tasks: list[Task]) -> parts.BudgetReport:
    return parts.BudgetReport(
        model_calls=sum(task.record.sub_run is None for task in tasks),
        prompt_tokens=state.usage.input_tokens,
        max_depth=max((task.record.depth for task in tasks), default=0),
        exhausted=_BOUNDS.get(state.reason.code) if state.reason else None,
        completion_tokens=state.usage.output_tokens,
        cost=state.cost,
    )


def _split(model: str) -> tuple[str | None, str]:
    provider, colon, name = model.partition(":")
    return (provider, name) if colon else (None, model)


def _latency(started: int, ended: int | None) -> int | None:
    return None if ended is None else (ended - started) // 1000


def _steps(trace: Trace) -> Iterator[tuple[int, Task]]:
    @cache  # a long prompt is hashed once, not once a step
    def hash_of(text: str) -> str:
        return sha256(text.encode()).hexdigest()

    discarded: parts.TaskRecord | None = None
    for step in trace.steps:
        text, declared = step.frame.prompt, step.agent.definition.prompt
        named = declared.name is not None and text == declared.text
        name, version = (declared.name, declared.version) if named else (None, None)
        prompt = parts.PromptRef(name, version, hash_of(text)) if text or named else None
        task = _step(trace.state, step, prompt, discarded)
        discarded = task.record if step.checked and step.checked.problem is not None else None
        yield step.start.step, task


def _step(
    state: RunState,
    step: StepTrace,
    prompt: parts.PromptRef | None,
    repairs: parts.TaskRecord | None,
) -> Task:
    unit, settings = unit_id(step.start.step), step.frame.settings
    task_id = f"{unit}/step"
    if repairs is not None:
        task_id = f"{repairs.task_id.partition('#')[0]}#repair{repairs.depth}"
    attempts: list[parts.ProviderAttemptRecord] = []
    for attempt, following in zip_longest(step.attempts, step.attempts[1:]):
        reply = attempt.outcome if isinstance(attempt.outcome, ev.ModelReplied) else None
        usage, (provider, model) = reply.usage if reply else None, _split(attempt.model)
        attempts.append(
            parts.ProviderAttemptRecord(
                task_id=task_id,
                attempt=len(attempts) + 1,
                purpose="step",
                provider_key=provider,
                model_key=model,
                request_id=reply.request_id if reply else None,
                prompt_version=prompt.version if prompt else None,
                prompt_ref=prompt,
                outcome=_attempt_outcome(attempt, following),
                latency_ms=_latency(attempt.started, attempt.ended) if attempt.outcome else None,
                input_tokens=usage.input_tokens if usage else None,
                output_tokens=usage.output_tokens if usage else None,
                temperature=settings.temperature,
                finish_reasons=(reply.provider_finish or reply.finish,) if reply else (),
            )
        )
    last = attempts[-1]
    record = parts.TaskRecord(
        task_id=task_id,
        unit=unit,
        parent=repairs.task_id if repairs else None,
        depth=repairs.depth + 1 if repairs else 1,
        kind="step",
        prompt_ref=prompt,
        provider_key=last.provider_key,
        model_key=last.model_key,
        params=parts.TaskParams(
            settings.temperature, settings.max_tokens, settings.reasoning_effort
        ),
        input_digest=step.start.request,
        verdict=_verdict(state, step),
        input_tokens=last.input_tokens,
        output_tokens=last.output_tokens,
        latency_ms=_latency(step.attempts[0].started, step.attempts[-1].ended),
    )
    return Task(record, attempts)


def _sub_agents(trace: Trace) -> Iterator[tuple[int, Task]]:
    """Their attempts are in their own records."""
    for step in trace.steps:
        unit, counts = unit_id(step.start.step), Counter[str]()
        for traced in step.calls:
            if traced.child is None:
                continue
            counts[name := traced.call.proposal.name] += 1
            ended, report = trace.reports.get(traced.child, (None, None))
            verdict: parts.TaskVerdict = parts.InProgress()
            if report is not None:
                completed = report.status == "completed"
                verdict = (
                    parts.Accepted() if completed else parts.Failed(report.status, report.text)
                )
            record = parts.TaskRecord(
                task_id=f"{unit}/{name}" + (f"#{counts[name]}" if counts[name] > 1 else ""),
                unit=unit,
                kind="sub_agent",
                provider_key=None,
                model_key=trace.state.children[traced.child].agent,
                verdict=verdict,
                input_tokens=report.usage.input_tokens if report else None,
                output_tokens=report.usage.output_tokens if report else None,
                latency_ms=_latency(traced.started or 0, ended),
                sub_run=traced.child,
            )
            yield step.start.step, Task(record, [])


def _attempt_outcome(attempt: Attempt, following: Attempt | None) -> parts.AttemptOutcome:
    outcome = attempt.outcome
    if outcome is None:
        return parts.InProgress() if attempt.ended is None else _CUT_OFF
    if isinstance(outcome, ev.ModelReplied):
        return parts.Succeeded()
    if attempt.interrupted:
        return parts.Cancelled()
    fell_back = following is not None and following.fallback != attempt.fallback
    return (parts.FellBack if fell_back else parts.Failed)(outcome.code, outcome.message)


def _unanswered(state: RunState) -> parts.Failed | parts.InProgress:
    reason = state.reason
    return parts.InProgress() if reason is None else parts.Failed(reason.code, reason.detail)


def _verdict(state: RunState, step: StepTrace) -> parts.TaskVerdict:
    if (reply := step.reply) is None:
        return _unanswered(state)
    if step.checked is not None and step.checked.problem is not None:
        return parts.Rejected("invalid_output", step.checked.problem)
    reason = state.reason
    if (
        reason
        and reply.step == state.steps - 1
        and reason.code in ("max_tokens", "refusal", "loop")
    ):
        return parts.Rejected(reason.code, reason.detail)
    return parts.Accepted()


def _summary(state: RunState, summary: CompactionTrace) -> Task:
    """Its prompt is refold's own, so it has no reference."""
    unit, outcome = unit_id(summary.steps), summary.outcome
    usage, (provider, model) = outcome and outcome.usage, _split(summary.agent.frame.models[0])
    verdict: parts.TaskVerdict = _unanswered(state) if outcome is None else parts.Accepted()
    if outcome is None and summary.ended is not None:
        verdict = _CUT_OFF
    elif isinstance(outcome, ev.CompactionFailed):
        verdict = parts.Failed("compaction_failed", outcome.error)
    attempt = parts.ProviderAttemptRecord(
        task_id=f"{unit}/summary",
        attempt=1,
        purpose="summary",
        provider_key=provider,
        model_key=model,
        outcome=verdict
        if isinstance(verdict, parts.Failed | parts.InProgress)
        else parts.Succeeded(),
        latency_ms=_latency(summary.started, summary.ended),
        input_tokens=usage.input_tokens if usage else None,
        output_tokens=usage.output_tokens if usage else None,
    )
    record = parts.TaskRecord(
        task_id=attempt.task_id,
        unit=unit,
        kind="summary",
        provider_key=provider,
        model_key=model,
        verdict=verdict,
        input_tokens=attempt.input_tokens,
        output_tokens=attempt.output_tokens,
        latency_ms=attempt.latency_ms,
    )
    return Task(record, [attempt])
