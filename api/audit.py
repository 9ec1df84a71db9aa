"""Audit a log: verify, anchor, replay, compare, export, erase, back up and copy.

Each function takes an open `Log` or its location, and works while other processes write. Each has
an awaitable twin whose name starts with `a`. `progress` is told how much is done, and of how much.
"""

import asyncio
from collections.abc import Coroutine, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager, nullcontext
from datetime import datetime
from typing import Any, TypeVar

from msgspec import UNSET, UnsetType

from refold.actors.audit import bundles
from refold.actors.audit.bundles import BundleVerdict
from refold.actors.audit.comparing import RunDiff, compare
from refold.actors.audit.erasing import Before, Eraser, Erasure, OfAccount, OfRun, OfThread, Wanted
from refold.actors.audit.findings import Divergence, Replay, Replays
from refold.actors.audit.places import check_outside_logs
from refold.actors.audit.rehearsal import Today, rehearse, rehearse_log
from refold.actors.audit.replaying import Chain, replay_log, replay_run
from refold.actors.audit.signing import BadSignature, load_key, read_anchor, write_anchor
from refold.actors.inputs import check_name
from refold.agents.agent import Agent
from refold.events.errors import InvalidInput
from refold.events.ids import RunId
from refold.projections.arguments import check_type
from refold.projections.loading import Loader, Streams
from refold.projections.log import Log, RunName, open_log, reader_of
from refold.projections.reader import Reader
from refold.projections.state import micros
from refold.projections.threads import awaitable, in_thread
from refold.store import anchors, copying
from refold.store.interface import DamagedLog
from refold.store.opening import Location
from refold.store.paging import Progress
from refold.store.verify import Verdict
from refold.store.verify import verify as verify_store

__all__ = [
    "BundleVerdict",
    "Divergence",
    "Erasure",
    "Replay",
    "Replays",
    "RunDiff",
    "Verdict",
    "aanchor",
    "abackup",
    "acopy",
    "adiff",
    "aerase",
    "aexport_bundle",
    "anchor",
    "areplay",
    "areplay_all",
    "averify",
    "averify_bundle",
    "backup",
    "copy",
    "diff",
    "erase",
    "export_bundle",
    "replay",
    "replay_all",
    "verify",
    "verify_bundle",
]

_T = TypeVar("_T")
_ERASE_TAKES = "erase takes one of a thread, a run, a time and an account"


def verify(
    log: Log | Location,
    *,
    anchor: bytes | str | None = None,
    key: bytes | None = None,
    progress: Progress | None = None,
) -> Verdict:
    """Check every record, that the log extends an anchor, and the anchor against a public key."""
    try:
        trusted = read_anchor(anchor, key)
    except BadSignature as error:
        return Verdict(False, 0, 0, problem=str(error))
    with _opened(log, whole="verify") as reader:
        return verify_store(reader.store, progress, anchor=trusted)


def anchor(
    log: Log | Location, *, key: bytes | None = None, progress: Progress | None = None
) -> str:
    """A line of JSON that pins the log as it is now. Keep it where the log's writers cannot."""
    signer = None if key is None else load_key(key, private=True)
    with _opened(log, whole="an anchor") as reader:
        return write_anchor(anchors.anchor(reader.store, progress), signer)


def replay(
    source: Log | Location | bytes,
    run_id: RunName | None = None,
    *,
    agent: Agent | None = None,
    deps: Any = None,
) -> Replay:
    """Derive a run's decisions and requests again, from a log or from the bytes of a bundle.

    Given an agent, do that under today's code, sub-agents included. Its hooks get `deps`.
    """
    if agent is None:
        return _replay(source, run_id)
    return _block(_rehearse(source, run_id, agent, deps))


async def areplay(
    source: Log | Location | bytes,
    run_id: RunName | None = None,
    *,
    agent: Agent | None = None,
    deps: Any = None,
) -> Replay:
    if agent is None:
        return await in_thread(_replay, source, run_id)
    return await _rehearse(source, run_id, agent, deps)


def _replay(source: Log | Location | bytes, run_id: RunName | None) -> Replay:
    with _run_in(source, run_id, children=False) as (loader, known):
        return replay_run(Chain(loader), known)


async def _rehearse(
    source: Log | Location | bytes, run_id: RunName | None, agent: Agent, deps: Any
) -> Replay:
    with ExitStack() as stack:
        finding = _run_in(source, run_id, children=True)
        loader, known = await in_thread(stack.enter_context, finding)
        return await rehearse(Today(Chain(loader), agent, deps), known)


def replay_all(
    log: Log | Location,
    *,
    agent: Agent | None = None,
    deps: Any = None,
    progress: Progress | None = None,
) -> Replays:
    """Replay every run or, under today's code, every run of an agent and of its family."""
    if agent is None:
        return _replay_all(log, progress)
    return _block(_rehearse_all(log, agent, deps, progress))


async def areplay_all(
    log: Log | Location,
    *,
    agent: Agent | None = None,
    deps: Any = None,
    progress: Progress | None = None,
) -> Replays:
    if agent is None:
        return await in_thread(_replay_all, log, progress)
    return await _rehearse_all(log, agent, deps, progress)


def _replay_all(log: Log | Location, progress: Progress | None) -> Replays:
    with _opened(log, whole="replaying every run") as reader:
        return replay_log(Loader(reader.store), progress)


async def _rehearse_all(
    log: Log | Location, agent: Agent, deps: Any, progress: Progress | None
) -> Replays:
    with ExitStack() as stack:
        reader = await in_thread(stack.enter_context, _opened(log, "replaying every run"))
        today = Today(Chain(Loader(reader.store)), agent, deps)
        return await rehearse_log(today, reader.store, progress)


def diff(log: Log | Location, a: RunName, b: RunName) -> RunDiff:
    """Where two runs differ in what the model was told, answered and called."""
    with _opened(log) as reader:
        return compare(reader.loader, _known(reader, a), _known(reader, b))


def export_bundle(
    log: Log | Location,
    run_id: RunName,
    *,
    history: bool = False,
    anchor: bytes | str | None = None,
    progress: Progress | None = None,
) -> bytes:
    """One run, proven against an anchor: by default, the log's as it is now.

    With `history` it also holds what a replay needs: the thread's earlier turns, the part of its
    source that a fork shares, and the runs of sub-agents.
    """
    with _opened(log) as reader:
        known = _known(reader, run_id)
        return bundles.export(reader.loader, known, history, read_anchor(anchor), progress)


def verify_bundle(
    bundle: bytes, *, anchor: bytes | str | None = None, key: bytes | None = None
) -> BundleVerdict:
    """Check a bundle's proofs, and that its replay record follows from its events."""
    check_type("bundle", bundle, bytes, "the bytes of a bundle")
    try:
        return bundles.examine(bundle, read_anchor(anchor, key))[0]
    except BadSignature as error:
        return BundleVerdict(False, bundles.examine(bundle, None)[0].run_id, problem=str(error))


def erase(
    log: Log | Location,
    *,
    thread: str | UnsetType = UNSET,
    account: str | UnsetType = UNSET,
    run_id: RunName | UnsetType = UNSET,
    before: datetime | UnsetType = UNSET,
    dry_run: bool = False,
    force: bool = False,
    progress: Progress | None = None,
) -> Erasure:
    """Remove a thread, a run that has none, all that ended `before` a time, or an account.

    Beside one of the others, `account` only says whose is meant. This cannot be undone. Unless it
    is forced, it refuses while an effect is in flight or has an unknown outcome.
    """
    if None in (thread, account, run_id, before):  # taken as not given, it would widen the erasure
        raise InvalidInput('erase takes no None: leave it out, or give account="" for no account')
    if sum(each is not UNSET for each in (thread, run_id, before)) > 1:
        raise InvalidInput(_ERASE_TAKES)
    with _opened(log) as reader:
        wanted = _wanted(thread, _whose(reader, account), run_id, before, account is not UNSET)
        eraser = Eraser(reader.store, wanted, progress, force=force)
        return eraser.preview() if dry_run else eraser.erase()


def _whose(reader: Reader, account: str | UnsetType) -> str | None:
    if account is UNSET:
        return reader.account
    if account != "":
        check_name("an account", account)
    if reader.account not in (None, account):
        raise InvalidInput(f"this log cannot be read as the account {account!r}")
    return account


def _wanted(
    thread: str | UnsetType,
    account: str | None,
    run_id: RunName | UnsetType,
    before: datetime | UnsetType,
    account_named: bool,
) -> Wanted:
    if thread is not UNSET:
        check_name("a thread", thread)
        return OfThread(thread, account)
    if run_id is not UNSET:
        return OfRun(RunId.of(run_id, account or None), account)
    if before is not UNSET:
        check_type("before", before, datetime, "a datetime")
        return Before(micros(before), account)
    if account and account_named:
        return OfAccount(account)
    raise InvalidInput(_ERASE_TAKES)


def backup(log: Log | Location, target: Location, *, progress: Progress | None = None) -> int:
    """Copy a log to a new place, and return its number of records. To restore it, open the copy."""
    check_outside_logs(target)
    with _opened(log, whole="a backup") as reader:
        return copying.backup(reader.store, target, progress)


def copy(log: Log | Location, target: Location, *, progress: Progress | None = None) -> int:
    """Move a log to another place or back end, resumably, and return its number of records.

    Unlike a backup, it finishes only once no runtime has the source open.
    """
    check_outside_logs(target)
    with _opened(log, whole="a copy") as reader:
        return copying.copy(reader.store, target, progress)


averify = awaitable(verify)
aanchor = awaitable(anchor)
adiff = awaitable(diff)
aexport_bundle = awaitable(export_bundle)
averify_bundle = awaitable(verify_bundle)
aerase = awaitable(erase)
abackup = awaitable(backup)
acopy = awaitable(copy)


def _block(work: Coroutine[Any, Any, _T]) -> _T:
    if asyncio._get_running_loop() is None:
        return asyncio.run(work)
    with ThreadPoolExecutor(1) as elsewhere:  # as in a notebook, or an async test
        return elsewhere.submit(asyncio.run, work).result()


@contextmanager
def _opened(log: Log | Location, whole: str | None = None) -> Iterator[Reader]:
    with nullcontext(log) if isinstance(log, Log) else open_log(log) as opened:
        reader = reader_of(opened)
        if whole is not None:
            reader.need_whole_log(whole)
        yield reader


def _known(reader: Reader, name: RunName) -> RunId:
    """An erased run is no longer listed, and whoever reads it is told so."""
    run_id = reader.id_of(name)
    return run_id if reader.was_erased(run_id.bytes) else reader.summary(run_id).run_id


@contextmanager
def _run_in(
    source: Log | Location | bytes, name: RunName | None, *, children: bool
) -> Iterator[tuple[Streams, RunId]]:
    if not isinstance(source, bytes):
        if name is None:
            raise InvalidInput("name the run to replay: only a bundle says which it is")
        with _opened(source) as reader:
            yield Loader(reader.store), _known(reader, name)
        return
    if name is not None:
        raise InvalidInput("a bundle names its run, so it takes no run id")
    verdict, bundled = bundles.examine(source, None)
    if not verdict.ok:
        raise DamagedLog(f"the bundle does not verify: {verdict.problem}")
    if bundled.lacks(verdict.run_id, children=children):
        raise InvalidInput("replaying this run needs other runs too: export it with its history")
    yield bundled, verdict.run_id
