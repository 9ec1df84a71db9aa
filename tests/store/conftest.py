import subprocess
import sys
import textwrap
from pathlib import Path

import pytest

from refold.store.opening import open_store
from tests.postgres import postgres_server, postgres_url  # noqa: F401

PRELUDE = """
import os, signal, sys
from refold.store.interface import *
from refold.store.opening import open_store
from tests.store.support import *
location = sys.argv[1]
def say(*words): print(*words, flush=True)
"""


@pytest.fixture
def path(tmp_path):
    return tmp_path / "log"


@pytest.fixture(params=["lmdb", "postgres"])
def location(request, path):
    return path if request.param == "lmdb" else request.getfixturevalue("postgres_url")


@pytest.fixture
def opened():
    """Opens handles, and closes them after the test."""
    handles = []

    def open_handle(location, create=True):
        handles.append(open_store(location, create=create))
        return handles[-1]

    yield open_handle
    for handle in handles:
        handle.close()


@pytest.fixture
def store(location, opened):
    return opened(location)


@pytest.fixture
def other(store, location, opened):
    return opened(location)


class Child(subprocess.Popen):
    def hear(self):
        return self.stdout.readline().strip()

    def tell(self, line=""):
        print(line, file=self.stdin, flush=True)

    def end(self):
        self.kill()
        self.wait()


@pytest.fixture
def spawn():
    """Runs code in processes that have the log's `location`, and ends them after the test."""
    children = []

    def start(location, code):
        command = [sys.executable, "-c", PRELUDE + textwrap.dedent(code), str(location)]
        pipe, root = subprocess.PIPE, Path(__file__).parents[2]
        children.append(Child(command, stdin=pipe, stdout=pipe, text=True, cwd=root))
        return children[-1]

    yield start
    for child in children:
        with child:
            child.kill()
