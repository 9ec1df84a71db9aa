"""Interview, seed, execute, evaluate, evolve: from a vague request to work that is verified."""

from refold.ouroboros.checks import Attempt
from refold.ouroboros.engine import OuroborosEngine, OuroborosProtocol, Waiting
from refold.ouroboros.lineage import Generation, Lineage, OutOfOrder, lineage_of
from refold.ouroboros.loop import Ouroboros
from refold.ouroboros.results import (
    AmbiguityScore,
    EvaluationResult,
    ExecutionResult,
    InterviewResult,
    Phase,
    Question,
    ToolCallRecord,
)
from refold.ouroboros.seed import Criterion, Entity, Seed
from refold.ouroboros.seed_file import load_seed

__all__ = [
    "AmbiguityScore",
    "Attempt",
    "Criterion",
    "Entity",
    "EvaluationResult",
    "ExecutionResult",
    "Generation",
    "InterviewResult",
    "Lineage",
    "Ouroboros",
    "OuroborosEngine",
    "OuroborosProtocol",
    "OutOfOrder",
    "Phase",
    "Question",
    "Seed",
    "ToolCallRecord",
    "Waiting",
    "lineage_of",
    "load_seed",
]
