"""Logging through structlog to the standard logger `refold`, silent until the host sets that up.

It tells what happened to which run and step. Content stays in the event log.
"""

import logging
from collections.abc import Sequence
from functools import cache
from typing import Any

from refold.events import run as ev
from refold.events.ids import RunId, StepId
from refold.projections.state import RunState

_logger = logging.getLogger("refold")
_logger.addHandler(logging.NullHandler())

_LEVELS: dict[type[ev.Event], int] = {
    **dict.fromkeys((ev.RunStarted, ev.RunResumed, ev.RunWaiting, ev.RunFinished), logging.INFO),
    **dict.fromkeys(
        (ev.ModelFailed, ev.OutcomeUnknown, ev.RunBlocked, ev.ReconcileFailed, ev.CompactionFailed),
        logging.WARNING,
    ),
}


@cache
def _structured() -> Any:
    import structlog  # slow to import, and most processes never get here

    return structlog.wrap_logger(
        _logger,
        processors=[structlog.stdlib.render_to_log_kwargs],
        wrapper_class=structlog.stdlib.BoundLogger,
        context_class=dict,
    ).bind()


def _heard(level: int) -> bool:
    return _logger.isEnabledFor(level) and (
        len(_logger.handlers) > 1 or bool(logging.root.handlers)
    )


def _ids(run_id: RunId | None, steps: int) -> dict[str, str]:
    ids = {} if run_id is None else {"run_id": str(run_id)}
    return ids | {"step_id": str(StepId.of(run_id, steps - 1))} if run_id and steps else ids


def log_events(state: RunState, events: Sequence[ev.Event]) -> None:
    if not _heard(logging.WARNING):
        return
    steps = state.steps - any(type(event) is ev.StepStarted for event in events)
    for event in events:
        steps += type(event) is ev.StepStarted
        if _logger.isEnabledFor(level := _LEVELS.get(type(event), logging.DEBUG)):
            _structured().log(level, event.tag, agent=state.start.agent, **_ids(state.id, steps))


def log_failure(
    what: str, error: BaseException, run_id: RunId | None = None, steps: int = 0
) -> None:
    if _heard(logging.ERROR):
        _structured().error(what, exc_info=error, **_ids(run_id, steps))
