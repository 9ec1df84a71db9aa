"""The interview, and the seed that comes of it: what models are asked, and what is kept of it."""

import json
import re
from contextlib import suppress
from pathlib import PurePath
from typing import cast, get_args

from msgspec import Struct
from msgspec.structs import replace

from refold import InvalidInput
from refold.ouroboros.lineage import Forced, Lineage, Stopped
from refold.ouroboros.results import AmbiguityScore, InterviewResult, Kind, Option, Question
from refold.ouroboros.seed import MAX_CRITERIA, Criterion, Entity, Seed, split_command

MAX_QUESTIONS = 3
REPEATED = 0.7
_GENERIC = Question("q1", "What exactly should be done, and how would you tell that it is done?")
_YES_NO = (Option("yes", "Yes"), Option("no", "No"))
_SHELLS = {"sh", "bash", "dash", "zsh", "ksh", "fish", "csh", "tcsh", "pwsh", "powershell", "cmd"}

INTERVIEWER = """\
You find out what a user wants before any work starts. You are given their request and the \
dialogue so far, as JSON. Never offer a solution.
If the request is only conversation, set is_task to false and reply in chat_response.
Otherwise rate from 0 to 1 how clear these are: goal_clarity (what is wanted), constraint_clarity \
(the limits), success_criteria (how to tell that it is done) and, if a context is given, \
context_clarity (how the work fits what exists). 0.8 means that work could start without guessing.
Ask up to three pointed questions about what is least clear, in the user's language, and none that \
was answered already. A question's kind is free_text, yes_no, single_choice or multi_choice."""

SEED_WRITER = """\
You turn a request and its interview, given as JSON, into a specification. Keep every name, number \
and path that the user gave, and add no scope. Write few acceptance criteria, which together cover \
the whole request, each stating one thing that can be checked.
Where a criterion calls for files, name them in its description and in expected_artifacts, as \
relative paths. Where a program could check it, give that in verify_command (one program with its \
arguments and no shell, which exits with 0 only if the criterion is met); otherwise leave it \
empty. Keep commands out of all descriptions, since the worker must not see them. Set answer_only \
only if the worker's final answer is itself the work, such as a text that was asked for."""


class OptionDraft(Struct):
    value: str = ""
    label: str = ""
    description: str = ""


class QuestionDraft(Struct):
    id: str = ""
    text: str = ""
    kind: str = "free_text"
    options: list[OptionDraft] = []


class InterviewReply(Struct):
    is_task: bool
    chat_response: str = ""
    goal_clarity: float = 0.5
    constraint_clarity: float = 0.5
    success_criteria: float = 0.5
    context_clarity: float = 0.5
    complexity: str = "complex"
    questions: list[QuestionDraft | str] = []


class CriterionDraft(Struct):
    description: str
    expected_artifacts: list[str] = []
    verify_command: str = ""
    answer_only: bool = False


class EntityDraft(Struct):
    name: str
    entity_type: str = ""
    description: str = ""


class SeedReply(Struct):
    goal: str
    acceptance_criteria: list[CriterionDraft]
    constraints: list[str] = []
    ontology: list[EntityDraft] = []

    def __post_init__(self) -> None:
        count = sum(bool(each.description.strip()) for each in self.acceptance_criteria)
        if not self.goal.strip() or not 0 < count <= MAX_CRITERIA // 2:
            raise ValueError(f"give a goal, and 1 to {MAX_CRITERIA // 2} acceptance criteria")


def words(text: str) -> list[str]:
    return re.findall(r"\w+", text.casefold())


def as_brief(document: dict[str, object]) -> str:
    """JSON, in which no text can pass for anything but a value. Empty fields are left out."""
    return json.dumps({k: v for k, v in document.items() if v}, ensure_ascii=False, indent=1)


def dialogue_brief(lineage: Lineage) -> str:
    return as_brief(
        {
            "request": lineage.request,
            "context": lineage.terms.context,
            "dialogue": [{"asked": e.agent, "answered": e.user} for e in lineage.dialogue],
        }
    )


def read_interview(lineage: Lineage, reply: InterviewReply | None) -> InterviewResult:
    result = InterviewResult(lineage.request, conversation_history=lineage.dialogue)
    if reply is None:
        score = AmbiguityScore(0.4, 0.3, 0.2)
        return replace(
            result, ambiguity=score, structured=(_GENERIC,), answers=("",), degraded=True
        )
    if not reply.is_task and not lineage.interviews:  # a terse answer does not unmake a task
        return replace(result, is_task=False, chat_response=reply.chat_response, complexity="n/a")
    score = AmbiguityScore(
        reply.goal_clarity,
        reply.constraint_clarity,
        reply.success_criteria,
        reply.context_clarity if lineage.terms.context else None,
    )
    questions = () if score.is_ready else _questions(reply.questions) or (_GENERIC,)
    return replace(
        result,
        ambiguity=score,
        structured=questions,
        answers=("",) * len(questions),
        complexity="simple" if reply.complexity == "simple" else "complex",
    )


def _questions(drafts: list[QuestionDraft | str]) -> tuple[Question, ...]:
    """Those that have an id and a text. If none has, all texts as plain questions."""
    whole = [d for d in drafts if isinstance(d, QuestionDraft) and d.id and d.text.strip()]
    if whole:
        return tuple(map(_question, whole[:MAX_QUESTIONS]))
    texts = [text for d in drafts if (text := (d if isinstance(d, str) else d.text).strip())]
    return tuple(Question(f"q{n}", text) for n, text in enumerate(texts[:MAX_QUESTIONS], 1))


def _question(draft: QuestionDraft) -> Question:
    options = tuple(
        Option(each.value, each.label, each.description)
        for each in draft.options
        if each.value and each.label
    )
    if draft.kind == "yes_no":
        options = options or _YES_NO
    if draft.kind == "free_text" or draft.kind not in get_args(Kind) or not options:
        return Question(draft.id, draft.text)
    return Question(draft.id, draft.text, cast(Kind, draft.kind), options)


def after_interview(lineage: Lineage) -> Stopped | Forced | None:
    """What happens instead of asking, if the request is not ready and asking is of no use."""
    *earlier, last = lineage.interviews
    if not last.is_task:
        return Stopped("chat", last.chat_response)
    asked = {tuple(words(text)) for result in earlier for text in result.questions}
    again = sum(tuple(words(text)) in asked for text in last.questions)
    if len(earlier) >= lineage.terms.max_rounds:
        why = "the rounds of questions are spent"
    elif again >= REPEATED * len(last.questions):
        why = "the questions repeat"
    else:
        return None
    if lineage.terms.force:
        return Forced()
    detail = f"ambiguity is still {last.ambiguity.ambiguity:.2f}, and {why}"
    return Stopped("degraded" if last.degraded else "ambiguous", detail)


def read_seed(lineage: Lineage, reply: SeedReply) -> Seed:
    said = "\n".join([lineage.request, *(each.user for each in lineage.dialogue)])
    drafts = [each for each in reply.acceptance_criteria if each.description.strip()]
    commands = {line for each in drafts if (line := each.verify_command.strip())}

    def public(text: str) -> str:
        """Without the commands, but for single words and what the user has said openly."""
        for line in sorted(commands, key=lambda line: (-len(line), line)):
            if " " in line and line not in said:
                text = text.replace(line, "its check")
        return text

    shown = "\n".join([said, public(reply.goal), *(public(d.description) for d in drafts)])
    criteria = [_criterion(each, public(each.description), shown) for each in drafts]
    return Seed(
        public(reply.goal),
        (*criteria, *lineage.terms.criteria),
        tuple(public(each) for each in reply.constraints if each.strip()),
        tuple(Entity(e.name, e.entity_type, public(e.description)) for e in reply.ontology),
        original_request=lineage.request,
        workspace_context=lineage.terms.context,
    )


def _criterion(draft: CriterionDraft, description: str, shown: str) -> Criterion:
    """With those of a model's checks that are allowed. Without them it is still judged."""
    answer_only = draft.answer_only and not draft.expected_artifacts
    criterion = Criterion(description, answer_only=answer_only, proposed=True)
    for path in dict.fromkeys(draft.expected_artifacts):
        if path in shown:  # or the worker could not know of it
            with suppress(InvalidInput):
                paths = (*criterion.expected_artifacts, path)
                criterion = replace(criterion, expected_artifacts=paths)
    with suppress(InvalidInput):
        command = split_command(draft.verify_command)
        if command and not _SHELLS & {PurePath(part).name for part in command}:
            criterion = replace(criterion, verify_command=command)
    return criterion
