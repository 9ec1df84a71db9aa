"""Checks of what callers give to the readers of a log."""

import os
from reprlib import repr as brief
from typing import Any

from refold.events.errors import InvalidInput


def check_type(name: str, value: object, kind: Any, wanted: str) -> None:
    if not isinstance(value, kind) or isinstance(value, bool):
        raise InvalidInput(f"`{name}` takes {wanted}, not {brief(value)}")


def check_count(name: str, value: object) -> None:
    """A limit or a position, if one is given."""
    if value is not None and not (type(value) is int and 0 <= value < 2**63):
        raise InvalidInput(f"`{name}` is a whole number from 0, not {brief(value)}")


def check_subclass(name: str, value: object, base: type) -> None:
    if not (isinstance(value, type) and issubclass(value, base)):
        raise InvalidInput(f"`{name}` takes a subclass of {base.__name__}, not {brief(value)}")


def check_location(log: object) -> None:
    """For those who open a handle of their own, and so cannot use an open `Log`."""
    check_type("log", log, str | os.PathLike, "a log's path or URL")
