"""Hearing of other hosts' commits. It only shortens waits: nothing depends on a notification."""

import threading
from contextlib import closing, suppress

from refold.store.interface import StoreError
from refold.store.postgres.server import Server


class Listener:
    def __init__(self, server: Server) -> None:
        self._server = server
        self._news = threading.Condition()
        self._thread: threading.Thread | None = None
        self.count = 0
        """Grows whenever the log may have."""

    def wait(self, count: int, timeout: float) -> None:
        with self._news:
            if self._thread is None:
                self._thread = threading.Thread(target=self._run, name="refold-listen", daemon=True)
                self._thread.start()
            self._news.wait_for(lambda: self.count != count, timeout)

    def ring(self) -> None:
        with self._news:
            self.count += 1
            self._news.notify_all()

    def _run(self) -> None:
        while not self._server.closed.is_set():
            with suppress(StoreError):
                self._listen()
            self._server.closed.wait(0.25)

    def _listen(self) -> None:
        server = self._server
        # Leased, because a frozen listener would fill the server's queue of notifications.
        with closing(server.connect(leased=True)) as connection, server.explained(connection):
            connection.execute("LISTEN refold")
            self.ring()
            while not server.closed.is_set():
                for _ in connection.notifies(timeout=min(server.lease / 5, 0.5)):
                    self.ring()
                connection.execute("SELECT 1")
