"""Folding a stretch of the log into changes of a view's rows. Nothing here writes."""

import threading
import time
from typing import Any
from zlib import crc32

from refold.events.values import describe
from refold.projections.views.definition import Projection, ProjectionFailed
from refold.projections.views.layout import Changes
from refold.projections.views.pacing import Pace
from refold.projections.views.rows import Rows, is_alone, partition_of
from refold.projections.views.selecting import Origin, Run, Selector
from refold.store.interface import Record, Store, StoreError
from refold.store.paging import missing

PAGE = 256
BATCH_SECONDS = 0.5
BATCH_ROWS = 4096
"""The commit of a batch keeps runs from the log, so it has to be short."""
BATCH_BYTES = 24 * 2**20
"""Of records read and rows loaded, since a fold may keep all of it."""
BATCH_RECORDS = 65_536


def page_after(store: Store, position: int, until: int) -> list[Record]:
    if not (records := store.scan(position, min(PAGE, until - position))):
        raise missing(position + 1)
    return records


class Folder:
    """`changes` turn the rows under `prefix` into the view as it is at `position`."""

    def __init__(
        self,
        store: Store,
        projection: Projection[Any],
        prefix: bytes,
        position: int,
        shard: int = 0,
        shards: int = 1,
    ) -> None:
        self.position = position
        self.changes: Changes = {}
        self._store, self._projection, self._prefix = store, projection, prefix
        self._shard, self._shards = shard, shards
        self._selector = Selector(store, projection.events, self._place)
        self._pace = Pace()
        self._open: dict[bytes, Rows[Any]] = {}
        self._rows = self._bytes = 0

    def fold_batch(self, until: int) -> None:
        """Go some way towards a position. On `ProjectionFailed`, all before the cause is done."""
        self._rows = self._bytes = 0
        reached, deadline = self.position, time.monotonic() + BATCH_SECONDS
        until = min(until, reached + BATCH_RECORDS)
        try:
            while reached < until:
                records = page_after(self._store, reached, until)
                reached = records[-1].position
                self._bytes += sum([len(record.body) for record in records])
                self._fold(records)
                self._pace.rest()
                full = self._rows >= BATCH_ROWS or self._bytes >= BATCH_BYTES
                if full or time.monotonic() > deadline:
                    break
            self._settle(reached)
        except BaseException as error:
            self._open = {}
            if not _is_the_folds(error):
                raise
            self._fold_singly(reached)

    def _fold_singly(self, until: int) -> None:
        """A fold that raised may have left its values half changed, so the batch is done anew."""
        while self.position < until:
            for record in page_after(self._store, self.position, until):
                try:
                    self._fold([record])
                    self._settle(record.position)
                except BaseException as error:
                    self._open = {}
                    if not _is_the_folds(error):
                        raise
                    cause = f"{type(error).__name__}: {describe(error)}"
                    raise ProjectionFailed(self._projection.name, record.position, cause) from error

    def _fold(self, records: list[Record]) -> None:
        fold, opened = self._projection.fold, self._open.get
        for run, record, event, _ in self._selector.select(records):
            origin = Origin(
                run.id, run.thread, run.account, run.agent, record.position, record.time
            )
            fold(opened(run.partition) or self._enter(run), event, origin)

    def _settle(self, position: int) -> None:
        changes: Changes = {}
        for rows in self._open.values():
            rows._settle(changes)
        self.changes.update(changes)
        self._open, self.position = {}, position

    def _place(self, run: Run) -> bool:
        run.partition = partition_of(self._projection.per, run)
        return crc32(run.partition) % self._shards == self._shard

    def _enter(self, run: Run) -> Rows[Any]:
        projection = self._projection
        is_new = run.position > self.position and is_alone(projection.per, run)
        rows = self._open[run.partition] = Rows(
            projection.codec,
            self._prefix + run.partition,
            projection.per,
            run,
            self._load_nothing if is_new else self._load,
        )
        self._rows += 1
        return rows

    def _load_nothing(self, key: bytes) -> None:
        self._rows += 1

    def _load(self, key: bytes) -> bytes | None:
        stored = self.changes[key] if key in self.changes else self._store.row(key)
        self._rows += 1
        self._bytes += len(stored or b"")
        return stored


def _is_the_folds(error: BaseException) -> bool:
    if isinstance(error, KeyboardInterrupt):
        return threading.current_thread() is not threading.main_thread()
    return not isinstance(error, StoreError)
