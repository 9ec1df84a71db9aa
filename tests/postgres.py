"""A private PostgreSQL server on loopback, and a fresh database in it for each test.

Import the fixtures `postgres_server` and `postgres_url` into a `conftest.py` to use them.
"""

import itertools
import os
import pwd
import shutil
import signal
import socket
import subprocess
import tempfile
import time
from importlib.util import find_spec
from pathlib import Path

import pytest

PASSWORD = "correct-horse-4711"


def programs():
    """The folder of the newest server installed, or None."""
    debian = sorted(
        Path("/usr/lib/postgresql").glob("*/bin/initdb"), key=lambda p: float(p.parts[-3])
    )
    found = debian[-1] if debian else shutil.which("initdb")
    return Path(found).resolve().parent if found else None


class PostgresServer:
    def __init__(self):
        self._programs = programs()
        self._folder = Path(tempfile.mkdtemp(prefix="refold-postgres-"))
        self._names = (f"log_{number}" for number in itertools.count())
        self._process = None
        self._as_user = {}
        (self._folder / "password").write_text(PASSWORD)
        if os.geteuid() == 0:  # which the server refuses to run as
            user = pwd.getpwnam("nobody")
            self._as_user = {"user": user.pw_uid, "group": user.pw_gid, "extra_groups": []}
            os.chown(self._folder, user.pw_uid, user.pw_gid)
            os.chown(self._folder / "password", user.pw_uid, user.pw_gid)
        with socket.create_server(("127.0.0.1", 0)) as probe:
            self.port = probe.getsockname()[1]
        options = "-D data -U refold -A scram-sha-256 --pwfile password -E UTF8 --no-locale -N"
        subprocess.run(
            [self._programs / "initdb", *options.split()],
            cwd=self._folder,
            check=True,
            stdout=subprocess.DEVNULL,
            **self._as_user,
        )

    def url(self, database):
        return f"postgresql://refold:{PASSWORD}@127.0.0.1:{self.port}/{database}"

    def new_database(self):
        name = next(self._names)
        sql(self.url("postgres"), f"CREATE DATABASE {name}")
        return self.url(name)

    def drop_database(self, url):
        sql(self.url("postgres"), f"DROP DATABASE {url.rpartition('/')[2]} WITH (FORCE)")

    def start(self):
        import psycopg

        output = self._folder / "server.log"
        options = f"-D data -h 127.0.0.1 -p {self.port} -c unix_socket_directories="
        with output.open("ab") as log:
            self._process = subprocess.Popen(
                [self._programs / "postgres", *options.split()],
                cwd=self._folder,
                stdout=log,
                stderr=log,
                **self._as_user,
            )
        while self._process.poll() is None:
            try:
                sql(self.url("postgres"), "SELECT 1")
                return
            except psycopg.OperationalError:
                time.sleep(0.02)
        raise RuntimeError(f"PostgreSQL did not start:\n{output.read_text()}")

    def stop(self, *, crash=False):
        """With `crash` there is no checkpoint, and the next start recovers from the WAL."""
        self._process.send_signal(signal.SIGQUIT if crash else signal.SIGINT)
        self._process.wait()

    def restart(self, *, crash=False):
        self.stop(crash=crash)
        self.start()

    def __enter__(self):
        self.start()
        return self

    def __exit__(self, *_):
        self.stop(crash=True)
        shutil.rmtree(self._folder)


def sql(url, query, *parameters):
    """Run one statement behind the store's back, and return its rows."""
    import psycopg

    with psycopg.connect(url, autocommit=True) as connection:
        cursor = connection.execute(query, parameters or None)
        return cursor.fetchall() if cursor.description else []


@pytest.fixture(scope="session")
def postgres_server():
    if programs() is None or find_spec("psycopg") is None:
        reason = "needs PostgreSQL's server (Debian: postgresql) and refold's postgres extra"
        if os.environ.get("CI") == "true":
            pytest.fail(reason)
        pytest.skip(reason)
    with PostgresServer() as server:
        yield server


@pytest.fixture
def postgres_url(postgres_server):
    url = postgres_server.new_database()
    yield url
    postgres_server.drop_database(url)
