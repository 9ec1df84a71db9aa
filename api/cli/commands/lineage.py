"""`refold lineage`: a loop's interview, seeds and verdicts."""

import shlex
from collections.abc import Iterator

import click

from refold.cli.lookup import find_run, short
from refold.cli.options import account_option, json_option, log_option
from refold.cli.output import fields, one_line, print_json
from refold.events.errors import InvalidInput
from refold.events.ids import RunId
from refold.ouroboros import Criterion, Generation, Lineage, lineage_of
from refold.projections.log import open_log

_MARKS = {True: click.style("pass", "green"), False: click.style("FAIL", "red"), None: "  ? "}
_DETAIL_LINES = 8


@click.command()
@click.argument("run")
@log_option
@account_option
@json_option
def command(run: str, location: str, account: str | None, as_json: bool) -> None:
    """Show how a loop of `refold spec` went, generation by generation."""
    with open_log(location, account=account) as log:
        run_id = find_run(log, run)
        lineage = lineage_of(log, run_id)
    if lineage is None:
        raise InvalidInput(f"run {short(run_id)} is no Ouroboros loop")
    if as_json:
        print_lineage(run_id, lineage)
    else:
        click.echo("\n".join([*story(lineage), standing(lineage)]))


def print_lineage(run_id: RunId, lineage: Lineage) -> None:
    best = lineage.best and lineage.best.seed.generation
    print_json({"run_id": run_id, "passed": lineage.passed, "best": best} | fields(lineage))


def story(lineage: Lineage) -> Iterator[str]:
    """As a loop goes on, lines are only ever added at the end."""
    if lineage.request:
        yield f"request: {one_line(lineage.request, 500)}"
    for number, result in enumerate(lineage.interviews, 1):
        if result.is_task:
            degraded = " (degraded: no usable reply)" if result.degraded else ""
            yield f"interview {number}: ambiguity {result.ambiguity.ambiguity:.2f}{degraded}"
        for question, answer in zip(result.questions, result.answers, strict=False):
            if answer:
                yield f"  {one_line(question)} → {one_line(answer)}"
    known: tuple[Criterion, ...] = ()
    for generation in lineage.generations:
        yield from _seed_lines(generation, known)
        yield from _result_lines(generation)
        known = generation.seed.acceptance_criteria


def standing(lineage: Lineage) -> str:
    if lineage.passed:
        return click.style("verified", "green") + f" in generation {len(lineage.generations) - 1}"
    if lineage.stop is None:
        return f"under way: {lineage.phase.value if lineage.phase else 'interview'} is due"
    best = f"; the best is generation {lineage.best.seed.generation}" if lineage.best else ""
    why = f"{lineage.stop.replace('_', ' ')}: {one_line(lineage.detail, 500)}"
    return f"{click.style('not verified', 'red')} ({why}){best}"


def _seed_lines(generation: Generation, known: tuple[Criterion, ...]) -> Iterator[str]:
    seed = generation.seed
    yield click.style(f"generation {seed.generation}", bold=True) + f": seed {short(seed.id)}"
    if (evolution := generation.evolution) is None:
        yield f"  goal: {one_line(seed.goal)}"
        yield from (f"  constraint: {one_line(each)}" for each in seed.constraints)
    else:
        advice = "degraded: no usable reply" if evolution.degraded else evolution.advice
        yield f"  {evolution.diagnosis}: {one_line(advice, 500)}"
        if evolution.pattern:
            persona = f", so as the {evolution.persona}" if evolution.persona else ""
            yield f"  {evolution.pattern.replace('_', ' ')}{persona}"
        yield from (f"  regressed: {one_line(each.ac_text)}" for each in evolution.regressions)
    for each in seed.acceptance_criteria:
        if each not in known:
            checks = [*each.expected_artifacts, shlex.join(each.verify_command), each.check]
            hidden = "; ".join(filter(None, [*checks, each.output_assertion]))
            line = f"{each.semantic_ac_key}: {each.description}" + (f" [{hidden}]" * bool(hidden))
            yield f"  {one_line(line)}"


def _result_lines(generation: Generation) -> Iterator[str]:
    if (work := generation.execution) and work.run_id:
        calls = ", ".join(dict.fromkeys(call.tool for call in work.tool_calls)) or "no tools"
        yield f"  worked in run {short(work.run_id)}, with {one_line(calls, 200)}"
    if (evaluation := generation.evaluation) is None:
        return
    for verdict in evaluation.verdicts:
        checked = verdict.met and generation.seed.criterion(verdict.key).is_checked
        grounds = "by its check" if checked else verdict.stage
        line = f"{verdict.key} ({'undecided' if verdict.met is None else grounds}) {verdict.reason}"
        yield f"  {_MARKS[verdict.met]} {one_line(line.strip(), 300)}"
    for finding in generation.findings:
        if not finding.passed and finding.detail:
            first, *printed = finding.detail.splitlines()
            for line in (first, *printed[-_DETAIL_LINES:]):
                yield click.style(f"       {one_line(line, 300)}", dim=True)
    yield from (
        f"  {one_line(key)}: its command was refused" for key in generation.refused_commands
    )
    if evaluation.reused_from is not None:
        yield f"  the same work as in generation {evaluation.reused_from}, so not judged again"
    elif evaluation.triggers:
        yield f"  put to the vote: {', '.join(evaluation.triggers)}"
    for vote in generation.votes:
        said = vote.unusable or ("approves" if vote.approves else "objects")
        yield f"    {vote.role}: {one_line(said, 200)}"
        for each in vote.verdicts:
            if not each.met:
                yield f"      {one_line(f'{each.key}: {each.reason}', 300)}"
    yield from (f"  {one_line(note, 300)}" for note in evaluation.notes)
    yield f"  score {evaluation.score:.2f}" + (" (degraded)" if evaluation.degraded else "")
