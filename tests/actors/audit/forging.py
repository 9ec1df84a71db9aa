"""Rewriting a log as someone with access to its files could: with every hash made right again."""

from contextlib import closing

from refold.store.interface import ANY, Append
from refold.store.opening import open_store


def records_of(location):
    with closing(open_store(location, create=False)) as store:
        return store.scan(0, 100_000)


def rewritten(location, target, change):
    """A new log of the bodies that `change(record)` gives. An empty one leaves the record out."""
    with closing(open_store(location, create=False)) as old:
        rows = dict(old.rows(b"", b"\xff", 100_000))
    appends = [Append(r.stream, ANY, r.time, change(r)) for r in records_of(location)]
    with closing(open_store(target, create=True)) as new:
        new.commit([[*appends, Append(bytes(16), ANY, 0, b"", rows)]])
    return target


def replacing(old, new):
    return lambda record: record.body.replace(old, new)
