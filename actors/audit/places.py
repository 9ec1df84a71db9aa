"""Where a copy or an export may be written."""

import os
from pathlib import Path

from refold.events.errors import InvalidInput
from refold.store.local.directory import DATA, MARKER
from refold.store.opening import Location


def check_outside_logs(target: Location) -> None:
    """A file there could replace one of the log's, and would keep what is later erased."""
    if "://" not in os.fspath(target):
        for folder in Path(target).resolve().parents:
            if (folder / MARKER).is_file() and (folder / DATA).is_file():
                raise InvalidInput(f"{target} is inside the log {folder}: choose another place")
