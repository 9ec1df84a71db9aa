"""Verify a refold bundle with nothing but Python's standard library.

    python verify_bundle.py BUNDLE [ANCHOR]

It follows `docs/log-format.md` and the bundle section of `docs/audit.md`, and shares no code with
refold. It proves the events, and says what it leaves to `refold verify`.
Exit status: 0 sound, 1 not.
"""

import json
import struct
import sys
from hashlib import sha256
from pathlib import Path
from uuid import UUID

MAX_BYTES, MAX_MARKS = 256 * 2**20, 16_000_000


def require(condition, problem):
    if not condition:
        raise ValueError(problem)


def without_repeats(pairs):
    require(len(dict(pairs)) == len(pairs), "an object has the same key twice")
    return dict(pairs)


def load(path, kind):
    with Path(path).open("rb") as file:
        data = file.read(MAX_BYTES + 1)
    small = len(data) <= MAX_BYTES and sum(map(data.count, b",[{")) <= MAX_MARKS
    require(small, f"the {kind} is too large")
    document = json.loads(data, object_pairs_hook=without_repeats)
    require((document["format"], document["version"]) == (f"refold-{kind}", 1), f"it is no {kind}")
    return document


def last_hash(stream):
    """Each record's hash covers its header, and so its body, and the hash before it."""
    name, previous = UUID(stream["id"]).bytes, bytes(32)
    for number, record in enumerate(stream["records"], 1):
        salt = bytes.fromhex(record["salt"])
        require(len(salt) == 16, "a salt is 16 bytes")
        digest = sha256(salt + record["body"].encode()).digest()
        header = (record["position"], name, number, record["time"], record["codec"])
        previous = sha256(struct.pack(">Q16sQqB", *header) + digest + previous).digest()
    return previous


def root_from(record_hash, position, size, proof):
    """RFC 9162, section 2.1.3.2. A record's leaf index is its position less one."""
    require(1 <= position <= size < 2**63, "a record lies outside the anchored log")
    index, last = position - 1, size - 1
    node = sha256(b"\0" + record_hash).digest()
    for sibling in map(bytes.fromhex, proof):
        require(last > 0 and len(sibling) == 32, "a proof is malformed")
        if index & 1 or index == last:
            node = sha256(b"\1" + sibling + node).digest()
            while index and not index & 1:
                index, last = index >> 1, last >> 1
        else:
            node = sha256(b"\1" + node + sibling).digest()
        index, last = index >> 1, last >> 1
    require(last == 0, "a proof is too short")
    return node


def verify(bundle, anchor):
    """The run's events, or `ValueError`."""
    size, root = anchor["size"], bytes.fromhex(anchor["root"])
    same = (bundle["size"], bytes.fromhex(bundle["root"])) == (size, root)
    require(same, "the bundle was exported against another anchor")
    streams = {UUID(stream["id"]): stream for stream in bundle["streams"]}
    require(len(streams) == len(bundle["streams"]), "a stream is repeated")
    for name, stream in streams.items():
        position = stream["records"][-1]["position"]
        found = root_from(last_hash(stream), position, size, stream["proof"])
        require(found == root, f"the records of stream {name} are not in the anchored log")
    records = streams[UUID(bundle["run_id"])]["records"]
    events = [event for record in records for event in json.loads(record["body"])]
    require(events[0]["type"] == "run_started", "the stream is not a run")
    return events


def main(bundle_path, anchor_path=None):
    try:
        bundle = load(bundle_path, "bundle")
        events = verify(bundle, load(anchor_path, "anchor") if anchor_path else bundle)
    except Exception as error:
        print(f"FAILED: {ascii(error)[:500]}")
        return 1
    print(f"ok: {len(events)} events of run {UUID(bundle['run_id'])}")
    print("Not checked: that the bundle's replay record follows from these events, that its other")
    print("streams belong to this run, and the anchor's signature. `refold verify` checks those.")
    if anchor_path is None:
        print("Without an anchor, this shows only that the bundle agrees with itself.")
    return 0


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]) if 2 <= len(sys.argv) <= 3 else __doc__)
