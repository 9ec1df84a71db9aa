"""Whose content each stream holds, read from the records themselves and kept up to date."""

from collections.abc import Iterable

from msgspec import Struct

from refold.events import codec
from refold.events.ids import RunId
from refold.projections.openings import Opening, opening_of
from refold.store.interface import ERASURES, DamagedLog, Record, Store
from refold.store.paging import Progress, pages


class Group(Struct, eq=False):
    """What is erased together: a thread, or a run without one, with its sub-agents' runs."""

    account: str | None
    name: str | RunId
    latest: int = 0
    runs: list[RunId] = []
    deliveries: list[bytes] = []
    forks: list["Group"] = []
    """The threads that were forked from it, and so go on from its content."""

    @property
    def streams(self) -> list[bytes]:
        return [*(run_id.bytes for run_id in self.runs), *self.deliveries]


class Census:
    def __init__(self, store: Store) -> None:
        self.groups: dict[tuple[str | None, str | RunId], Group] = {}
        self.group_of: dict[bytes, Group] = {}
        self.orphans: list[Group] = []
        """Forks whose source is erased."""
        self.cases: dict[str | None, list[bytes]] = {}
        self.seqs: dict[bytes, int] = {}
        """Where each stream stood. An erasure that expects these has missed nothing."""
        self._store, self._position = store, 0

    def catch_up(self, size: int, progress: Progress | None = None) -> None:
        for page in pages(self._store, size, self._position):
            for record in page:
                self.seqs[record.stream] = record.seq
                if record.seq == 1 and record.body and record.stream != ERASURES:
                    self._enrol(record)
                if group := self.group_of.get(record.stream):
                    group.latest = max(group.latest, record.time)
            self._position = page[-1].position
            if progress:
                progress(self._position, size)

    def _enrol(self, record: Record) -> None:
        try:
            first = opening_of(record)
        except codec.UnreadableRecord as error:
            problem = f"nobody can tell whose record {record.position} is: {error}"
            raise DamagedLog(problem, record.position) from None
        match first:
            case Opening("run_started", account=account, thread=thread, parent=parent, fork=fork):
                run_id = RunId(bytes=record.stream)
                group = self.group_of.get(parent.run_id.bytes) if parent else None
                key = account, thread or run_id
                group = group or self.groups.setdefault(key, Group(*key))
                group.runs.append(run_id)
                self.group_of[record.stream] = group
                if fork and (source := self.group_of.get(fork.source.bytes)):
                    source.forks.append(group)
                elif fork:
                    self.orphans.append(group)
            case Opening("delivery_queued", run_id=RunId() as run_id) if group := self.group_of.get(
                run_id.bytes
            ):
                group.deliveries.append(record.stream)
                self.group_of[record.stream] = group
            case Opening("case_changed", account=account):
                self.cases.setdefault(account, []).append(record.stream)

    def forget(self, groups: Iterable[Group]) -> None:
        """They are erased, so a run under the same name starts something new."""
        for group in groups:
            del self.groups[group.account, group.name]
            group.runs, group.deliveries = [], []


def with_forks(groups: Iterable[Group]) -> list[Group]:
    """Those of these groups, of their forks and of theirs, that are not erased yet."""
    found = list(dict.fromkeys(groups))
    seen = set(found)
    for group in found:
        new = set(group.forks) - seen
        found += new
        seen |= new
    return [group for group in found if group.runs]
