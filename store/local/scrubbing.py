"""The second half of an erasure: removing from the file what the first removed from the tree."""

import time

from refold.store.interface import StoreError
from refold.store.local import pages
from refold.store.local.directory import DATA
from refold.store.local.environment import Environment
from refold.store.local.tables import Tables

PATIENCE_SECONDS = 60.0
"""How long an erasure waits for those who read the log as it was before."""
_HOLD_SECONDS = 0.1


def scrub(environment: Environment, patience: float) -> None:
    """Finish any erasure that is not finished. A kill at any point leaves it to be done again."""

    def attempt(tables: Tables) -> set[int]:
        state = tables.state()
        if not state.unscrubbed:
            return set()
        # While we hold the write lock, every new reader gets the latest snapshot.
        give_up = time.monotonic() + _HOLD_SECONDS
        while readers := environment.readers_before(tables.txn.id() - 1):
            if time.monotonic() > give_up:
                return readers
            time.sleep(0.001)
        pages.scrub(environment.path / DATA)
        state.unscrubbed = False
        state.epoch += 1
        tables.put_state(state)
        return set()

    deadline = time.monotonic() + patience
    while readers := environment.transact(attempt, write=True):
        if time.monotonic() > deadline:
            raise StoreError(
                f"the erasure is recorded, but its content is still in {environment.path / DATA},"
                f" because process {min(readers)} is reading it: erase again when it has finished"
            )
        time.sleep(5 * _HOLD_SECONDS)
