"""What only a log in a directory has to get right."""

import os
import random
import stat
import threading
from concurrent.futures import ThreadPoolExecutor

import lmdb
import pytest

from refold.store.interface import Conflict, DamagedLog, StoreError
from refold.store.local import environment
from refold.store.opening import open_store
from refold.store.verify import verify
from tests.store.support import A, B, guest, hold, put, stream


def written(path, streams=300):
    store = open_store(path, create=True)
    for number in range(streams):
        rows = {b"row %d" % number: b"v" * (3000 if number % 50 == 0 else 100)}
        put(store, guest(stream(number), body=b"x" * 500, rows=rows, wake=("q", number)))
    store.close()
    return path / "data.mdb"


def test_p9_only_the_owner_can_read_the_files(path, opened):
    before = os.umask(0)
    try:
        put(opened(path), hold(A))
    finally:
        os.umask(before)
    modes = {(p.is_dir(), stat.S_IMODE(p.stat().st_mode)) for p in (path, *path.rglob("*"))}
    assert modes == {(True, 0o700), (False, 0o600)}


def test_a_directory_that_is_no_log_is_left_alone(tmp_path):
    with pytest.raises(StoreError, match="there is no log"):
        open_store(tmp_path, create=False)
    assert list(tmp_path.iterdir()) == []
    (tmp_path / "notes").write_text("mine")
    with pytest.raises(StoreError, match="not a log: it holds 'notes'"):
        open_store(tmp_path, create=True)
    with pytest.raises(StoreError, match="File exists"):
        open_store(tmp_path / "notes", create=True)
    assert [file.name for file in tmp_path.iterdir()] == ["notes"]


def test_two_names_of_one_directory_share_the_log(path, tmp_path, opened):
    first = opened(path)
    (tmp_path / "alias").symlink_to(path)
    second = opened(tmp_path / "alias", create=False)
    put(first, guest(A))
    first.close()
    assert put(second, guest(A, 1)) == 2


def test_a_newer_format_is_refused(path):
    written(path, 1)
    (path / "format").write_text("refold log 2\n")
    with pytest.raises(StoreError, match=r"has format 2.*upgrade refold"):
        open_store(path, create=True)


@pytest.mark.parametrize(
    "damage",
    [
        lambda data: b"",
        lambda data: None,
        lambda data: bytes(len(data)),
        lambda data: data[:100],
        lambda data: data[:4096],
        lambda data: data[:8192],
        lambda data: data[: len(data) // 2],
        lambda data: data[:-1],
        lambda data: data[:8192] + bytes(len(data) - 8192),
        lambda data: data[:8192] + random.Random(0).randbytes(len(data) - 8192),
    ],
)
def test_a_ruined_data_file_is_a_clear_error_and_is_not_replaced(path, damage):
    file = written(path, 120)
    if (ruined := damage(file.read_bytes())) is None:
        file.unlink()
    else:
        file.write_bytes(ruined)
    with pytest.raises(DamagedLog, match="is damaged"):
        open_store(path, create=True)
    assert (file.read_bytes() if file.exists() else None) == ruined


def test_no_zeroed_page_ends_the_process_or_changes_a_record_unnoticed(path, spawn):
    written(path)
    child = spawn(
        path,
        """
        from contextlib import closing
        from pathlib import Path
        from refold.store.verify import verify
        file = Path(location) / "data.mdb"
        data, outcomes = file.read_bytes(), set()
        with closing(open_store(location, create=False)) as store:
            records = everything(store)
        for start in range(0, len(data), 4096):
            file.write_bytes(data[:start] + bytes(4096) + data[start + 4096 :])
            try:
                with closing(open_store(location, create=False)) as store:
                    store.rows(b"", b"z", 999), store.due(["q"], NEVER, 999)
                    ok = verify(store).ok
                    outcomes.add("found" if not ok else everything(store) == records and "harmless")
                    put(store, *(hold(stream(n), body=b"x" * 200) for n in range(0, 300, 2)))
            except DamagedLog:
                outcomes.add("found")
        say(sorted(outcomes))
        """,
    )
    assert child.hear() == "['found', 'harmless']"


def test_a_healthy_file_that_ends_before_its_last_page_opens(path, opened):
    file = written(path, 1)
    with lmdb.open(str(path), map_size=2**30) as env:
        for _ in range(4):
            with env.begin(write=True) as txn:
                txn.put(b"vk", os.urandom(50_000))
        with env.begin(write=True) as txn:
            txn.put(b"vlarge", bytes(2**20))
            txn.delete(b"vlarge")
        assert file.stat().st_size < env.info()["last_pgno"] * 4096
    assert verify(opened(path)).ok


def test_a_log_outgrows_its_map_under_reading_threads_and_processes(
    path, opened, spawn, monkeypatch
):
    monkeypatch.setattr(environment, "MIN_MAP_BYTES", 2**20)
    store, done = opened(path), threading.Event()
    follower = spawn(
        path,
        """
        from refold.store.local import environment
        environment.MIN_MAP_BYTES = 2**20
        store, seen = open_store(location, create=False), 0
        say("following")
        while seen < 100:
            store.wait(seen, 60)
            seen += len(store.scan(seen, 10))
        say(seen)
        """,
    )
    assert follower.hear() == "following"
    body = os.urandom(2**20)

    def read():
        while not done.wait(0.001):
            assert all(record.body == body for record in store.read(A, store.head(A) - 1))

    with ThreadPoolExecutor(2) as pool:
        readers = [pool.submit(read) for _ in range(2)]
        try:
            for seq in range(100):
                put(store, hold(A, seq, body))
        finally:
            done.set()
    assert [reader.result() for reader in readers] == [None, None]
    assert (follower.hear(), verify(store).records) == ("100", 100)


def test_a_failed_commit_ends_though_other_threads_never_stop_reading(path, opened):
    store, done = opened(path), threading.Event()
    put(store, guest(A))

    def read():
        while not done.is_set():
            store.read(A)

    with ThreadPoolExecutor(4) as pool:
        for _ in range(4):
            pool.submit(read)
        try:
            for _ in range(20):
                with pytest.raises(Conflict):
                    store.erase({A: 0}, 0)
        finally:
            done.set()


def test_killed_readers_give_back_their_slots_and_pin_no_pages(path, opened, spawn, monkeypatch):
    monkeypatch.setattr(environment, "MAX_READERS", 3)
    monkeypatch.setattr(environment, "READER_CHECK_SECONDS", 0)
    store = opened(path)
    code = """
        with open_store(location, create=False).snapshot():
            say("reading"); input()
        """

    def kill_readers(count):
        readers = [spawn(path, code) for _ in range(count)]
        assert [reader.hear() for reader in readers] == ["reading"] * count
        for reader in readers:
            reader.end()

    kill_readers(3)
    assert store.size() == 0
    kill_readers(1)
    for _ in range(200):
        put(store, hold(A))
    assert (path / "data.mdb").stat().st_size < 400_000


def test_a_full_disk_is_an_error_after_which_the_log_goes_on(path, spawn):
    child = spawn(
        path,
        """
        import resource
        from refold.store.verify import verify
        store, acknowledged = open_store(location, create=True), 0
        _, most = resource.getrlimit(resource.RLIMIT_FSIZE)
        resource.setrlimit(resource.RLIMIT_FSIZE, (300_000, most))
        try:
            while True:
                acknowledged = put(store, hold(A, acknowledged, os.urandom(3000)))
        except StoreError as error:
            say(type(error).__name__, store.size() == acknowledged > 0, "disk" in str(error))
        resource.setrlimit(resource.RLIMIT_FSIZE, (most, most))
        put(store, hold(A, acknowledged))
        store.close()
        say(verify(open_store(location, create=False)).ok)
        """,
    )
    assert (child.hear(), child.hear()) == ("StoreError True True", "True")


def test_a_child_forked_inside_a_long_transaction_is_refused_clearly(path, spawn):
    parent = spawn(
        path,
        """
        from refold.store.local import sharing
        sharing.FORK_WAIT_SECONDS = 0.01
        store = open_store(location, create=True)
        with store.snapshot():
            if os.fork() == 0:
                try:
                    open_store(location, create=False)
                except StoreError as error:
                    say(error)
                os._exit(0)
            os.wait()
        say(put(store, guest(A)))
        """,
    )
    assert "forked in the middle of a long transaction" in parent.hear()
    assert parent.hear() == "1"


def test_p9_an_interrupt_in_the_middle_of_a_call_does_not_hang_closing(path, spawn):
    child = spawn(
        path,
        """
        store = open_store(location, create=True)
        signal.signal(signal.SIGALRM, signal.default_int_handler)
        for _ in range(2000):
            try:
                signal.setitimer(signal.ITIMER_REAL, 0.0001)
                while True:
                    store.size()
            except KeyboardInterrupt:
                pass
        store.close()
        """,
    )
    assert child.wait() == 0


def test_p3_an_owner_whose_host_dropped_its_lock_owns_again_with_its_next_commit(
    path, opened, spawn
):
    owner = spawn(
        path,
        """
        from pathlib import Path
        store = open_store(location, create=True)
        put(store, hold(A))
        say([file.read_bytes() for file in Path(location, "owners").iterdir()]); input()
        say(put(store, hold(B))); input()
        """,
    )
    assert owner.hear() == "[b'']"
    store = opened(path)
    assert store.due(["q"], 0, 9) == [("q", A)]
    owner.tell()
    assert (owner.hear(), store.due(["q"], 0, 9), store.busy()) == ("2", [("q", A)], True)
    owner.end()
    assert store.due(["q"], 0, 9) == [("q", A), ("q", B)]


def test_processes_open_and_close_one_log_at_the_same_time(path, spawn, opened):
    code = """
        for _ in range(100):
            store = open_store(location, create=True)
            put(store, guest(B))
            store.close()
        """
    assert [child.wait() for child in [spawn(path, code) for _ in range(3)]] == [0, 0, 0]
    assert opened(path).head(B) == 300
