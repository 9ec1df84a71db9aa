"""Errands: the parts of a decision that need user code or another stream.

Each returns inputs for the run and changes nothing itself, so it can be dropped at any point.
"""

from collections.abc import Awaitable, Callable

from refold.actors.decisions import Errand
from refold.actors.errands import compacting, delegating, effects, judging
from refold.actors.errands.findings import Findings
from refold.actors.scope import RunScope
from refold.projections.state import RunState

ERRANDS: dict[Errand, Callable[[RunScope, RunState], Awaitable[Findings]]] = {
    Errand.HOOKS: judging.run_hooks,
    Errand.REVIEW: judging.review_calls,
    Errand.CHECK_OUTPUT: judging.check_output,
    Errand.HAND_OFF: delegating.hand_off,
    Errand.DELEGATE: delegating.delegate,
    Errand.OPEN_CASE: effects.open_case,
    Errand.COMPACT: compacting.compact,
    Errand.RECONCILE: effects.reconcile,
}


def after_commit(errand: Errand, state: RunState) -> bool:
    """Whether what leads to an errand must be on disk first: it looks at the world, or it tells
    hooks how the run ended."""
    return (
        errand in (Errand.OPEN_CASE, Errand.COMPACT, Errand.RECONCILE) or state.ending is not None
    )
