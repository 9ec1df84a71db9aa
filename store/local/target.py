"""A log in a directory that is being filled by a copy."""

from collections.abc import Callable, Sequence
from pathlib import Path
from typing import TypeVar

from refold.store.guards import check_continues, check_target
from refold.store.interface import Head, Record
from refold.store.local import scrubbing, sharing
from refold.store.local.reader import Reader
from refold.store.local.tables import HELD, ROW, Tables

_T = TypeVar("_T")


class LocalTarget(Reader):
    """Implements `Target`, where its methods are described."""

    def __init__(self, path: Path) -> None:
        def begin(tables: Tables) -> None:
            state = tables.state()
            check_target(state.size, state.copying, str(path))
            state.copying = True
            tables.put_state(state)

        self._environment = sharing.acquire(path, create=True, copying=True)
        try:
            self._write(begin)
        except BaseException:
            self.close()
            raise

    def add_records(self, records: Sequence[Record]) -> None:
        def work(tables: Tables) -> None:
            check_continues(tables.state().size, records)
            tables.add_records(records)

        self._write(work)

    def clear(self) -> None:
        def work(tables: Tables) -> None:
            cursor = tables.txn.cursor()
            if cursor.set_range(HELD):  # all but the records and the state
                while cursor.delete():
                    pass
                tables.mark_unscrubbed()

        self._write(work)

    def add_heads(self, heads: Sequence[Head]) -> None:
        def work(tables: Tables) -> None:
            tables.put_heads({}, {head.stream: head for head in heads})
            if tables.blank([head for head in heads if head.erased]):
                tables.mark_unscrubbed()

        self._write(work)

    def add_rows(self, rows: Sequence[tuple[bytes, bytes]]) -> None:
        self._write(lambda tables: tables.change({ROW + key: value for key, value in rows}))

    def finish(self, restored_at: int | None) -> None:
        def work(tables: Tables) -> None:
            state = tables.state()
            state.copying, state.restored_at = False, restored_at
            tables.put_state(state)

        scrubbing.scrub(self._environment, scrubbing.PATIENCE_SECONDS)
        self._write(work)

    def close(self) -> None:
        sharing.release(self._environment)

    def _read(self, work: Callable[[Tables], _T]) -> _T:
        return self._environment.transact(work)

    def _write(self, work: Callable[[Tables], None]) -> None:
        self._environment.transact(work, write=True)
