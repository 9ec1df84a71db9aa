"""The `refold` command. It finds its subcommands in `commands/`, and imports the one it needs."""

import importlib
import io
import os
import pkgutil
import sys
from typing import Any

import click

from refold.cli import commands
from refold.cli.errors import reported


def _modules() -> dict[str, str]:
    found = (module.name for module in pkgutil.iter_modules(commands.__path__))
    return {name.rstrip("_"): f"{commands.__name__}.{name}" for name in found}


class _Commands(click.Group):
    def list_commands(self, ctx: click.Context) -> list[str]:
        return sorted(_modules())

    def get_command(self, ctx: click.Context, cmd_name: str) -> click.Command | None:
        module = _modules().get(cmd_name)
        return None if module is None else importlib.import_module(module).command

    def invoke(self, ctx: click.Context) -> Any:
        if isinstance(sys.stdout, io.TextIOWrapper):
            sys.stdout.reconfigure(errors="backslashreplace")
        if os.environ.get("NO_COLOR"):
            ctx.color = False
        with reported():
            return super().invoke(ctx)


@click.group(cls=_Commands, context_settings={"help_option_names": ["-h", "--help"]})
@click.version_option(package_name="refold")
def main() -> None:
    """Run agents, and read, check and decide on what their log holds.

    Start with `refold demo`. Exit status: 0 fine, 1 a check failed, 2 bad usage or input.
    """
