"""What every back end does alike."""

import hashlib
import random
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

from refold.events.errors import InvalidInput
from refold.store.hashes import check_stream
from refold.store.interface import (
    ERASURES,
    MAX_BODY_BYTES,
    Append,
    Conflict,
    Held,
    Refusal,
    StoreError,
)
from refold.store.opening import open_store
from refold.store.verify import Verdict, verify
from tests.store.support import (
    NEVER,
    A,
    B,
    C,
    bodies,
    everything,
    guest,
    hold,
    put,
    release,
    stream,
    until,
)


def test_a_new_log_is_empty(store):
    assert (store.size(), store.head(A), store.read(A), store.scan(0, 9)) == (0, 0, [], [])
    assert (store.row(b"k"), store.queues(), store.poked(), store.commit([])) == (None, [], [], [])
    assert store.restored_at() is None
    assert verify(store) == Verdict(True, 0, 0)


def test_a_missing_log_is_not_created_unless_asked(location):
    for _ in range(2):
        with pytest.raises(StoreError, match="there is no log at"):
            open_store(location, create=False)


def test_records_are_read_by_stream_and_by_position(store):
    sizes = store.commit([[guest(A, 0, b"a1"), guest(B, 0, b"b1")], [guest(A, 1, b"a2")]])
    put(store, guest(A, 2, b"a3"))
    assert sizes == [2, 3]
    assert [(r.position, r.seq, r.previous) for r in store.read(A)] == [
        (1, 1, 0),
        (3, 2, 1),
        (4, 3, 3),
    ]
    assert bodies(store.read(A, after=2)) == [b"a3"]
    assert store.read(A, after=3) == store.read(A, after=9) == store.scan(4, 5) == []
    assert bodies(store.scan(1, 2)) == [b"b1", b"a2"]
    assert (store.size(), store.head(A), store.head(B)) == (4, 3, 1)


def test_hashes_are_those_of_the_format_document(store):
    store.commit([[guest(B)], [Append(A, 0, -5, b"[1]")], [guest(A)]])
    put(store, guest(A))
    previous = bytes(32)
    for r in store.read(A):
        header = r.position.to_bytes(8) + A + r.seq.to_bytes(8) + r.time.to_bytes(8, signed=True)
        assert r.digest == hashlib.sha256(r.salt + b"[1]").digest()
        assert r.hash == hashlib.sha256(header + b"\1" + r.digest + previous).digest()
        previous = r.hash
    assert len({r.salt for r in everything(store) if len(r.salt) == 16}) == 4


def test_a_refused_batch_leaves_nothing_and_spares_its_neighbours(store):
    refused = [hold(B, 0, rows={b"k": b"v"}), guest(A, 0)]
    first, second, third = store.commit([[guest(A, 0)], refused, [guest(C, 0)]])
    assert (first, type(second), second.stream, third) == (1, Conflict, A, 2)
    assert (store.head(B), store.row(b"k"), store.busy()) == (0, None, False)
    assert verify(store).ok


def test_an_empty_body_checks_and_changes_rows_without_a_record(store):
    assert put(store, guest(A, 0, b"", {b"k": b""})) == 0
    assert (store.row(b"k"), store.heads(b"", 9)) == (b"", [])
    with pytest.raises(Conflict):
        put(store, guest(A, 1, b"", {b"k": None}))
    put(store, guest(A, 0, b"", {b"k": None, b"absent": None}))
    assert store.row(b"k") is None


def test_rows_are_read_by_range_in_either_direction(store):
    keys = [b"", b"a", b"a\0", b"b", b"\xff" * 200]
    put(store, hold(A, rows={key: key + b"!" for key in keys}), guest(B, wake=("q", 1)))
    assert store.rows(b"", b"\xff" * 201, 9) == [(key, key + b"!") for key in keys]
    assert [key for key, _ in store.rows(b"a", b"b", 9)] == [b"a", b"a\0"]
    assert [key for key, _ in store.rows(b"a", b"b", 9, reverse=True)] == [b"a\0", b"a"]
    assert [key for key, _ in store.rows(b"", b"\xff" * 201, 2, reverse=True)] == keys[:2:-1]
    assert store.rows(b"c", b"d", 9) == store.rows(b"c", b"d", 9, reverse=True) == []
    assert store.rows(b"b", b"a", 9) == store.rows(b"a", b"b", 0) == []


@pytest.mark.parametrize(
    ("append", "message"),
    [
        (guest(b"short"), "16 bytes"),
        (guest(A, rows={b"k" * 201: b""}), "key is longer"),
        (guest(A, wake=("é" * 101, 0)), "202 bytes"),
        (guest(A, wake=("\ud800", 0)), "surrogates"),
        (guest(A, wake=("q", 2**63)), "64-bit"),
        (Append(A, 0, 1.5, b"[]"), "64-bit"),
        (guest(ERASURES), "only the store itself"),
    ],
)
def test_an_append_past_a_limit_is_refused_on_its_own(store, append, message):
    refusal, size = store.commit([[append], [guest(B)]])
    assert isinstance(refusal, Refusal)
    assert message in str(refusal)
    assert size == 1


def test_the_largest_body_is_kept_and_ends_a_scan(store):
    body = b"0123456789abcdef" * (MAX_BODY_BYTES // 16)
    *_, refusal = store.commit([[guest(A, 0, body)], [guest(A, 1)], [guest(B, 0, body + b"!")]])
    assert "the limit is 67,108,864" in str(refusal)
    assert bodies(store.scan(0, 9)) == [body]


def test_bodies_of_every_size_come_back_from_groups_of_every_size(store):
    chance, written = random.Random(1), []
    for _ in range(60):
        sizes = chance.choices(
            [1, 550, 1300, 5000, 150_000], [9, 9, 9, 3, 1], k=chance.randint(1, 20)
        )
        group = [
            guest(stream(chance.randrange(5)), body=chance.choice([b"x" * n, chance.randbytes(n)]))
            for n in sizes
        ]
        store.commit([[append] for append in group])
        written += group
    assert bodies(everything(store)) == bodies(written)
    assert bodies(store.read(A)) == bodies(a for a in written if a.stream == A)
    check_stream(store.read(A))
    assert verify(store) == Verdict(True, len(written), 0)


def test_p3_a_held_stream_is_refused_to_other_owners_but_not_to_guests(store, other):
    put(store, hold(A, 0))
    for append in hold(A, 1), release(A, 1):
        with pytest.raises(Held):
            put(other, append)
    put(other, guest(A, 1))
    with pytest.raises(Conflict):
        put(store, hold(A, 1))
    put(store, release(A, 2))
    put(other, hold(A, 3))
    with pytest.raises(Held):
        put(store, hold(A, 4))


def test_wakes_fall_due_earliest_first_in_the_queues_asked_for(store):
    put(store, guest(A, wake=("q", 30)), guest(B, wake=("qq", -10)), guest(C, wake=("", 20)))
    put(store, guest(stream(4), wake=("é\0" * 66, 1)))
    assert store.queues() == ["", "q", "qq", "é\0" * 66]
    assert store.due(["q", "qq", ""], 30, 9) == [("qq", B), ("", C), ("q", A)]
    assert store.due(["q", "qq", ""], 29, 9) == store.due(["q", "qq", ""], 30, 2)
    assert store.due(["q"], 2**70, 9) == [("q", A)]
    assert store.due([], NEVER, 9) == []
    with pytest.raises(InvalidInput):
        store.due(["q" * 201], 0, 9)


def test_a_guest_only_brings_a_wake_forward_and_an_owner_replaces_it(store):
    put(store, release(A, wake=("q", 20)), guest(A, wake=("q", 30)), guest(A))
    assert (store.due(["q"], 19, 9), store.due(["q"], 20, 9)) == ([], [("q", A)])
    put(store, guest(A, body=b"", wake=("r", 10)))
    assert store.due(["q", "r"], NEVER, 9) == [("r", A)]
    put(store, release(A, wake=("q", 50)))
    assert store.due(["q", "r"], 49, 9) == []
    put(store, release(A))
    assert store.queues() == []


def test_a_guests_wake_pokes_the_holder_until_it_appends(store, other):
    put(store, hold(A), hold(B))
    put(other, guest(A, wake=("q", 5)), guest(B))
    assert (store.poked(), other.poked(), other.due(["q"], NEVER, 9)) == ([A], [], [])
    put(store, hold(A, 2))
    assert store.poked() == []


def test_p3_what_a_closed_owner_held_falls_due(store, other):
    store.serve("q")
    put(store, hold(A), hold(B, wake=("q", 99)), hold(C, wake=None))
    assert (other.served("q"), other.served("r"), other.busy()) == (True, False, True)
    assert (other.queues(), other.due(["q"], NEVER, 9)) == ([], [])
    store.close()
    assert (other.served("q"), other.busy()) == (False, False)
    assert (other.due(["q"], 0, 9), other.queues()) == ([("q", A)], ["q"])
    put(other, hold(A, 1), hold(C, 1))
    assert other.due(["q"], NEVER, 9) == [("q", B)]
    with pytest.raises(StoreError, match="is closed"):
        store.size()


def test_p3_a_killed_owner_is_taken_over_though_its_forked_child_lives(store, location, spawn):
    owner = spawn(
        location,
        """
        store = open_store(location, create=False)
        put(store, hold(A), hold(B))
        if os.fork() == 0:
            say("forked")
            say(input())
            os._exit(0)
        signal.pause()
        """,
    )
    assert owner.hear() == "forked"
    with pytest.raises(Held):
        put(store, hold(A))
    owner.end()
    until(lambda: not store.busy())
    put(store, hold(A, 1))
    assert store.due(["q"], 0, 9) == [("q", B)]
    owner.tell("still here")
    assert owner.hear() == "still here"


def test_a_forked_child_is_refused_the_old_handle_and_can_open_its_own(store, location, spawn):
    parent = spawn(
        location,
        """
        import threading
        store, busy = open_store(location, create=False), True
        put(store, hold(A))
        def write():
            while busy:
                put(store, hold(A), guest(C))
                store.read(C, store.head(C) - 1)
        writer = threading.Thread(target=write)
        writer.start()
        for _ in range(10):
            if (child := os.fork()) == 0:
                try:
                    store.size()
                except StoreError as error:
                    store.close()
                    own = open_store(location, create=False)
                    put(own, guest(B))
                    say("forked" in str(error), type(own.commit([[hold(A)]])[0]).__name__)
                    own.close()
                os._exit(0)
            os.waitpid(child, 0)
        busy = False
        writer.join()
        say(put(store, hold(A)) > 0)
        """,
    )
    assert [parent.hear() for _ in range(11)] == ["True Held"] * 10 + ["True"]
    assert (store.head(B), verify(store).ok) == (10, True)


def test_waiting_ends_with_a_commit_or_the_timeout(store, location, spawn):
    assert store.wait(0, 0.01) == 0
    spawn(location, "put(open_store(location, create=False), guest(A))")
    assert store.wait(0, 60) == 1


def test_p3_racing_processes_create_one_log_and_append_without_gaps(location, spawn, opened):
    code = """
        say("ready"); input()
        store = open_store(location, create=True)
        for _ in range(50):
            put(store, guest(A), guest(stream(os.getpid())))
        store.close()
        """
    writers = [spawn(location, code) for _ in range(3)]
    assert [writer.hear() for writer in writers] == ["ready"] * 3
    for writer in writers:
        writer.tell()
    store, followed = opened(location), []
    while len(followed) < 300:
        assert store.wait(len(followed), 60) > len(followed)
        followed += store.scan(len(followed), 1000)
        assert verify(store).ok
    assert [record.position for record in followed] == list(range(1, 301))
    assert [writer.wait() for writer in writers] == [0, 0, 0]


def test_of_threads_that_race_for_one_number_exactly_one_wins(store, other):
    start = threading.Barrier(4)

    def race(handle):
        start.wait()
        return sum(isinstance(handle.commit([[guest(A, seq)]])[0], int) for seq in range(30))

    with ThreadPoolExecutor(4) as pool:
        assert sum(pool.map(race, [store, store, other, other])) == store.head(A) == 30


def test_p1_whatever_was_acknowledged_survives_a_kill(store, location, spawn):
    writer = spawn(
        location,
        """
        store = open_store(location, create=False)
        while True:
            say(put(store, hold(A, body=b"x" * 900), hold(B, rows={b"n": b"%d" % store.head(B)})))
        """,
    )
    acknowledged = [int(writer.hear()) for _ in range(40)]
    writer.end()
    until(lambda: not store.busy())
    assert store.size() >= acknowledged[-1]
    assert store.head(A) == store.head(B) == int(store.row(b"n")) + 1
    put(store, hold(A))
    assert verify(store).ok


def test_a_snapshot_does_not_move(store, other):
    put(store, guest(A, rows={b"k": b"1"}))
    with store.snapshot() as snapshot, ThreadPoolExecutor(1) as pool:
        pool.submit(put, other, guest(A, rows={b"k": b"2"})).result()
        assert (snapshot.size(), snapshot.rows(b"", b"z", 9)) == (1, [(b"k", b"1")])
        assert [head.seq for head in snapshot.heads(b"", 9)] == [1]
