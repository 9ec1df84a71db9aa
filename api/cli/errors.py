"""The one place where an error becomes a line on stderr and an exit status."""

import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress

import click

from refold.cli.output import one_line
from refold.events.errors import RefoldError
from refold.events.values import describe
from refold.store.interface import DamagedLog

CHECK_FAILED, BAD_INPUT, INTERRUPTED, PIPE_CLOSED = 1, 2, 130, 141


class CheckFailed(RefoldError):
    """Raise this to exit with status 1. Without a message, nothing more is printed."""


@contextmanager
def reported() -> Iterator[None]:
    """Commands raise, and this reports. `REFOLD_TRACEBACK=1` lets errors through instead."""
    try:
        try:
            yield
        finally:
            sys.stdout.flush()
    except BrokenPipeError:
        with suppress(OSError):  # or the interpreter complains when it flushes at exit
            os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        sys.exit(PIPE_CLOSED)
    except (KeyboardInterrupt, click.Abort):
        sys.exit(INTERRUPTED)
    except click.exceptions.Exit:
        raise
    except Exception as error:
        if os.environ.get("REFOLD_TRACEBACK"):
            raise
        if str(error) or not isinstance(error, CheckFailed):
            click.echo(f"refold: {one_line(_message(error))}", err=True)
        sys.exit(CHECK_FAILED if isinstance(error, CheckFailed | DamagedLog) else BAD_INPUT)


def _message(error: Exception) -> str:
    if isinstance(error, click.ClickException):
        context = error.ctx if isinstance(error, click.UsageError) else None
        hint = f". See `{context.command_path} --help`." if context else ""
        return describe(Exception(error.format_message())).rstrip(".") + hint
    if isinstance(error, RefoldError | OSError):
        return describe(error)
    return f"{type(error).__name__}: {describe(error)} (REFOLD_TRACEBACK=1 shows where)"
