import random

import pytest

from refold.store.interface import ANY, Append, Claim, Refusal
from refold.store.verify import verify
from tests.store.support import everything, stream


def history(opened, location, seed):
    """All that three handles see as they append, erase and close at random."""
    chance, seen = random.Random(seed), []
    handles = [opened(location) for _ in range(3)]

    def append(store):
        name = stream(chance.randrange(8) + len(seen) // 100)
        return Append(
            name,
            chance.choice([ANY, ANY, ANY, store.head(name), 0]),
            len(seen),
            chance.choice([b"", b"[1]", b"x" * 5000]),
            {bytes([chance.randrange(5)]): chance.choice([None, b"", b"%d" % len(seen)])},
            chance.choice(list(Claim)),
            chance.choice([None, (chance.choice("qr"), chance.randrange(9))]),
        )

    for _ in range(200):
        store = handles[index := chance.randrange(3)]
        if (roll := chance.random()) < 0.05:
            store.close()
            store = handles[index] = opened(location)
        elif roll < 0.08:
            try:
                seen.append(store.erase({append(store).stream: ANY}, 0))
            except Refusal as refusal:
                seen.append(repr(refusal))
        batches = [[append(store) for _ in range(chance.randint(1, 2))] for _ in range(3)]
        seen.append(repr(store.commit(batches)))
        seen.append((sorted(store.poked()), store.rows(b"", b"z", 9), store.busy()))
        if chance.random() < 0.3:
            seen.append((store.due("qr", 6, 5), store.queues()))
    records = [(r.stream, r.seq, r.time, r.body, r.previous) for r in everything(store)]
    assert verify(store).ok
    return [*seen, *records]


@pytest.mark.parametrize("seed", range(2))
def test_the_back_ends_agree_on_a_random_history(opened, path, postgres_url, seed):
    assert history(opened, path, seed) == history(opened, postgres_url, seed)
