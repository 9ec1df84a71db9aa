"""`refold state`: a run's state keys, now or at a position."""

from collections.abc import Iterator
from typing import Any

import click

from refold.cli.lookup import find_run, load_agent, load_module
from refold.cli.options import account_option, json_option, log_option
from refold.cli.output import json_text, one_line, print_json
from refold.events.errors import InvalidInput
from refold.projections.builtin import BUILTIN_KEYS, read_key
from refold.projections.keys import StateKey
from refold.projections.log import open_log, reader_of


@click.command()
@click.argument("run")
@click.option("--at", type=click.IntRange(0), metavar="N", help="Just after the record at N.")
@click.option("--keys", "modules", metavar="MODULE", multiple=True, help="Add this module's keys.")
@click.option("--agent", metavar="MODULE:AGENT", help="Add this agent's keys.")
@log_option
@account_option
@json_option
def command(
    run: str,
    at: int | None,
    modules: tuple[str, ...],
    agent: str | None,
    location: str,
    account: str | None,
    as_json: bool,
) -> None:
    """Print a run's state keys.

    The built-in keys need no code. N is a position in the log, as `show --events` prints them.
    """
    keys = BUILTIN_KEYS | {key.KEY: key for module in modules for key in _keys_in(module)}
    if agent is not None:
        keys |= load_agent(agent).key_types
    with open_log(location, account=account) as log:
        # One fold serves all keys, and shows them at the same moment.
        state = reader_of(log).state(find_run(log, run), at)
    values = {name: key.encode(read_key(state, key)) for name, key in sorted(keys.items())}
    if as_json:
        print_json(values)
    else:
        width = max(map(len, values))
        for name, value in values.items():
            click.echo(f"{click.style(one_line(name).ljust(width), 'cyan')}  {json_text(value)}")
    if unread := ", ".join(sorted(state.trails.keys() - keys.keys())):
        click.echo(f"Left out, for want of --keys or --agent: {one_line(unread)}", err=True)


def _keys_in(module: str) -> Iterator[type[StateKey[Any, Any]]]:
    found = [
        each
        for each in vars(load_module(module)).values()
        if isinstance(each, type) and issubclass(each, StateKey) and hasattr(each, "KEY")
    ]
    if not found:
        raise InvalidInput(f"{module} has no state keys")
    yield from found
