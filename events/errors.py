"""The root of every error that refold raises on purpose."""


class RefoldError(Exception):
    """Something that refold refused or could not do. The message names the cause."""


class InvalidInput(RefoldError, ValueError):
    """A value was refused. Nothing was written."""


class NotFound(RefoldError, LookupError):
    """There is no such run or item, or it belongs to another account."""


class AlreadyDecided(RefoldError):
    """The log already holds something that contradicts this request."""


class RuntimeClosed(RefoldError):
    """The runtime is not open. Unfinished runs go on when the log is next opened."""


class MissingExtra(RefoldError, ImportError):
    """A feature needs a package that is not installed."""

    def __init__(self, extra: str) -> None:
        super().__init__(f"this needs refold's {extra!r} extra: install refold[{extra}]")
