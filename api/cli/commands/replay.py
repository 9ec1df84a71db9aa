"""`refold replay`."""

import json
from contextlib import suppress
from typing import BinaryIO

import click
from msgspec.structs import asdict, replace

from refold import audit
from refold.actors.audit.bundles import MAX_BUNDLE_BYTES
from refold.agents.agent import Agent
from refold.cli.errors import CheckFailed
from refold.cli.lookup import find_run, load_agent
from refold.cli.options import account_option, json_option, log_option
from refold.cli.output import json_text, one_line, print_json, progress, safe
from refold.events.errors import NotFound
from refold.events.ids import RunId
from refold.projections.log import Log, open_log, reader_of


@click.command()
@click.argument("run", required=False)
@click.option("--all", "everything", is_flag=True, help="Every run, or every run of --agent.")
@click.option("--bundle", type=click.File("rb"), help="The run of a bundle, with no log.")
@click.option("--agent", "target", metavar="MODULE:AGENT", help="Replay under today's code.")
@click.option("--step", type=int, help="Print this step's request. Steps count from 0.")
@log_option
@account_option
@json_option
def command(
    run: str | None,
    everything: bool,
    bundle: BinaryIO | None,
    target: str | None,
    step: int | None,
    location: str,
    account: str | None,
    as_json: bool,
) -> None:
    """Derive a RUN's decisions and requests again, and name the first that comes out otherwise.

    No model or tool is called.
    """
    if (run is not None) + everything + (bundle is not None) != 1:
        raise click.UsageError("Give one of RUN, --all and --bundle.")
    if step is not None and (run is None or target):
        raise click.UsageError("--step goes with a RUN, and shows what was recorded: no --agent.")
    agent = load_agent(target) if target else None
    if bundle is not None:
        return _report(audit.replay(bundle.read(MAX_BUNDLE_BYTES + 1), agent=agent), as_json)
    with open_log(location, account=account) as log:
        if run is None:
            return _replay_all(log, agent, as_json)
        replay = audit.replay(log, _find_even_if_erased(log, run, account), agent=agent)
        if step is None or replay.status != "same":
            return _report(replay, as_json)
        request = log.request(replay.run_id, step)
    if as_json:
        return print_json(request)
    return click.echo(
        safe(json.dumps(json.loads(json_text(request)), indent=2, ensure_ascii=False))
    )


def _find_even_if_erased(log: Log, name: str, account: str | None) -> RunId:
    try:
        return find_run(log, name)
    except NotFound:
        streams, digits = [RunId.of(name, account).bytes], name.replace("-", "").lower()
        with suppress(ValueError):
            following = reader_of(log).store.heads(bytes.fromhex(digits.ljust(32, "0")), 1)
            streams += (head.stream for head in following if head.stream.hex().startswith(digits))
        for stream in streams:
            if reader_of(log).was_erased(stream):
                return RunId(bytes=stream)
        raise


def _show(replay: audit.Replay, as_json: bool) -> None:
    if as_json:
        print_json(replay)
    elif (found := replay.divergence) is not None:
        shown = {name: one_line(getattr(found, name)) for name in ("field", "recorded", "replayed")}
        click.echo(replace(found, **shown))
    else:
        click.echo(one_line(str(replay)))


def _report(replay: audit.Replay, as_json: bool) -> None:
    _show(replay, as_json)
    if not replay.ok:
        raise CheckFailed


def _replay_all(log: Log, agent: Agent | None, as_json: bool) -> None:
    with progress("replaying") as report:
        replays = audit.replay_all(log, agent=agent, progress=report)
    for replay in replays.failures:
        _show(replay, as_json)
    if as_json:
        print_json(
            {"ok": replays.ok} | {k: v for k, v in asdict(replays).items() if k != "failures"}
        )
    else:
        outcome = f"{replays.failed:,} FAILED" if replays.failed else "no divergence"
        erased = f"; {replays.erased:,} streams were erased" if replays.erased else ""
        click.echo(f"replayed {replays.runs:,} runs, {replays.steps:,} steps: {outcome}{erased}")
    if not replays.ok:
        raise CheckFailed
