"""`refold view`."""

import time
from contextlib import suppress

import click

from refold.cli.lookup import find_run, load_agent
from refold.cli.options import account_option, json_option, log_option
from refold.cli.output import json_text
from refold.projections.builtin import BUILTIN_KEYS
from refold.projections.log import open_log


@click.command()
@click.option("--port", type=click.IntRange(0, 65535), default=0, help="By default, a free one.")
@click.option(
    "--agent", "agents", metavar="MODULE:AGENT", multiple=True, help="Read this agent's state keys."
)
@log_option
@account_option
@json_option
def command(
    port: int, agents: tuple[str, ...], location: str, account: str | None, as_json: bool
) -> None:
    """Look at the log in a browser.

    The pages are read-only and served on loopback. Whoever has the printed address can read them.
    """
    from refold.viewer.server import serving

    keys = dict(BUILTIN_KEYS)
    for agent in agents:
        keys |= load_agent(agent).key_types
    with (
        open_log(location, account=account) as log,
        serving(log, keys, find_run, port) as address,
        suppress(KeyboardInterrupt),
    ):
        click.echo(json_text({"url": address}) if as_json else address)
        click.echo("Open this address in a browser. Ctrl-C stops the viewer.", err=True)
        while True:
            time.sleep(3600)
