"""`refold anchor`."""

from typing import BinaryIO

import click

from refold import audit
from refold.actors.audit.signing import MAX_ANCHOR_BYTES
from refold.cli.options import json_option, log_option
from refold.cli.output import progress


@click.command()
@click.option("--key", type=click.File("rb"), help="An Ed25519 private key (PEM) to sign it with.")
@log_option
@json_option
def command(key: BinaryIO | None, location: str, as_json: bool) -> None:
    """Print a line of JSON that pins the log as it is now.

    Keep it where the log's writers cannot reach, and give it to `refold verify --anchor` later.
    """
    private = key.read(MAX_ANCHOR_BYTES) if key else None
    with progress("hashing") as report:
        line = audit.anchor(location, key=private, progress=report)
    click.echo(line)
