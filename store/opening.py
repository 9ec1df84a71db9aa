"""From a location to the back end that keeps the log there."""

import os
from pathlib import Path

from refold.store.interface import Store
from refold.store.local.store import LocalStore


def open_store(location: str | os.PathLike[str], *, create: bool) -> Store:
    """Open a log. Unless `create` is set, a missing one is an error and nothing is created."""
    return LocalStore(Path(location), create=create)
