"""What only a log behind a network has to get right."""

import os
import select
import signal
import socket
import tempfile
import threading
import traceback
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

import pytest

from refold.events.errors import MissingExtra
from refold.store import opening
from refold.store.interface import Held, StoreError
from refold.store.opening import open_store, printable
from refold.store.postgres import server
from refold.store.postgres import store as postgres_store
from refold.store.verify import verify
from tests.postgres import PASSWORD, sql
from tests.store.support import A, B, guest, hold, put, release, until


class Relay:
    """Passes connections on to the test's server, and can cut one at a chosen message."""

    def __init__(self, port):
        self.port, self.cut_at, self.deliver, self.cuts = port, None, False, 0
        self.listener = socket.create_server(("127.0.0.1", 0))
        self.abandoned = []
        self.flowing = threading.Event()
        self.flowing.set()
        threading.Thread(target=self._accept, daemon=True).start()

    def _accept(self):
        with suppress(OSError):
            while True:
                client, _ = self.listener.accept()
                threading.Thread(target=self._pass_on, args=[client], daemon=True).start()

    def _pass_on(self, client):
        upstream = socket.create_connection(("127.0.0.1", self.port))
        self.abandoned.append(upstream)
        with client, suppress(OSError, ValueError):
            while True:
                source = select.select([client, upstream], [], [])[0][0]
                if not (data := source.recv(2**16)):
                    return
                self.flowing.wait()
                if source is client and self.cut_at and self.cut_at in data:
                    self.cut_at, self.cuts = None, self.cuts + 1
                    if self.deliver:
                        upstream.sendall(data)
                        upstream.recv(2**16)
                    return  # the server is not told, and keeps the session and its lock
                (upstream if source is client else client).sendall(data)

    def close(self):
        self.flowing.set()
        with suppress(OSError):
            self.listener.shutdown(socket.SHUT_RDWR)
        for each in self.listener, *self.abandoned:
            each.close()


@pytest.mark.parametrize("deliver", [True, False])
def test_p2_a_commit_whose_connection_is_lost_happens_exactly_once(
    postgres_server, postgres_url, opened, deliver
):
    relay = Relay(postgres_server.port)
    port = relay.listener.getsockname()[1]
    store = opened(postgres_url.replace(f":{postgres_server.port}/", f":{port}/") + "?lease=3000")
    try:
        put(store, hold(A))
        relay.cut_at, relay.deliver = b"in doubt", deliver
        size, refusal = store.commit([[hold(A, body=b"in doubt")], [guest(B, 5)]])
        assert (relay.cuts, size, refusal.stream, store.head(A)) == (1, 2, B, 2)
        assert (put(store, hold(A, 2)), verify(store).ok) == (3, True)
        store.close()
    finally:
        relay.close()


def test_p3_a_frozen_owner_is_taken_over_and_can_then_append_nothing(postgres_url, opened, spawn):
    store = opened(postgres_url)
    owner = spawn(
        postgres_url + "?lease=0.5",
        """
        store = open_store(location, create=False)
        store.serve("q")
        say(put(store, hold(A), hold(B)))
        input()
        say(*(type(result).__name__ for result in store.commit([[hold(A, 1)], [hold(B)]])))
        say(put(store, hold(B, 2)))
        input()
        """,
    )
    assert owner.hear() == "2"
    owner.send_signal(signal.SIGSTOP)
    assert until(lambda: store.due(["q"], 0, 9)) == [("q", A), ("q", B)]
    assert not store.served("q")
    put(store, hold(A, 1, b""), release(B, 1))
    owner.send_signal(signal.SIGCONT)
    owner.tell()
    assert (owner.hear(), owner.hear()) == ("Held Held", "4")
    assert store.served("q")


def end_sessions(url, name):
    query = "SELECT pg_terminate_backend(pid, 5000) FROM pg_stat_activity WHERE application_name=%s"
    assert sql(url, query, name)


def test_p2_an_owner_whose_sessions_are_ended_keeps_its_streams(postgres_url, opened):
    store, other = opened(postgres_url + "?lease=600&application_name=a"), opened(postgres_url)
    store.serve("q")
    put(store, hold(A))
    end_sessions(postgres_url, "a")
    assert (other.due(["q"], 0, 9), other.queues(), other.served("q")) == ([], [], True)
    with pytest.raises(Held):
        put(other, hold(A, 1))
    assert put(store, hold(A, 1)) == 2
    store.close()
    assert other.due(["q"], 0, 9) == [("q", A)]


def test_p2_an_outage_longer_than_the_lease_costs_nobody_their_streams(postgres_url, opened):
    first, second = (opened(postgres_url + "?lease=600&application_name=a") for _ in range(2))
    put(first, hold(A))
    put(second, hold(B))
    end_sessions(postgres_url, "a")
    sql(postgres_url, "UPDATE refold_store.writers SET heard = now() - interval '1 hour'")
    put(first, hold(A, 1))
    renewed = "SELECT count(*) FROM refold_store.writers WHERE now() < heard + lease"
    assert sql(postgres_url, renewed) == [(2,)]
    with pytest.raises(Held):
        put(first, hold(B, 1))


HOLD_A = "store = open_store(location, create=False); say(put(store, hold(A))); input()"


@pytest.mark.parametrize("elsewhere", ["no file", "another boot"])
def test_p3_a_death_that_cannot_be_proved_takes_a_lease(
    postgres_url, opened, spawn, monkeypatch, tmp_path, elsewhere
):
    store, owner = opened(postgres_url), spawn(postgres_url + "?lease=600", HOLD_A)
    assert owner.hear() == "1"
    owner.end()
    if os.path.exists("/proc/sys/kernel/random/boot_id"):  # noqa: PTH110
        assert until(lambda: store.due(["q"], 0, 9)) == [("q", A)]
    if elsewhere == "no file":
        monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    else:
        sql(postgres_url, "UPDATE refold_store.writers SET mark = 'x' || mark")
    assert (store.due(["q"], 0, 9), store.busy()) == ([], True)
    sql(postgres_url, "UPDATE refold_store.writers SET lease = '0.1 s'")
    assert until(lambda: store.due(["q"], 0, 9)) == [("q", A)]
    put(opened(postgres_url + "?lease=0.2"), guest(B))
    until(
        lambda: sql(postgres_url, "SELECT 1 FROM refold_store.heads WHERE owner = 0 AND wake = 0")
    )


def test_a_role_that_may_only_read_sees_what_the_dead_left(postgres_url, opened, spawn):
    opened(postgres_url)
    sql(
        postgres_url,
        f"""CREATE ROLE auditor LOGIN PASSWORD '{PASSWORD}';
        ALTER ROLE auditor SET default_transaction_read_only = on;
        GRANT USAGE ON SCHEMA refold_store TO auditor;
        GRANT SELECT ON ALL TABLES IN SCHEMA refold_store TO auditor""",
    )
    owner = spawn(postgres_url + "?lease=0.5", HOLD_A)
    assert owner.hear() == "1"
    owner.end()
    reader = opened(postgres_url.replace("//refold", "//auditor"), create=False)
    assert until(reader.queues) == ["q"]
    assert (reader.due(["q"], 0, 9), reader.served("q")) == ([("q", A)], False)


def test_the_log_shadows_no_table_of_a_role_named_refold(postgres_url, opened):
    sql(postgres_url, "CREATE TABLE records AS SELECT 'mine' AS whose")
    put(opened(postgres_url), guest(A))
    assert sql(postgres_url, "SELECT * FROM records") == [("mine",)]


def test_a_schema_that_was_made_for_the_role_is_used(postgres_url, opened):
    sql(postgres_url, f"CREATE ROLE modest LOGIN PASSWORD '{PASSWORD}'")
    sql(
        postgres_url,
        "CREATE SCHEMA refold_store AUTHORIZATION modest; CREATE TABLE refold_store.notes ()",
    )
    assert put(opened(postgres_url.replace("//refold", "//modest")), guest(A)) == 1


def test_a_refused_login_is_not_waited_out(postgres_url, opened):
    sql(postgres_url, f"CREATE ROLE rotated SUPERUSER LOGIN PASSWORD '{PASSWORD}'")
    store = opened(postgres_url.replace("//refold", "//rotated") + "?application_name=a")
    sql(postgres_url, "ALTER ROLE rotated PASSWORD 'another'")
    end_sessions(postgres_url, "a")
    with pytest.raises(StoreError, match="password authentication failed") as raised:
        store.size()
    assert not isinstance(raised.value, server.Unreachable)


@pytest.fixture
def relayed(postgres_server, postgres_url, opened):
    relay = Relay(postgres_server.port)
    port = relay.listener.getsockname()[1]
    yield relay, opened(postgres_url.replace(f":{postgres_server.port}/", f":{port}/"))
    relay.close()


def test_a_frozen_server_is_an_error(relayed, monkeypatch):
    relay, store = relayed
    put(store, hold(A))
    monkeypatch.setattr(server, "PATIENCE_SECONDS", 0.2)
    relay.flowing.clear()
    with pytest.raises(StoreError, match="does not answer"):
        store.size()
    relay.flowing.set()
    monkeypatch.undo()
    assert store.size() == 1


def test_closing_waits_for_no_frozen_server_and_ends_the_calls_that_do(relayed):
    relay, store = relayed
    put(store, hold(A))
    relay.flowing.clear()
    with ThreadPoolExecutor(3) as pool:
        calls = [pool.submit(store.size), pool.submit(put, store, hold(A, 1))]
        until(store._session._lock.locked)
        pool.submit(store.close).result(20)
        assert all(isinstance(call.exception(20), StoreError) for call in calls)


def test_calls_share_one_deadline(monkeypatch):
    monkeypatch.setattr(server, "PATIENCE_SECONDS", 0.3)
    away, attempts = server.Server("postgresql://127.0.0.1/unused"), []

    def attempt():
        attempts[-1] += 1
        raise server.Unreachable("away")

    for _ in range(2):
        attempts.append(0)
        with pytest.raises(StoreError, match="away"):
            away.patiently(attempt, away.reading)
    assert attempts[0] > attempts[1] == 1


def test_a_timeout_for_connecting_comes_from_the_url_or_else_the_environment(monkeypatch):
    monkeypatch.setenv("PGCONNECT_TIMEOUT", "3")
    urls = ["postgresql:///a", "postgresql:///a?connect_timeout=4"]
    assert [server.parse(url)[0]["connect_timeout"] for url in urls] == ["3", "4"]


def test_a_bad_option_is_named():
    with pytest.raises(StoreError, match="the option 'schema'"):
        open_store("postgresql://127.0.0.1/log?sslmode=disable&schema=public", create=True)


@pytest.mark.parametrize(
    "location",
    [
        "host=127.0.0.1 password=hunter2",
        "Server=127.0.0.1;Pwd=hunter2",
        '"postgresql://ann:hunter2@127.0.0.1/log"',
        "jdbc:postgresql://127.0.0.1/log?password=hunter2",
        "URL=postgres://ann:hunter2@127.0.0.1/log",
        "postgresql//ann:hunter2@127.0.0.1/log",
        "ann:hunter2@127.0.0.1/log",
    ],
)
def test_what_is_nearly_a_url_is_not_taken_for_a_folder(location, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with pytest.raises(StoreError, match="does not start with 'postgresql://'") as raised:
        open_store(location, create=True)
    assert "hunter2" not in str(raised.value) + printable(location)
    assert not list(tmp_path.iterdir())


def test_an_idle_owner_outlives_its_lease(postgres_url, opened):
    store, other = opened(postgres_url + "?lease=0.5"), opened(postgres_url)
    put(store, hold(A))
    session = "SELECT pid FROM pg_locks WHERE locktype = 'advisory'"
    before = sql(postgres_url, session)
    other.wait(1, 1.2)
    assert sql(postgres_url, session) == before
    with pytest.raises(Held):
        put(other, hold(A))


@pytest.mark.parametrize("crash", [False, True])
def test_p3_calls_ride_out_a_restart_and_owners_keep_their_streams(
    postgres_server, postgres_url, opened, crash
):
    idle, store = opened(postgres_url + "?lease=600"), opened(postgres_url)
    put(idle, hold(A))
    put(store, hold(B))
    with ThreadPoolExecutor(2) as pool:
        postgres_server.stop(crash=crash)
        calls = [pool.submit(put, store, hold(B, 1)), pool.submit(store.wait, 2, 60)]
        postgres_server.start()
        assert [call.result() for call in calls] == [3, 3]
    assert store.due(["q"], 0, 9) == []
    assert put(idle, hold(A, 1)) == 4


def test_a_server_that_stays_away_is_an_error(postgres_server, postgres_url, opened, monkeypatch):
    monkeypatch.setattr(server, "PATIENCE_SECONDS", 0.05)
    store = opened(postgres_url)
    put(store, hold(A))
    postgres_server.stop()
    try:
        with pytest.raises(StoreError, match="cannot use the log at postgresql://127"):
            put(store, hold(A, 1))
    finally:
        postgres_server.start()
    assert put(store, hold(A, 1)) == 2


def test_a_notification_ends_a_wait(postgres_url, opened, monkeypatch):
    monkeypatch.setattr(postgres_store, "POLL_SECONDS", 3600)
    store, other = opened(postgres_url), opened(postgres_url)
    with ThreadPoolExecutor(1) as pool:
        waiting = pool.submit(store.wait, 0, 20)
        until(lambda: store._listener.count)
        put(other, guest(A))
        assert waiting.result(10) == 1


def test_commits_are_synchronous_whatever_the_database_says(postgres_url, opened):
    database = postgres_url.rpartition("/")[2]
    sql(postgres_url, f"ALTER DATABASE {database} SET synchronous_commit = off")
    session = opened(postgres_url)._session
    assert session.run(lambda c: c.execute("SHOW synchronous_commit").fetchone()) == ("on",)


def test_a_newer_format_is_refused(postgres_url, opened):
    opened(postgres_url)
    sql(postgres_url, "UPDATE refold_store.log SET version = 2")
    with pytest.raises(StoreError, match="has format 2"):
        opened(postgres_url)


@pytest.mark.parametrize(
    "template",
    [
        "postgresql://refold:hunter2@{place}/postgres",
        "postgresql://refold@{place}/postgres?password=hunter2",
        "postgresql://refold@{place}/postgres?password=a&hunter2=b",
        "postgresql://refold:{right}@{place}/absent",
        "postgresql://refold:hunter2%zz@{place}/postgres",
        "postgresql://refold:hunter2@{place}/postgres?no_such_option=1",
        "postgresql://refold:hunter2@{place}/postgres?lease=soon",
        "postgresql://refold:a@hunter2@{place}/postgres",
        "postgresql://refold:hunter2/a@{place}/postgres",
        "postgresql://refold:hunter2?a@{place}/postgres",
        "postgresql+psycopg://refold:hunter2@{place}/postgres",
        "postgresql:/refold:hunter2@{place}/postgres",
    ],
)
def test_a_password_is_in_no_error(postgres_server, template):
    url = template.format(place=f"127.0.0.1:{postgres_server.port}", right=PASSWORD)
    with pytest.raises(StoreError) as raised:
        open_store(url, create=True)
    shown = "".join(traceback.format_exception(raised.value)) + printable(url)
    assert "hunter2" not in shown
    assert PASSWORD not in shown


def test_the_extra_is_named_when_it_is_missing(monkeypatch):
    monkeypatch.setattr(opening, "find_spec", lambda name: None)
    with pytest.raises(MissingExtra, match=r"refold\[postgres\]"):
        open_store("postgresql://127.0.0.1/log", create=False)
