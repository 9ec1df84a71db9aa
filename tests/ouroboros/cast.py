"""A scripted model for every role of the loop, and a worker with real file tools."""

import json
import sys
from pathlib import Path

from refold import Agent, tool
from refold.ouroboros import Criterion, Ouroboros, Seed, lineage_of
from refold.ouroboros.evidence import JUDGE
from refold.ouroboros.evolution import EVOLVER
from refold.ouroboros.interview import INTERVIEWER, SEED_WRITER
from refold.testing import FunctionModel
from tests.support import calling

CLEAR = {"is_task": True, "goal_clarity": 0.8, "constraint_clarity": 0.8, "success_criteria": 0.8}
COLOURS = [{"value": "r", "label": "Red"}, {"value": "b", "label": "Blue"}]
QUESTION = {"id": "c", "text": "Which colour?", "kind": "single_choice", "options": COLOURS}
VAGUE = {"is_task": True, "questions": [QUESTION]}
SCRIPT = "import sys; t = open('out.txt').read(); print('wanted zebra-42'); sys.exit(t != 'right')"
CHECKED = Criterion(
    "out.txt holds the word",
    expected_artifacts=["out.txt"],
    verify_command=[sys.executable, "-S", "-c", SCRIPT],
    output_assertion="zebra-42",
)
SEED = Seed("Write the word", [CHECKED])
JUDGED = Seed("Write the word", ["out.txt holds the word", "The word is spelled well"])


def verdicts(brief, met=lambda text: "reference code" not in text, **more):
    """By default a lenient judge, who passes all but the control and cites every exhibit."""
    cited = [*brief["exhibits"]]
    given = [
        {"number": c["number"], "reason": "seen", "evidence": cited, "met": met(c["description"])}
        for c in brief["criteria"]
    ]
    return {"verdicts": given, "compliant": True, "score": 0.95} | more


def model(note=lambda role, request: None, **replies):
    """Each reply is a function of the role's brief."""
    replies = {
        "interviewer": lambda brief: CLEAR if "dialogue" in brief else VAGUE,
        "seed_writer": lambda brief: {
            "goal": "Write the word",
            "acceptance_criteria": [{"description": "out.txt holds the word"}],
        },
        "judge": verdicts,
        "voter": replies.get("judge", verdicts),
        "evolver": lambda brief: {"diagnosis": "execution", "advice": " ".join(brief["failures"])},
    } | replies
    prompts = {
        "interviewer": INTERVIEWER,
        "seed_writer": SEED_WRITER,
        "voter": JUDGE + "\nYou are",
        "judge": JUDGE,
        "evolver": EVOLVER,
    }

    def answer(request):
        role = next(role for role, prompt in prompts.items() if prompt in request.prompt)
        note(role, request)
        reply = replies[role](json.loads(request.messages[0].text))
        return reply if isinstance(reply, str) else json.dumps(reply)

    return FunctionModel(answer)


def worker(folder, first="wrong", later="right", answer="Done.", note=lambda role, request: None):
    """Writes one text in generation 0 and another after it. For None, it only answers."""

    @tool(effect="idempotent")
    def write(path: str, text: str):
        Path(folder, path).write_text(text)
        return "written"

    def work(request):
        note("worker", request)
        text = later if "last attempt" in request.messages[0].text else first
        if request.iteration or text is None:
            return answer
        return calling("write", path="out.txt", text=text)

    return Agent("worker", FunctionModel(work), tools=[write])


def play(rt, folder, request, thinker=None, works=None, **options):
    works = works or worker(folder)
    loop = Ouroboros(thinker or model(), works, folder, **options)
    return lineage_of(rt.log, loop.start(rt, request).wait().run_id)
