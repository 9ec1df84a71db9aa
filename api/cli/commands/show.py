"""`refold show`: one run, to read."""

import sys
from collections.abc import Iterator
from importlib import import_module

import click
from msgspec.structs import replace

from refold.cli.entries import entry_line
from refold.cli.items import item_lines, items_of
from refold.cli.lookup import find_run, own_state
from refold.cli.options import account_option, json_option, log_option
from refold.cli.output import (
    fields,
    local_time,
    one_line,
    print_json,
    safe,
    spending,
    styled_status,
)
from refold.events.ids import RunId
from refold.events.messages import File, Image, Message, Part, Reasoning, Text, ToolCall, ToolResult
from refold.projections.loading import fold_run, timeline_of
from refold.projections.log import Log, open_log, reader_of
from refold.projections.state import RunSummary

MARGIN = 11
_COLOURS = {"user": "cyan", "assistant": "green", "error": "red"}


@click.command()
@click.argument("run")
@click.option("--events", is_flag=True, help="Print its events, and not its transcript.")
@click.option("--html", is_flag=True, help="Print a page that needs no server.")
@log_option
@account_option
@json_option
def command(
    run: str, events: bool, html: bool, location: str, account: str | None, as_json: bool
) -> None:
    """Show a run's transcript, status and pending items."""
    if html and (events or as_json):
        raise click.UsageError("--html goes with neither --events nor --json.")
    with open_log(location, account=account) as log:
        run_id = find_run(log, run)
        if html:
            page = import_module("refold.viewer.page").standalone_page(log, run_id)
            sys.stdout.buffer.write(page.encode())
            _check(log, run_id)
        elif not events:
            _show(log, run_id, as_json)
        elif as_json:
            for entry in log.events(run_id):
                print_json(entry)
        else:
            click.echo("\n".join(entry_line(entry, None) for entry in log.events(run_id)))


def _check(log: Log, run_id: RunId) -> None:
    """The page shows what it can of a damaged run, so the exit status has to tell."""
    loader = reader_of(log).loader
    fold_run(run_id, timeline_of(loader.checked(run_id.bytes)), loader)


def _show(log: Log, run_id: RunId, as_json: bool) -> None:
    state = own_state(log, run_id)
    # The index is not rewritten at every step, so a run under way is ahead of it.
    run = replace(log.run(run_id), steps=state.steps, usage=state.usage, cost=state.cost)
    items = items_of(log, state)
    if as_json:
        more = {"messages": state.messages, "pending": [fields(item) for item in items]}
        print_json(fields(run) | {"usage": fields(run.usage)} | more)
        return
    sections = (
        _heading(run),
        [line for message in state.messages for line in _message_lines(message)],
        [line for item in items for line in item_lines(item)],
    )
    click.echo("\n\n".join("\n".join(lines) for lines in sections if lines))


def _heading(run: RunSummary) -> list[str]:
    facts = {
        "run": f"{run.run_id}{' (imported)' if run.imported else ''}",
        "agent": run.agent,
        "account": run.account,
        "thread": run.thread,
        "parent": run.parent and str(run.parent),
        "started": local_time(run.started_at),
        "used": spending(run.steps, run.usage, run.cost),
    }
    lines = [name.ljust(MARGIN) + one_line(fact) for name, fact in facts.items() if fact]
    reason = f" ({one_line(run.reason)})" if run.reason else ""
    return [*lines, "status".ljust(MARGIN) + styled_status(run.status) + reason]


def _message_lines(message: Message) -> Iterator[str]:
    """Only labels stand in the margin, so that no text can pass for another speaker's."""
    for part in message.parts:
        label, text = _labelled(part, message.role)
        if text is not None:
            body = safe(text).replace("\n", "\n" + " " * MARGIN)
            yield click.style(label.ljust(MARGIN), _COLOURS.get(label, "magenta")) + body
    if message.incomplete:
        yield " " * MARGIN + "[interrupted]"


def _labelled(part: Part, role: str) -> tuple[str, str | None]:
    match part:
        case Text(text):
            return role, text
        case Reasoning(text) if text:
            return "thinking", text
        case ToolCall(name=name, arguments=arguments):
            return "call", f"{name} {arguments}"
        case ToolResult(name=name, content=content):
            if not isinstance(content, str):
                content = "\n".join(filter(None, (_labelled(each, role)[1] for each in content)))
            return "error" if part.is_error else "result", f"{name}: {content}"
        case Image(url) | File(url):
            return role, f"[{type(part).__name__.lower()} {one_line(url, 80)}]"
    return role, None
