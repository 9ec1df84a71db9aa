"""Each proof at a tiny size, and a planted fault that it must notice."""

import shutil

import pytest

from proofs import checks, cluster, kills, soak, sync_order
from tests.postgres import PostgresServer

needs_strace = pytest.mark.skipif(not shutil.which("strace"), reason="needs strace")


def test_p2_random_kills_repeat_nothing_and_a_repeat_would_show(tmp_path):
    assert list(kills.prove(tmp_path, 6)) == []
    world = kills.world_in(tmp_path)
    ticket = min(world.ledger.read("email"))
    for kind in ("pay", "email", "model-1"):
        world.ledger.add(kind, ticket, "again")
    world.ledger.add("acknowledged", -1)
    found = "\n".join(checks.violations(world))
    assert f"pay happened 2 times for ticket {ticket}" in found
    assert f"the email of ticket {ticket} arrived 2 times" in found
    assert f"model-1 of ticket {ticket} is recorded as" in found
    assert "ticket -1 is in the ledger, but has no completed run" in found


@pytest.mark.usefixtures("postgres_server")  # for its skip: the server that restarts is another
def test_p3_a_cluster_rides_out_its_faults_and_a_lost_effect_would_show(tmp_path):
    with PostgresServer() as server:
        world = cluster.world_on(server, tmp_path)
        assert list(cluster.prove_on(server, world, 40)) == []
        (tmp_path / "ship").unlink()
        assert "P2: ship happened 0 times for ticket 0" in checks.violations(world, frozen=True)


@needs_strace
def test_p1_the_sync_precedes_each_effect(tmp_path):
    assert list(sync_order.prove(tmp_path, 2)) == []


@needs_strace
@pytest.mark.parametrize("option", ["sync", "metasync"])
def test_a_log_that_is_not_synced_shows_in_the_trace(tmp_path, option):
    careless = f"""
import lmdb
real = lmdb.open
lmdb.open = lmdb.Environment = lambda *a, **k: real(*a, **k | {{"{option}": False}})
"""
    found = list(sync_order.prove(tmp_path, 1, careless))
    assert len(found) == sync_order.EFFECTS_EACH
    assert all("came before its cause was synced" in each for each in found)


def test_p8_a_soak_leaves_no_actor_and_growth_would_show(tmp_path):
    world = soak.world_in(tmp_path)
    samples = soak.soak(world, 300)
    assert list(checks.violations(world)) == []
    assert [sample["actors"] for sample in samples] == [0] * 10
    first = samples[0]
    assert list(soak.growth([first, first])) == []
    for name in soak.SLACK:
        (found,) = soak.growth([first, first | {name: first[name] + 10}])
        assert f"{name} grew" in found
    (found,) = soak.growth([first | {"steps_per_s": 100}, first | {"steps_per_s": 89}])
    assert "fell from 100 to 89" in found
