"""A suite runs trials and yields figures. The first line of its docstring is its help."""

from bench.suites import alone, beside, postgres
from bench.suites.beside import Skipped

SUITES = {
    suite.__name__: suite
    for suite in (
        beside.throughput,
        beside.audit,
        beside.conversations,
        beside.busy,
        alone.length,
        alone.hooks,
        alone.waiting,
        alone.decision,
        alone.shapes,
        postgres.postgres,
    )
}
__all__ = ["SUITES", "Skipped"]
