import os
from contextlib import closing

import lmdb
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from msgspec.structs import replace

from refold.store import paging
from refold.store import verify as verifying
from refold.store.anchors import anchor
from refold.store.hashes import NO_HASH, body_digest, check_stream, record_hash
from refold.store.interface import DamagedLog, Head
from refold.store.opening import open_store, open_target
from refold.store.verify import Verdict, verify
from tests.postgres import sql
from tests.store.support import A, B, C, everything, guest, put, stream

SIZE = 12


@pytest.fixture(scope="module")
def original(tmp_path_factory):
    with closing(open_store(tmp_path_factory.mktemp("original"), create=True)) as store:
        for number in range(SIZE):
            put(store, guest(stream(number % 3 + 1), body=b'[{"cents":%d}]' % number))
        return everything(store), store.heads(b"", 9), anchor(store)


@pytest.fixture(scope="module")
def forged(tmp_path_factory):
    """The verdict on a log that holds whatever records and heads it is given."""

    def verdict(records, heads, **options):
        path = tmp_path_factory.mktemp("forged")
        with closing(open_target(path)) as target:
            target.add_records([replace(r, position=at) for at, r in enumerate(records, 1)])
            target.add_heads(heads)
            target.finish(None)
        with closing(open_store(path, create=False)) as store:
            return verify(store, **options)

    return verdict


def rehashed(records):
    """The records and heads of a forger who makes everything fit."""
    fitted, heads = [], {}
    for position, r in enumerate(records, 1):
        head = heads.get(r.stream, Head(r.stream, hash=NO_HASH))
        seq, digest = head.seq + 1, body_digest(r.salt, r.body)
        hash_ = record_hash(position, r.stream, seq, r.time, r.codec, digest, head.hash)
        fitted.append(
            replace(
                r, position=position, seq=seq, digest=digest, hash=hash_, previous=head.position
            )
        )
        heads[r.stream] = Head(r.stream, seq, position, hash_)
    return fitted, list(heads.values())


def test_p6_any_changed_byte_of_a_stored_record_or_head_is_found(path):
    with closing(open_store(path, create=True)) as store:
        put(store, guest(A, body=b"[100]"), guest(C), guest(A, body=b"[7]" * 2000))
        store.erase({C: 1}, 0)
        records = everything(store)
    with closing(open_store(path, create=False)) as store:
        stored = store._read(lambda tables: [*tables.under(b"b"), *tables.under(b"r")])
        harmless = 0
        for key, value in stored:
            for index in range(len(value)):
                changed = bytearray(value)
                changed[index] ^= 1 << index % 8
                store._write(lambda tables: tables.txn.put(key, changed))  # noqa: B023
                for name in A, C:
                    try:
                        found = store.read(name)
                        check_stream(found)
                    except DamagedLog:
                        continue
                    assert found == [record for record in records if record.stream == name]
                if verify(store).ok:  # a compressed body has padding; a head, flags and a wake
                    assert everything(store) == records
                    harmless += 1
            store._write(lambda tables: tables.txn.put(key, value))  # noqa: B023
        assert harmless < 12


def test_a_missing_block_is_named(path):
    with closing(open_store(path, create=True)) as store:
        for _ in range(3):
            put(store, guest(A))
    with lmdb.open(str(path)) as env, env.begin(write=True) as txn:
        assert txn.delete(b"b" + (2).to_bytes(8))
    with closing(open_store(path, create=False)) as store:
        assert verify(store) == Verdict(False, 1, 0, 2, "record 2 is missing or out of place")
        with pytest.raises(DamagedLog):
            store.read(A)


@pytest.mark.parametrize(
    ("edit", "position"),
    [
        ("UPDATE refold_store.records SET body = '[7]' WHERE position = 3", 3),
        ("UPDATE refold_store.records SET body = '', salt = '' WHERE position = 3", 3),
        ("UPDATE refold_store.records SET time = 8 WHERE position = 3", 3),
        ("UPDATE refold_store.records SET codec = -1 WHERE position = 3", 3),
        ("UPDATE refold_store.records SET digest = digest || '\\x00' WHERE position = 3", 3),
        ("DELETE FROM refold_store.records WHERE position = 1", 1),
        ("DELETE FROM refold_store.records WHERE position = 3", 3),
        ("DELETE FROM refold_store.records WHERE position = 4", 4),
        ("DELETE FROM refold_store.heads WHERE seq = 3", None),
    ],
)
def test_p6_an_edit_in_postgres_is_found(postgres_url, opened, edit, position):
    store = opened(postgres_url)
    put(store, guest(A), guest(B), guest(A), guest(A))
    sql(postgres_url, edit)
    verdict = verify(store)
    assert (verdict.ok, verdict.position) == (False, position)
    with pytest.raises(DamagedLog):
        check_stream(store.read(A))


@settings(derandomize=True, deadline=None, max_examples=60)
@given(st.lists(st.integers(0, SIZE - 1), min_size=2, max_size=2, unique=True), st.booleans())
def test_p6_a_dropped_or_swapped_record_is_found(original, forged, places, drop):
    records, (first, second) = list(original[0]), sorted(places)
    if drop:
        del records[first]
    else:
        records[first], records[second] = records[second], records[first]
    verdict = forged(records, original[1])
    assert (verdict.ok, verdict.position) == (False, first + 1)


@pytest.mark.parametrize("kept", range(1, SIZE))
def test_p6_a_cut_tail_shows_in_the_heads_and_else_against_an_anchor(original, forged, kept):
    records, heads, pinned = original
    assert not forged(records[:kept], heads).ok
    assert forged(*rehashed(records[:kept])).ok
    verdict = forged(*rehashed(records[:kept]), anchor=pinned)
    assert (verdict.ok, verdict.position) == (False, kept + 1)


@pytest.mark.parametrize("edited", range(SIZE))
def test_p6_a_wholly_rehashed_log_fails_only_against_an_anchor(original, forged, edited):
    records = list(original[0])
    assert forged(*rehashed(records), anchor=original[2]).ok
    records[edited] = replace(records[edited], body=b'[{"cents":700}]')
    assert forged(*rehashed(records)).ok
    assert "not those of the anchor" in forged(*rehashed(records), anchor=original[2]).problem


def test_p6_a_body_may_be_gone_only_if_its_erasure_was_recorded(original, forged):
    records = [replace(r, body=b"", salt=b"") if r.stream == B else r for r in original[0]]
    verdict = forged(records, original[1])
    assert (verdict.position, "no erasure" in verdict.problem) == (2, True)


def test_p6_a_stream_cannot_lose_its_head_or_have_it_set_back(original, forged):
    records, heads, _ = original
    assert not forged(records, heads[1:]).ok
    assert not forged(records, rehashed(records[:-1])[1]).ok


def test_an_edited_amount_is_named_before_a_run_resumes(original):
    records = [record for record in original[0] if record.stream == A]
    with pytest.raises(DamagedLog, match=r"record 4 \(number 2 of stream 0+-.*body does not match"):
        check_stream([records[0], replace(records[1], body=b"[7]"), *records[2:]])
    with pytest.raises(DamagedLog, match="where number 1 should"):
        check_stream(records[1:])


def test_a_log_that_grows_and_is_erased_meanwhile_verifies_in_little_memory(store, monkeypatch):
    monkeypatch.setattr(paging, "PAGE", 4)
    monkeypatch.setattr(verifying, "REMEMBERED_STREAMS", 2)
    for number in range(20):
        put(store, guest(stream(number % 7)))
    told = []

    def progress(done, total):
        told.append((done, total))
        put(store, guest(A), guest(A), guest(os.urandom(16)))
        store.erase({B: 3}, 0)

    assert verify(store, progress) == Verdict(True, 20, 2)
    assert told == [(4, 20), (8, 20), (12, 20), (16, 20), (20, 20)]
