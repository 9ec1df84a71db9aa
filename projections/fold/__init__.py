"""The fold of a run: the one place where events change its state.

Running, recovering, reading and replaying all go through `begin` and `fold`, which use no clock,
no randomness and no user code.
"""

from refold.projections.fold import calls, items, steps  # noqa: F401 (they register handlers)
from refold.projections.fold.common import MAX_CRASHES, Sources, fold, wants_hooks
from refold.projections.fold.lifecycle import begin

__all__ = ["MAX_CRASHES", "Sources", "begin", "fold", "wants_hooks"]
