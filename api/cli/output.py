"""Printing. Text that came from a user, a model or a tool stays text: pass it through `safe` or
`one_line`, and give it to rich only as a `Text` or through `console()`, which reads no markup.

rich takes longer to import than most commands take to run, so it is imported on first use.
"""

import os
import sys
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from datetime import datetime
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click
import msgspec

from refold.events.display import UNSAFE
from refold.events.display import safe as safe
from refold.events.messages import Usage
from refold.events.values import plain

if TYPE_CHECKING:
    from rich.console import Console

_STATUS_COLOURS = {"completed": "green", "waiting": "yellow", "aborted": "red", "failed": "red"}
_encode = msgspec.json.Encoder(enc_hook=plain).encode


def one_line(text: str, limit: int | None = None) -> str:
    """Safe text on a single line, cut to `limit` characters."""
    line = safe(text).replace("\n", "\\n").replace("\t", " ")
    return line if limit is None or len(line) <= limit else line[: limit - 1] + "…"


def json_text(value: object) -> str:
    """One line of JSON that is also safe for a terminal. Takes structs, UUIDs and datetimes."""
    return UNSAFE.sub(lambda found: f"\\u{ord(found[0]):04x}", _encode(value).decode())


def print_json(value: object) -> None:
    """One JSON line on stdout, in UTF-8 whatever the locale. A command that follows must flush."""
    sys.stdout.buffer.write(json_text(value).encode() + b"\n")


def console(*, stderr: bool = False) -> "Console":
    """A rich console that takes strings literally."""
    from rich.console import Console

    class Literal(Console):
        def on_broken_pipe(self) -> None:
            raise BrokenPipeError  # rich would exit with 1, which means that a check failed

    return Literal(stderr=stderr, markup=False, emoji=False, highlight=False)


@contextmanager
def progress(label: str) -> Iterator[Callable[[int, int], None]]:
    """A bar on stderr, if that is a terminal. Call what it yields with (done, total)."""
    if not sys.stderr.isatty():
        yield lambda done, total: None
        return
    from rich.progress import Progress

    with Progress(console=console(stderr=True), transient=True, redirect_stdout=False) as bar:
        task = bar.add_task(label, total=None)
        yield lambda done, total: bar.update(task, completed=done, total=total)


def counted(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'' if number == 1 else 's'}"


def write_file(path: Path, pieces: Iterable[bytes]) -> None:
    """Write what came from the log to a file that, like the log, only its owner can read."""
    with open(path, "wb", opener=lambda name, flags: os.open(name, flags, 0o600)) as file:
        file.writelines(pieces)


def fields(value: msgspec.Struct) -> dict[str, Any]:
    """Every field. A struct's own JSON leaves out those that have their default."""
    return msgspec.structs.asdict(value)


def local_time(when: datetime) -> str:
    return when.astimezone().isoformat(" ", "seconds")[:19]


def styled_status(status: str) -> str:
    """For `click.echo`, which drops the colour where there is no terminal."""
    colour = _STATUS_COLOURS.get(status.strip())
    return click.style(status, colour) if colour else status


def spending(steps: int, usage: Usage, cost: float) -> str:
    tokens = f", {usage.input_tokens:,} tokens in, {usage.output_tokens:,} out"
    money = f", cost {cost:.4g}" if cost else ""
    return counted(steps, "step") + (tokens if usage.total_tokens else "") + money
