from hashlib import sha256

import pytest

from refold.events.errors import InvalidInput
from refold.store.anchors import Anchor, Tree, anchor, included, prove
from refold.store.verify import verify
from tests.store.support import A, everything, guest, put


def root_by_definition(leaves):
    """RFC 9162, section 2.1.1."""
    if len(leaves) <= 1:
        return sha256(b"".join(b"\0" + leaf for leaf in leaves)).digest()
    k = max(2**n for n in range(len(leaves)) if 2**n < len(leaves))
    return sha256(b"\1" + root_by_definition(leaves[:k]) + root_by_definition(leaves[k:])).digest()


def test_the_tree_gives_the_root_of_certificate_transparencys_test_vector():
    tree = Tree()
    leaves = ",00,10,2021,3031,40414243,5051525354555657,606162636465666768696a6b6c6d6e6f"
    for leaf in leaves.split(","):
        tree.add(bytes.fromhex(leaf))
    root = "5dc9da79a70659a9ad559cb701ded9a2ab9d823aad2f4960cfe370eff4604328"
    assert tree.anchor() == Anchor(8, bytes.fromhex(root))


def test_p6_a_log_extends_each_of_its_anchors_and_proves_each_record(path, opened):
    store = opened(path)
    anchors = [anchor(store)]
    for _ in range(35):
        put(store, guest(A))
        anchors.append(anchor(store))
    hashes = [record.hash for record in everything(store)]
    for size, earlier in enumerate(anchors):
        assert earlier == Anchor(size, root_by_definition(hashes[:size]))
        assert verify(store, anchor=earlier).ok
        for step in 1, 11:
            positions = range(1, size + 1, step)
            again, proofs = prove(store, positions, size)
            assert again == earlier
            assert all(included(earlier, at, hashes[at - 1], proofs[at]) for at in positions)


def test_a_proof_holds_for_nothing_but_its_own_record(store):
    put(store, *[guest(A)] * 11)
    pinned, proofs = prove(store, [6])
    proof, sixth, seventh = proofs[6], *(record.hash for record in store.scan(5, 2))
    assert [at for at in range(-1, 14) if included(pinned, at, sixth, proof)] == [6]
    assert not included(pinned, 6, seventh, proof)
    for wrong in proof[:-1], [*proof, sixth], proof[::-1]:
        assert not included(pinned, 6, sixth, wrong)
    with pytest.raises(InvalidInput, match="position 12"):
        prove(store, [12])
    with pytest.raises(InvalidInput, match="has 11 records"):
        prove(store, [], 12)
