"""Each stage as the calls that it makes, and the event that their results amount to."""

from collections.abc import Sequence
from datetime import UTC, datetime
from typing import Any
from uuid import UUID

import msgspec
from msgspec import Struct
from msgspec.structs import replace

from refold import Log
from refold.ouroboros import checks, evaluation, evidence, evolution, interview
from refold.ouroboros import lineage as ev
from refold.ouroboros.lineage import BUDGETS, Event, Lineage
from refold.ouroboros.results import ExecutionResult, Finding, Opinion, Question
from refold.ouroboros.seed import Seed


class Call(Struct, frozen=True):
    tool: str
    arguments: dict[str, Any]


class Result(Struct, frozen=True):
    call: Call
    status: str
    text: str
    run_id: UUID | None = None
    reply: Any = None
    """A sub-agent's answer as its type, if it gave a usable one."""
    reason: str = ""
    """Why a sub-agent's run ended."""


def due(lineage: Lineage) -> Event | None:
    """What follows from the lineage alone, with nobody asked."""
    match lineage.awaiting:
        case "answers":
            return interview.after_interview(lineage)
        case "judge" | "vote":
            result = evaluation.evaluate(lineage)
            return None if result is None else ev.Evaluated(result)
        case "evolve":
            return evolution.after_evaluation(lineage)
    return None


def calls_of(lineage: Lineage, voters: Sequence[str]) -> list[Call]:
    def asking(brief: str, *agents: str) -> list[Call]:
        return [Call(agent, {"prompt": brief}) for agent in agents]

    match lineage.awaiting:
        case "interview":
            return asking(interview.dialogue_brief(lineage), "interviewer")
        case "answers":
            return [*map(_asking_user, lineage.interviews[-1].structured)]
        case "seed":
            return asking(interview.dialogue_brief(lineage), "seed_writer")
        case "execute":
            return asking(evolution.worker_brief(lineage), "worker")
        case "check":
            return _checks(lineage)
        case "judge":
            return asking(evidence.judge_brief(lineage), "judge")
        case "vote":
            return asking(evidence.judge_brief(lineage), *voters)
        case "evolve":
            return asking(evolution.evolver_brief(lineage), "evolver")
    return []


def _asking_user(question: Question) -> Call:
    """The options are in the text, since a person may well want none of them, or several."""
    lines = [
        f"{number}. {option.label}" + (f": {option.description}" if option.description else "")
        for number, option in enumerate(question.options, 1)
    ]
    several = ["(any number of these)"] * (question.kind == "multi_choice")
    return Call("ask", {"question": "\n".join([question.text, *lines, *several])})


def _checks(lineage: Lineage) -> list[Call]:
    latest = lineage.generations[-1]
    refused = {key for each in lineage.generations for key in each.refused_commands}
    undecided = all(finding.passed for finding in latest.findings)
    calls = []
    for criterion in latest.seed.acceptance_criteria:
        key, command = criterion.semantic_ac_key, criterion.verify_command
        if criterion.check:
            calls.append(Call("run_check", {"key": key}))
        if command and not criterion.proposed:
            calls.append(Call("run_command", {"key": key}))
        elif command and undecided and key not in refused:  # a person is not asked in vain
            shown = {"key": key, "command": command, "folder": lineage.terms.folder}
            calls.append(Call("run_proposed_command", shown))
    return calls


def event_of(lineage: Lineage, results: list[Result], log: Log) -> Event:
    stage, folder = lineage.awaiting, lineage.terms.folder
    if stage == "answers":
        pairs = zip(lineage.interviews[-1].structured, results, strict=True)
        return ev.Answered(tuple(_answer(question, result) for question, result in pairs))
    if stage == "prepare":
        return ev.Prepared(checks.stamps(lineage.generations[-1].seed, folder))
    if stage == "check":
        return _checked(results)
    if stage == "execute" and (run_id := results[0].run_id):
        work = ExecutionResult.of(log, run_id)
        return checks.inspect_work(lineage.generations[-1], work, folder)
    for result in results:
        if result.run_id is None or result.reason.startswith(BUDGETS):
            return ev.Stopped("budget" if result.run_id else "failed", result.reason or result.text)
    if stage in ("judge", "vote"):
        opinions = tuple(_opinion(lineage, result) for result in results)
        return ev.Judged(opinions[0]) if stage == "judge" else ev.Voted(opinions)
    return _from_reply(lineage, results[0])


def _from_reply(lineage: Lineage, result: Result) -> Event:
    if result.reason.startswith("model_error"):
        return ev.Stopped("failed", result.reason)
    if lineage.awaiting == "interview":
        return ev.Interviewed(interview.read_interview(lineage, result.reply))
    if lineage.awaiting == "evolve":
        return evolution.read_evolution(lineage, result.reply)
    if result.reply is None:  # there would be nothing to hold the work to
        return ev.Stopped("degraded", f"the model wrote no usable seed ({result.reason})")
    return ev.Seeded(interview.read_seed(lineage, result.reply))


def stamped(event: Event) -> Event:
    """The event, with the time on any seed that it brings."""
    if isinstance(event, ev.Began | ev.Seeded | ev.Evolved) and isinstance(event.seed, Seed):
        return replace(event, seed=replace(event.seed, created_at=datetime.now(UTC)))
    return event


def _answer(question: Question, result: Result) -> str:
    """What was typed, with options' numbers or values written out as their labels."""
    text = result.text.strip() if result.status == "succeeded" else ""
    labels = {str(number): option.label for number, option in enumerate(question.options, 1)}
    # What was shown comes last, and so wins: an option may be labelled with a number.
    labels = {option.value: option.label for option in question.options} | labels
    labels |= {option.label: option.label for option in question.options}
    chosen = text.replace(",", " ").split()
    if chosen and all(each in labels for each in chosen):
        return ", ".join(labels[each] for each in chosen)
    return text


def _checked(results: list[Result]) -> ev.Checked:
    findings, refused = [], []
    for result in results:
        key = result.call.arguments["key"]
        if result.status == "refused" and result.call.tool == "run_proposed_command":
            refused.append(key)
            continue
        try:
            findings.append(replace(msgspec.json.decode(result.text, type=Finding), key=key))
        except msgspec.DecodeError:  # it raised, timed out or was settled by hand
            findings.append(Finding(key, False, checks.FAILED, result.text))
    return ev.Checked(tuple(findings), tuple(refused))


def _opinion(lineage: Lineage, result: Result) -> Opinion:
    if result.reply is None:
        return Opinion(result.call.tool, result.run_id, unusable=result.reason)
    return evidence.read_opinion(lineage, result.call.tool, result.run_id, result.reply)
