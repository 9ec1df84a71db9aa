import random
import signal

import pytest

from refold.store.anchors import anchor
from refold.store.hashes import check_stream
from refold.store.interface import ANY, ERASURES, Conflict, Erased, Held, StoreError
from refold.store.local import scrubbing
from refold.store.verify import Verdict, verify
from tests.store.support import (
    NEVER,
    A,
    B,
    C,
    bodies,
    everything,
    files_holding,
    guest,
    hold,
    put,
    stream,
)

SECRET = b"ann's secret"


def test_p6_erasure_removes_content_is_recorded_and_leaves_earlier_anchors_valid(store):
    put(store, hold(A, rows={b"a": SECRET, b"b": b"kept"}), guest(B, body=b"kept"), guest(A))
    before, earlier = everything(store), anchor(store)
    assert store.erase({A: 2}, 99, {b"a": None}, [guest(C, 0, b"why")]) == 5
    assert [(r.body, r.salt) for r in store.read(A)] == [(b"", b"")] * 2
    assert [r.hash for r in store.scan(0, 3)] == [r.hash for r in before]
    assert (store.read(B), bodies(store.read(C))) == ([before[1]], [b"why"])
    assert store.rows(b"", b"z", 9) == [(b"b", b"kept")]
    assert [(r.time, r.body) for r in store.read(ERASURES)] == [
        (99, b'[{"type":"streams_erased","streams":["00000000-0000-0000-0000-000000000001"]}]')
    ]
    assert verify(store, anchor=earlier) == Verdict(True, 5, 2)
    check_stream(store.read(A))


def test_an_erased_stream_loses_its_wake_and_takes_no_appends(store):
    put(store, guest(A, wake=("q", 0)))
    store.erase({A: ANY}, 0)
    assert store.due(["q"], NEVER, 9) == []
    for append in guest(A), hold(A, 1), guest(A, body=b"", wake=("q", 0)):
        with pytest.raises(Erased):
            put(store, append)
    assert store.erase({A: 1}, 0) == store.erase({}, 0) == 2


def test_an_erasure_that_is_refused_changes_nothing(store, other):
    put(store, guest(A, rows={b"k": b"v"}))
    put(other, hold(B))
    before = everything(store)
    with pytest.raises(Conflict):
        store.erase({A: 0}, 0, {b"k": None})
    with pytest.raises(Held):
        store.erase({A: 1, B: 1}, 0, {b"k": None})
    with pytest.raises(Conflict):
        store.erase({A: 1}, 0, {b"k": None}, [guest(C, 5)])
    assert (everything(store), store.row(b"k")) == (before, b"v")
    put(store, guest(A, 1))


def fill(store):
    """Spread the secret over loose and joined blocks, and small, large and replaced rows."""
    chance = random.Random(2)
    for turn in range(150):
        size = chance.choice([1, 8, 60, 250, 900])
        body = b"".join(SECRET + chance.randbytes(40) for _ in range(size // 4 + 1))
        rows = {b"a%d" % (turn % 40): SECRET * size, b"b%d" % turn: b"kept" * size}
        put(store, guest(A, body=body, rows=rows), guest(stream(9 + turn), body=b"kept" * size))
    return {b"a%d" % number: None for number in range(40)}


def test_p6_erased_content_is_in_no_file_while_another_process_goes_on_writing(path, opened, spawn):
    store = opened(path)
    writer = spawn(
        path,
        """
        import random, select
        from tests.store.test_erasing import fill
        store = open_store(location, create=False)
        fill(store)
        def write():
            size = random.randrange(1, 4000)
            put(store, *[hold(B, body=b"x" * size, rows={b"c%d" % size: b"y" * size})] * 3)
        say("filled")
        while not select.select([sys.stdin], [], [], 0)[0]:
            write()
        for _ in range(50):
            write()
        """,
    )
    assert writer.hear() == "filled"
    salts = [record.salt for record in store.read(A)]
    kept = store.rows(b"b", b"c", 999)
    assert files_holding(path, SECRET) == ["data.mdb"]
    store.erase({A: 150}, 0, {b"a%d" % number: None for number in range(40)})
    assert files_holding(path, SECRET) == []
    writer.tell()
    assert writer.wait() == 0
    data = (path / "data.mdb").read_bytes()
    assert [text for text in (SECRET, *salts) if text in data] == []
    assert (verify(store).ok, store.rows(b"b", b"c", 999)) == (True, kept)


def test_p6_an_idle_writer_does_not_write_erased_content_back_as_padding(path, opened, spawn):
    writer = spawn(
        path,
        """
        store = open_store(location, create=True)
        secrets = {b"a%d" % number: b"ann's secret" * 330 for number in range(50)}
        say(put(store, guest(A, rows=secrets)))
        input()
        put(store, guest(B, rows={b"b%d" % number: b"y" * 2100 for number in range(50)}))
        """,
    )
    assert writer.hear() == "1"
    opened(path).erase({A: 1}, 0, {b"a%d" % number: None for number in range(50)})
    writer.tell()
    assert writer.wait() == 0
    assert files_holding(path, SECRET) == []


@pytest.mark.parametrize("writes", [0, 5])
def test_p6_an_erasure_killed_half_way_is_finished_by_the_next_open(path, opened, spawn, writes):
    eraser = spawn(
        path,
        f"""
        from tests.store.test_erasing import fill
        store = open_store(location, create=True)
        rows, pwrite, left = fill(store), os.pwrite, {writes}
        def dying(*arguments):
            global left
            if not left:
                os.kill(os.getpid(), signal.SIGKILL)
            left -= 1
            return pwrite(*arguments)
        os.pwrite = dying
        store.erase({{A: 150}}, 0, rows)
        """,
    )
    assert eraser.wait() == -signal.SIGKILL
    assert files_holding(path, SECRET) == ["data.mdb"]
    assert verify(opened(path)) == Verdict(True, 301, 150)
    assert files_holding(path, SECRET) == []


def test_an_erasure_spares_a_reader_of_the_past_and_says_so(path, opened, spawn, monkeypatch):
    monkeypatch.setattr(scrubbing, "PATIENCE_SECONDS", 0)
    store = opened(path)
    put(store, guest(A, body=SECRET))
    reader = spawn(
        path,
        """
        with open_store(location, create=False).snapshot() as snapshot:
            say("reading"); input()
            say(snapshot.scan(0, 1)[0].body.decode()); input()
        """,
    )
    assert reader.hear() == "reading"
    with pytest.raises(StoreError, match=f"process {reader.pid} is reading"):
        store.erase({A: 1}, 0)
    reader.tell()
    assert reader.hear() == SECRET.decode()
    reader.end()
    store.erase({A: 1}, 0)
    assert files_holding(path, SECRET) == []
