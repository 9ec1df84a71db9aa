"""Copy a log, within one back end or from one to another: to move it, or to back it up.

Records go first, a page a commit, and stay if the copy is cut off. The last of them, the heads and
the view rows then come from one snapshot. Until that is done, the target refuses to open.
"""

from contextlib import closing

from msgspec.structs import replace

from refold.store.interface import MAX_NAME_BYTES, Snapshot, Store, StoreError, Target
from refold.store.opening import Location, open_target
from refold.store.paging import Progress, pages, pages_of_heads

_ROWS_AT_ONCE = 500


def backup(source: Store, target: Location, progress: Progress | None = None) -> int:
    """Copy a log that may be in use, and return the size of the copy.

    The world goes on after it, so the copy is marked: see `Store.restored_at`.
    """
    with closing(open_target(target)) as opened:
        size = _fill(source, opened, progress)
        opened.finish(restored_at=size)
    return size


def copy(source: Store, target: Location, progress: Progress | None = None) -> int:
    """Move a log, and return its size. Calling it again resumes a copy that was cut off.

    While the source is in use, this copies what there is and then raises: the target would
    otherwise repeat what the source's owners do next.
    """
    with closing(open_target(target)) as opened:
        size = _fill(source, opened, progress)
        if source.busy() or source.size() != size:
            raise StoreError(
                f"copied {size:,} records, but the source is still in use:"
                " stop its workers, then copy again to finish"
            )
        opened.finish(restored_at=source.restored_at())
    return size


def _fill(source: Store, target: Target, progress: Progress | None) -> int:
    done = target.size()
    if done and (done > source.size() or source.links([done]) != target.links([done])):
        raise StoreError("the target holds an unfinished copy of another log")
    target.clear()
    _copy_records(source, target, progress)
    with source.snapshot() as snapshot:
        _copy_records(snapshot, target, progress)
        for heads in pages_of_heads(snapshot):
            target.add_heads([replace(head, owner=0, poked=False) for head in heads])
        start, stop = b"", b"\xff" * (MAX_NAME_BYTES + 1)
        while rows := snapshot.rows(start, stop, _ROWS_AT_ONCE):
            target.add_rows(rows)
            start = rows[-1][0] + b"\0"
        return snapshot.size()


def _copy_records(source: Snapshot, target: Target, progress: Progress | None) -> None:
    size = source.size()
    for page in pages(source, size, target.size()):
        target.add_records(page)
        if progress:
            progress(page[-1].position, size)
