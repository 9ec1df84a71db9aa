"""What a call does outside its run's stream, for those who do it and those who account for it."""

from refold.events.ids import RunId, derive
from refold.events.run import Decided, ToolFinished


def idempotency_key(run_id: RunId, step: int, call: int) -> str:
    return str(derive("call", run_id, step, call))


def revises_case(result: ToolFinished | Decided) -> bool:
    """Whether a result gives its call's case a new revision.

    An effect that was settled afterwards does, even if nobody says what it changed, so that
    approvals which were given without knowing of it are asked for again.
    """
    settled = isinstance(result, Decided) and result.choice == "result"
    return settled or bool(result.changes and result.changes.case)
