"""Erasure: choose groups of streams, and remove them with every row that was derived from them.

Queues of turns hold only ids, so they stay and are emptied. A thread's name can then be used again.
"""

import time
from collections.abc import Iterator
from contextlib import suppress

from msgspec import Struct

from refold.actors.audit.census import Census, Group, with_forks
from refold.actors.companions import note
from refold.events import codec
from refold.events.errors import InvalidInput, NotFound, RefoldError
from refold.events.ids import RunId
from refold.events.run import CancelRequested, CaseGranted
from refold.events.shared import TurnEnded
from refold.projections.index import item_rows, summary_rows
from refold.projections.loading import Given, Loader, fold_run, timeline_of
from refold.projections.outbox import Delivery, delivery_rows, fold_deliveries
from refold.projections.queries import find_pending
from refold.projections.results import read_summary
from refold.projections.state import PendingItem, RunSummary
from refold.projections.turns import all_queues, thread_stream, turn_rows
from refold.projections.views.layout import erased_view_rows
from refold.store.interface import Append, Conflict, Held, Store, StoreError
from refold.store.paging import Progress

PATIENCE_SECONDS = 30


class OfThread(Struct, frozen=True):
    name: str
    account: str | None
    """Empty stands for no account, and None for any, here as in `OfRun` and `Before`."""


class OfRun(Struct, frozen=True):
    run_id: RunId
    account: str | None


class Before(Struct, frozen=True):
    time: int
    account: str | None


class OfAccount(Struct, frozen=True):
    account: str


Wanted = OfThread | OfRun | Before | OfAccount


class Erasure(Struct):
    """What an erasure removed."""

    threads: int = 0
    runs: int = 0
    forks: int = 0
    """Of the threads, those that were forked from something erased."""
    unfinished: int = 0
    """Of the runs, those that had not ended."""
    deliveries: int = 0
    cases: int = 0
    kept: int = 0
    """Threads and runs that are old enough, but are unfinished or the source of a kept fork."""
    unknown: int = 0
    """Calls and deliveries whose outcome was unknown."""
    in_flight: int = 0
    """Calls and deliveries that had started, and may have been having their effect."""


class _Unforked(Given):
    """For a run's own calls, which need nothing of a source that may be erased already."""

    def __init__(self, loader: Loader) -> None:
        super().__init__(loader)
        self.prefix = lambda run_id, step: None


class Eraser:
    def __init__(
        self, store: Store, wanted: Wanted, progress: Progress | None, *, force: bool = False
    ) -> None:
        self._store, self._wanted, self._force = store, wanted, force
        self._census, self._report = Census(store), Erasure()
        self._cancelled: set[RunId] = set()
        self._sources = _Unforked(Loader(store))
        self._census.catch_up(store.size(), progress)

    def preview(self) -> Erasure:
        return self._count(with_forks(self._choose()), self._cases())

    def erase(self) -> Erasure:
        store, census = self._store, self._census
        deadline = time.monotonic() + PATIENCE_SECONDS
        erased: list[Group] | None = None
        self._finish()
        while True:
            # After the first commit, only forks that slipped in just before it are left.
            doomed = with_forks(self._choose() if erased is None else erased)
            cases = self._cases()
            if not doomed and not cases:
                self._finish()
                return self._report
            if not self._force:
                self._refuse_doubts(doomed)
            late = time.monotonic() > deadline
            try:
                if late or not self._stop_runs(doomed):
                    census.catch_up(self._commit(doomed, cases))
                    census.forget(doomed)
                    census.cases.clear()
                    erased = [*(erased or ()), *doomed]
                    continue
            except (Conflict, Held) as refusal:
                if late:
                    raise StoreError(f"the erasure is not complete: {refusal}; try again") from None
            time.sleep(0.02)
            census.catch_up(store.size())

    def _finish(self) -> None:
        """Clear what views wrote meanwhile, and whatever an erasure that was cut off has left."""
        self._store.erase({}, _now(), dict.fromkeys(erased_view_rows(self._store)))

    # Choosing

    def _choose(self) -> list[Group]:
        wanted, census = self._wanted, self._census
        account = wanted.account or None
        groups = [
            g for g in census.groups.values() if wanted.account is None or g.account == account
        ]
        # An erasure that was cut off may have left forks, and nothing says which one did.
        orphans = list(set(census.orphans).intersection(groups))
        match wanted:
            case Before(before):
                return self._expired(groups, before) + orphans
            case OfRun(run_id):
                groups, what = _group_of_run(census, run_id, account), f"run {run_id}"
            case OfThread(name):
                groups, what = _group_of_thread(groups, name), f"thread {name!r}"
            case OfAccount():
                what = f"account {account!r}"
        if not (groups or orphans or self._cases()):
            raise NotFound(f"the log holds nothing of the {what}")
        return groups + orphans

    def _cases(self) -> list[bytes]:
        wanted = self._wanted
        return self._census.cases.get(wanted.account, []) if type(wanted) is OfAccount else []

    def _expired(self, groups: list[Group], before: int) -> list[Group]:
        asking = {item.run_id for item in self._items()}
        old = [group for group in groups if group.latest < before]
        done = {
            group
            for group in old
            if asking.isdisjoint(group.runs)
            and not self._unfinished([group])
            and all(row.completed_at for row in self._deliveries(group))
        }
        expired = [group for group in old if done.issuperset(with_forks([group]))]
        self._report.kept = len(old) - len(expired)
        return expired

    # What the groups have

    def _summaries(self, groups: list[Group]) -> Iterator[RunSummary]:
        for run_id in (run_id for group in groups for run_id in group.runs):
            with suppress(NotFound):  # another erasure was quicker
                yield read_summary(self._store, run_id)

    def _unfinished(self, groups: list[Group]) -> list[RunSummary]:
        return [run for run in self._summaries(groups) if run.status in ("running", "waiting")]

    def _deliveries(self, group: Group) -> Iterator[Delivery]:
        for stream in group.deliveries:
            with suppress(NotFound):
                yield fold_deliveries(timeline_of(self._store.read(stream)))

    def _items(self) -> Iterator[PendingItem]:
        return find_pending(self._store, None, (), None)

    def _doubts(self, groups: list[Group]) -> tuple[int, int]:
        """How many effects have an unknown outcome, and how many are in flight."""
        runs = {run_id for group in groups for run_id in group.runs}
        unknown = sum(i.kind == "unknown_outcome" and i.run_id in runs for i in self._items())
        rows = (row for group in groups for row in self._deliveries(group))
        sending = sum(row.status == "dispatching" for row in rows)
        return unknown, sending + sum(self._acting(run.run_id) for run in self._unfinished(groups))

    def _acting(self, run_id: RunId) -> int:
        try:
            state = fold_run(run_id, timeline_of(self._store.read(run_id.bytes)), self._sources)
        except NotFound:  # another erasure was quicker
            return 0
        except RefoldError:  # nobody can tell
            return 1
        calls = state.calls[state.answered :]
        return sum(call.acts and call.may_have_acted and call.status != "unknown" for call in calls)

    def _refuse_doubts(self, groups: list[Group]) -> None:
        unknown, in_flight = self._doubts(groups)
        if unknown or in_flight:
            raise InvalidInput(
                f"erasing would forget effects that may have happened ({unknown:,} with an unknown"
                f" outcome, {in_flight:,} in flight) and free their cases, so they could be"
                " repeated: let them end and settle them first, or force it"
            )

    def _count(self, groups: list[Group], cases: list[bytes]) -> Erasure:
        """The report as it will be once these are gone."""
        report = self._report
        unfinished = {run.run_id for run in self._unfinished(groups)} | self._cancelled
        runs = [run_id for group in groups for run_id in group.runs]
        unknown, in_flight = self._doubts(groups)
        forks = {fork for group in groups for fork in group.forks if fork.runs}
        forks |= set(self._census.orphans).intersection(groups)
        return Erasure(
            report.threads + sum(isinstance(group.name, str) for group in groups),
            report.runs + len(runs),
            report.forks + len(forks),
            report.unfinished + len(unfinished.intersection(runs)),
            report.deliveries + sum(len(group.deliveries) for group in groups),
            report.cases + len(cases),
            report.kept,
            report.unknown + unknown,
            report.in_flight + in_flight,
        )

    # Erasing

    def _stop_runs(self, groups: list[Group]) -> bool:
        """If a live process may be driving any of the runs, cancel them all, and say so."""
        store, unfinished = self._store, self._unfinished(groups)
        if not any(run.status == "running" and store.served(run.agent) for run in unfinished):
            return False
        cancel = CancelRequested("it is being erased")
        new = [run for run in unfinished if run.run_id not in self._cancelled]
        if new:
            store.commit([[note(run.run_id, run.agent, cancel, _now())] for run in new])
        self._cancelled.update(run.run_id for run in new)
        return True

    def _commit(self, groups: list[Group], cases: list[bytes]) -> int:
        store, seqs, now = self._store, self._census.seqs, _now()
        runs = {run_id for group in groups for run_id in group.runs}
        rows: dict[bytes, bytes | None] = {}
        for derived in (
            *map(summary_rows, self._summaries(groups)),
            *(delivery_rows(row) for group in groups for row in self._deliveries(group)),
            *(item_rows(item) for item in self._items() if item.run_id in runs),
            erased_view_rows(store, upcoming=True),
        ):
            rows |= dict.fromkeys(derived)
        streams = {s: seqs[s] for s in (*(s for group in groups for s in group.streams), *cases)}
        report = self._count(groups, cases)
        size = store.erase(streams, now, rows, self._leave_queues(groups, runs, now))
        self._report = report
        return size

    def _leave_queues(self, groups: list[Group], runs: set[RunId], now: int) -> list[Append]:
        """Give up every turn of these runs, at threads and at cases, and end the threads."""
        ends: dict[bytes, list[TurnEnded]] = {}
        appends = []
        for queue, line in all_queues(self._store):
            ends[queue] = [
                TurnEnded(n, t.run_id, False) for n, t in line.items() if t.run_id in runs
            ]
            heir = next((turn for turn in line.values() if turn.run_id not in runs), None)
            if line[min(line)].run_id in runs and heir is not None:
                appends.append(note(heir.run_id, heir.agent, CaseGranted(), now))
        for group in groups:
            if isinstance(group.name, str):
                end = TurnEnded(0, group.runs[-1], taken=False, erased=True)
                ends.setdefault(thread_stream(group.account, group.name), []).append(end)
        for queue, events in ends.items():
            for seq, event in enumerate(events, self._census.seqs.get(queue, 0)):
                body = codec.encode([event])
                appends.append(Append(queue, seq, now, body, turn_rows(queue, seq + 1, event)))
        return appends


def _group_of_thread(groups: list[Group], name: str) -> list[Group]:
    found = [group for group in groups if group.name == name]
    if len(found) > 1:
        accounts = ", ".join(repr(group.account or "") for group in found[:5])
        raise InvalidInput(f"several accounts have this thread, so name one: {accounts}")
    return found


def _group_of_run(census: Census, run_id: RunId, account: str | None) -> list[Group]:
    group = census.group_of.get(run_id.bytes)
    if group is None or account not in (None, group.account):
        return []
    if isinstance(group.name, str):
        raise InvalidInput(f"run {run_id} is part of the thread {group.name!r}: erase that")
    if group.name != run_id:
        raise InvalidInput(f"run {run_id} is a sub-agent's, in the run {group.name}: erase that")
    return [group]


def _now() -> int:
    return time.time_ns() // 1000
