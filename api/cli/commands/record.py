"""`refold record`: a run's replay record, for an auditor or for a program."""

from collections import defaultdict
from collections.abc import Iterator
from datetime import datetime

import click
from msgspec.structs import asdict

from refold.cli.lookup import find_run
from refold.cli.options import account_option, json_option, log_option
from refold.cli.output import json_text, one_line, print_json
from refold.events.run import CaseRef
from refold.projections.log import open_log
from refold.projections.record import ReplayRecord, parts

Row = tuple[str, str]
LONGEST_RESULT = 300


@click.command()
@click.argument("run")
@click.option(
    "--at",
    type=click.IntRange(min=1),
    metavar="POSITION",
    help="As it stood just after this record of the log.",
)
@log_option
@account_option
@json_option
def command(run: str, at: int | None, location: str, account: str | None, as_json: bool) -> None:
    """Explain a run: what it read, proposed, was allowed and did, and what is unsettled."""
    with open_log(location, account=account) as log:
        record = log.record(find_run(log, run), at=at)
    if as_json:
        derived = {
            "discarded_answers": record.discarded_answers(),
            "pending_reconciliations": record.pending_reconciliations(),
        }
        print_json(asdict(record) | derived)
    else:
        click.echo("\n\n".join(_section(title, list(rows)) for title, rows in _sections(record)))


def _section(title: str, rows: list[Row]) -> str:
    lines = [f"  {label:<11} {one_line(text)}" for label, text in rows] or ["  nothing"]
    return "\n".join([click.style(one_line(title), bold=True), *lines])


def _sections(record: ReplayRecord) -> Iterator[tuple[str, Iterator[Row]]]:
    yield f"Turn {record.turn_id}", _turn(record)
    yield "Read", _read(record)
    about: dict[str | None, list[Row]] = defaultdict(list)
    for decision in record.policy_decisions:
        about[decision.command_ref.command_id].append(("policy", _policy(decision)))
    for each in record.interactions:
        about[each.act] += _interaction(each)
    acts = record.understanding.acts if record.understanding else ()
    for act, done in zip(acts, record.command_outcomes, strict=True):
        yield f"Act {act.id}: {act.operation}", _act(act, done, about[act.id])
    if about[None]:
        yield "Blocked", iter(about[None])
    if record.outbox:
        yield "Outbox", _outbox(record)
    yield "Model calls", _tasks(record)
    yield "Unsettled", _unsettled(record)


def _time(when: datetime) -> str:
    return f"{when:%Y-%m-%d %H:%M:%S} UTC"


def _case(case: CaseRef) -> str:
    return f"{case.workflow} {case.case_id} at revision {case.expected_revision}"


def _turn(record: ReplayRecord) -> Iterator[Row]:
    reason = f" ({record.reason})" if record.reason else ""
    yield "status", f"{record.status}{reason}, phase {record.phase}"
    yield "as of", f"position {record.position}, {_time(record.recorded_at)}"
    facts = {
        "account": record.account_id,
        "thread": record.conversation_id,
        "after turn": record.previous_turn_id,
        "parent": record.parent_turn_id,
        "fork of": record.fork and f"{record.fork.source}, from u{record.fork.step + 1} on",
        "imported": record.imported and "from a transcript: no model or tool ran here",
        "effort": record.effort,
        "versions": ", ".join(f"{v.kind} {v.key} {v.version}" for v in record.workflow_versions),
        "plan": record.plan_hash,
        "gated plan": record.reduction_plan_hash,
    }
    yield from ((label, str(fact)) for label, fact in facts.items() if fact)
    if (budget := record.budget) is not None:
        tokens = f"{budget.prompt_tokens:,} tokens in, {budget.completion_tokens:,} out"
        cost = f", cost {budget.cost:.6g}" if budget.cost else ""
        exhausted = f"; ran out of {budget.exhausted}" if budget.exhausted else ""
        yield "spent", f"{budget.model_calls:,} model calls, {tokens}{cost}{exhausted}"


def _read(record: ReplayRecord) -> Iterator[Row]:
    for prompt in record.prompt_refs:
        name = "unnamed" if prompt.name is None else f"{prompt.name} version {prompt.version}"
        yield "prompt", f"{name}, hash {prompt.hash[:12]}"
    for message in record.input:
        other = (type(part).__name__.lower() for part in message.parts)
        attached = "".join(f" [{kind}]" for kind in other if kind != "text")
        yield message.role, message.text + attached
    yield from (("case", _case(case)) for case in record.loaded_cases)


def _policy(decision: parts.PolicyDecision) -> str:
    reason = decision.reason_key.removeprefix("policy.").replace(".", " and ").replace("_", " ")
    return f"{reason} (risk {decision.policy.risk}, effect {decision.policy.effect})"


def _interaction(each: parts.Interaction) -> Iterator[Row]:
    item = each.item
    label = "in doubt" if item.kind == "unknown_outcome" else item.kind
    about = [item.id, item.reason]
    if item.kind == "approval":
        about.append(json_text(item.arguments) + (f" on {_case(item.case)}" if item.case else ""))
    yield label, "  ".join(filter(None, about))
    if failures := each.reconciler_failures:
        yield "", f"reconciler failures: {len(failures)}, the last: {failures[-1]}"
    if each.closed_at is not None:
        what = each.status if each.by is None else f"{each.choice} by {each.by}"
        yield "", f"{what}, {_time(each.closed_at)}" + (f": {each.content}" if each.content else "")


def _act(act: parts.Act, done: parts.CommandOutcomeRecord, history: list[Row]) -> Iterator[Row]:
    yield "proposed", json_text(act.arguments)
    yield from history
    if done.arguments != act.arguments:
        yield "changed to", json_text(done.arguments)
    outcome = done.outcome
    text = outcome.kind.replace("_", " ")
    if isinstance(outcome, parts.Committed):
        text += f": {one_line(outcome.result, LONGEST_RESULT)}"
    elif isinstance(outcome, parts.Rejected | parts.Failed):
        text += f" ({outcome.code}): {one_line(outcome.reason, LONGEST_RESULT)}"
    yield "outcome", text
    if done.sub_run is not None:
        yield "sub-agent", f"turn {done.sub_run}"
    elif done.attempts:
        yield "key", done.idempotency_key + (f", {done.attempts} attempts" * (done.attempts > 1))
    if done.case_ref is not None:
        revision = outcome.new_revision if isinstance(outcome, parts.Committed) else None
        updates = f", updated by {json_text(done.case_updates)}" if done.case_updates else ""
        yield "case", _case(done.case_ref) + updates + (f", now {revision}" if revision else "")


def _outbox(record: ReplayRecord) -> Iterator[Row]:
    for row in record.outbox:
        yield "message", f"{row.outbox_id} to {row.destination}: {json_text(row.payload)}"
        detail = f": {row.detail}" if row.detail else ""
        yield "", f"{row.status.replace('_', ' ')}, attempts: {row.attempt_count}{detail}"


def _tasks(record: ReplayRecord) -> Iterator[Row]:
    said = {u.id: u.text for u in record.understanding.units} if record.understanding else {}
    setbacks: dict[str, list[Row]] = defaultdict(list)
    for each in record.provider_attempts:
        if isinstance(outcome := each.outcome, parts.Failed | parts.FellBack):
            what = f"{outcome.kind.replace('_', ' ')} ({outcome.code}): {outcome.reason}"
            setbacks[each.task_id].append(("", f"attempt {each.attempt}, {each.model_key}, {what}"))
    for task in record.tasks:
        verdict = task.verdict
        text = f"{task.task_id}, {task.model_key}, {verdict.kind.replace('_', ' ')}"
        if isinstance(verdict, parts.Rejected | parts.Failed):
            text += f" ({verdict.code}): {verdict.reason}"
        yield task.unit, text
        yield from setbacks[task.task_id]
        if task.kind == "step" and said.get(task.unit):
            yield "", f"said: {said[task.unit]}"


def _unsettled(record: ReplayRecord) -> Iterator[Row]:
    if record.status in ("running", "waiting"):
        yield "turn", "has not ended"
    for each in record.interactions:
        if each.status == "active":
            item = each.item
            about = f" {each.act} {item.tool}" if each.act else ""
            yield "waiting", f"{item.id}  {item.kind.replace('_', ' ')}{about}"
    for done in record.command_outcomes:
        if isinstance(done.outcome, parts.InProgress | parts.NotStarted):
            yield done.outcome.kind.replace("_", " "), done.command_ref.command_id
        if done.sub_run is not None:
            yield "see also", f"the record of the sub-agent's turn {done.sub_run}"
    for row in record.outbox:
        if row.status in ("pending", "dispatching"):
            yield row.status, f"{row.outbox_id} to {row.destination}"
