"""Projections that other processes can import, and ways to look behind a view."""

import os
import time
from contextlib import closing

from refold import Runtime, open_log
from refold.projections.index import walk
from refold.projections.views import folding, keeping
from refold.store.interface import ANY, Append
from refold.store.opening import open_store
from refold.views import ModelReplied, RunStarted, View, projection, view_status
from tests.support import PATIENCE, die, scripted

agent = scripted("hello")


def count_words(view, event, at):
    for word in event.input[0].text.split():
        view[word] = view.get(word, 0) + 1


def counting(name="words", fold=count_words, **options):
    return projection(name, events=[RunStarted], value=int, **options)(fold)


words = counting()
words_by_run = counting(per="run")
words_by_thread = counting(per="thread")


@projection("pids", events=[ModelReplied], value=int, per="run")
def pids(view, event, at):
    view["pid"] = os.getpid()


def say(location, *texts, projections=(), **options):
    with Runtime(location, projections=projections) as rt:
        return [rt.run(agent, text, **options).run_id for text in texts]


def contents(log, of, **narrowed):
    return {row.key: row.value for row in View(log, of, **narrowed).scan()}


def read(location, of, account=None, **narrowed):
    with open_log(location, account=account) as log:
        return contents(log, of, **narrowed)


def stored(location, start=b"V", stop=b"W"):
    with closing(open_store(location, create=False)) as store:
        return dict(walk(store, start, stop))


def view_rows(location):
    """The stored rows of all generations of all projections."""
    return {key: value for key, value in stored(location).items() if key[13:14] == b"r"}


def overwrite(location, rows):
    with closing(open_store(location, create=False)) as store:
        assert type(store.commit([[Append(bytes(16), ANY, 0, b"", rows)]])[0]) is int


def die_after(commits, batch):
    """Have this process fold in small batches, and be killed just after a view's commit."""
    folding.BATCH_RECORDS = batch
    real, left = keeping.Seat.commit, iter(range(commits, -1, -1))

    def commit(*arguments, **options):
        real(*arguments, **options)
        if not next(left):
            die()

    keeping.Seat.commit = commit


def until(condition):
    deadline = time.monotonic() + PATIENCE
    while not (found := condition()):
        assert time.monotonic() < deadline
        time.sleep(0.01)
    return found


def states(location):
    return [(each.name, each.version, each.state) for each in view_status(location)]


def caught_up(location, *expected):
    def settled():
        lags = [each.lag for each in view_status(location) if each.state != "parked"]
        return states(location) == list(expected) and not any(lags)

    until(settled)
