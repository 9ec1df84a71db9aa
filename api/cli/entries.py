"""Events, a line each."""

import re

import click

from refold.cli.lookup import short
from refold.cli.output import fields, json_text, local_time, one_line
from refold.projections.log import Entry

_DIGEST = re.compile(r'(="[0-9a-f]{8})[0-9a-f]{56}(?=")')


def entry_line(entry: Entry, limit: int | None) -> str:
    """For people. `limit` is the most characters of the event's fields to show."""
    event = entry.event
    facts = " ".join(
        f"{name}={json_text(value)}"
        for name, value in fields(event).items()
        if value not in (None, "", ()) and value is not False
    )
    if limit is not None:
        facts = _DIGEST.sub(r"\1…", facts)
    place = f"{entry.position:>6}  {local_time(entry.time)}  {short(entry.stream)}"
    return f"{place}  {click.style(event.tag, bold=True)}  {one_line(facts, limit)}".rstrip()
