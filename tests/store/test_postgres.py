"""What only a log behind a network has to get right."""

import select
import signal
import socket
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
                if source is client and self.cut_at and self.cut_at in data:
                    self.cut_at, self.cuts = None, self.cuts + 1
                    if self.deliver:
                        upstream.sendall(data)
                        upstream.recv(2**16)
                    return  # the server is not told, and keeps the session and its lock
                (upstream if source is client else client).sendall(data)

    def close(self):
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
    sql(postgres_url, "UPDATE refold.log SET version = 2")
    with pytest.raises(StoreError, match="has format 2"):
        opened(postgres_url)


@pytest.mark.parametrize(
    "template",
    [
        "postgresql://refold:hunter2@{place}/postgres",
        "postgresql://refold@{place}/postgres?password=hunter2",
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
