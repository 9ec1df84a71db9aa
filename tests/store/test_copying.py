import stat

import pytest

from refold.store import paging
from refold.store.anchors import anchor
from refold.store.copying import backup, copy
from refold.store.interface import Erased, StoreError
from refold.store.opening import open_store
from refold.store.verify import Verdict, verify
from tests.store.support import (
    NEVER,
    A,
    B,
    C,
    everything,
    files_holding,
    guest,
    hold,
    put,
    release,
    stream,
)


@pytest.fixture(params=["to-lmdb", "to-postgres"])
def target(request, tmp_path):
    if request.param == "to-lmdb":
        yield tmp_path / "copy"
    else:
        server = request.getfixturevalue("postgres_server")
        yield (url := server.new_database())
        server.drop_database(url)


@pytest.fixture(autouse=True)
def small_pages(monkeypatch):
    monkeypatch.setattr(paging, "PAGE", 3)


def contents(store):
    return everything(store), store.rows(b"", b"\xff", 9999), store.due(["q"], NEVER, 99)


class CutOff(Exception):
    pass


def cut_off(done, total):
    if done >= 6:
        raise CutOff


def test_a_copy_that_was_cut_off_resumes_and_equals_its_source(store, target, opened):
    put(store, guest(A, body=b"ann's secret"), guest(B, rows={b"%d" % n: b"v" for n in range(700)}))
    put(store, *(guest(stream(9 + n), wake=("q", -n)) for n in range(8)))
    earlier = anchor(store)
    with pytest.raises(CutOff):
        copy(store, target, cut_off)
    with pytest.raises(StoreError, match="unfinished copy"):
        open_store(target, create=True)
    store.erase({A: 1}, 0)
    told = []
    assert copy(store, target, lambda done, _: told.append(done)) == 11
    assert told == [9, 11]
    moved = opened(target, create=False)
    assert (contents(moved), moved.restored_at()) == (contents(store), None)
    put(moved, hold(B, 1))
    assert verify(moved, anchor=earlier) == Verdict(True, 12, 1)
    with pytest.raises(Erased):
        put(moved, guest(A))
    if not isinstance(target, str):
        assert files_holding(target, b"ann's secret") == []
    with pytest.raises(StoreError, match="already a log"):
        copy(store, target)


def test_p2_a_copy_is_not_finished_while_its_source_is_in_use(store, target, opened):
    put(store, hold(A, rows={b"stale": b"v"}))
    with pytest.raises(StoreError, match="still in use"):
        copy(store, target)
    put(store, release(A, rows={b"stale": None}, wake=("q", 5)))
    copy(store, target)
    assert contents(opened(target)) == contents(store)


def test_a_copy_does_not_resume_from_another_log(path, tmp_path, target, opened):
    first, second = opened(path), opened(tmp_path / "second")
    for store in first, second:
        put(store, *[guest(A)] * 9)
    with pytest.raises(CutOff):
        copy(first, target, cut_off)
    with pytest.raises(StoreError, match="copy of another log"):
        copy(second, target)


def test_p2_a_backup_of_a_live_log_is_consistent_private_and_marked(store, tmp_path, opened):
    def write(done, total):
        if total == 5:  # after each of the two pages that there were at the start
            put(store, hold(A, rows={b"size": b"%d" % (store.size() + 1)}))

    put(store, hold(B), *[guest(C)] * 4)
    assert backup(store, tmp_path / "backup", write) == 7
    restored = opened(tmp_path / "backup", create=False)
    assert (restored.restored_at(), restored.row(b"size"), store.restored_at()) == (7, b"7", None)
    assert restored.due(["q"], 0, 9) == [("q", A), ("q", B)]
    assert verify(restored, anchor=anchor(store)).ok
    assert {stat.S_IMODE(file.stat().st_mode) for file in (tmp_path / "backup").iterdir()} == {
        0o600
    }
    copy(restored, tmp_path / "moved")
    assert opened(tmp_path / "moved").restored_at() == 7
