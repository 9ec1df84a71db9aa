import json
import os
import socket
import subprocess
import sys
from contextlib import closing, contextmanager
from http.client import HTTPConnection
from pathlib import Path

import pytest

from refold import open_log

HERE = Path(__file__).parent
QUESTION = {"text": "Refund A7"}


class Worker:
    """Sends each request to one worker, by connecting until that one answers."""

    def __init__(self, port, unlike=None):
        self._port, self.pid = port, unlike
        while self.pid == unlike:
            connection, self.pid = self._connect()
            connection.close()

    def _connect(self):
        connection = HTTPConnection("127.0.0.1", self._port, timeout=60)
        connection.request("GET", "/worker")
        return connection, json.load(connection.getresponse())

    @contextmanager
    def open(self, method, path, body=None, user="acme-manager", after=None):
        headers = {"Authorization": f"Bearer {user}", "Content-Type": "application/json"}
        headers |= {"Last-Event-ID": after} if after else {}
        connection, pid = self._connect()
        while pid != self.pid:
            connection.close()
            connection, pid = self._connect()
        with closing(connection):
            connection.request(method, path, body and json.dumps(body), headers)
            with connection.getresponse() as response:
                yield response

    def status(self, *request, **options):
        with self.open(*request, **options) as response:
            return response.status

    def stream(self, *request, **options):
        with self.open(*request, **options) as response:
            return list(events(response))

    def pending(self, run_id, **options):
        with self.open("GET", "/pending", **options) as response:
            return [item for item in json.load(response) if item["run_id"] == str(run_id)]


def events(response):
    assert response.status == 200
    fields = {}
    for line in response:
        name, _, value = line.decode().rstrip("\n").partition(": ")
        if name:
            fields[name] = json.loads(value) if name == "data" else value
        elif fields:
            yield fields
            fields = {}


def text(stream):
    return "".join(event["data"] for event in stream if event["event"] == "text")


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("service")


@pytest.fixture(scope="module")
def workers(folder):
    paths = os.pathsep.join(map(str, (HERE, HERE.parents[1] / "examples")))
    with socket.create_server(("127.0.0.1", 0)) as listening:
        fd, port = listening.fileno(), listening.getsockname()[1]
        options = f"held_service:app --workers 2 --fd {fd} --log-level warning".split()
        server = subprocess.Popen(
            [sys.executable, "-m", "uvicorn", *options],
            pass_fds=[fd],
            cwd=folder,
            env=os.environ | {"PYTHONPATH": paths, "REFOLD_LOG": "log"},
        )
    try:
        yield (first := Worker(port)), Worker(port, unlike=first.pid)
    finally:
        server.terminate()
        server.wait(30)


def id_of(folder, name):
    with open_log(folder / "log", account="acme") as log:
        return log.run(name).run_id


def test_a_reply_streams_from_one_worker_and_is_resumed_and_approved_on_the_other(workers, folder):
    one, other = workers
    (folder / "hold").touch()
    with one.open("PUT", "/runs/r1", QUESTION) as response:
        first = next(events(response))
    assert first["data"] == "I will"  # while the model is still writing

    with other.open("GET", "/runs/r1", after=first["id"]) as response:
        (folder / "hold").unlink()
        *rest, end = events(response)
    assert text([first, *rest]) == "I will ask for a refund."
    assert end["data"]["status"] == "waiting"

    (item,) = other.pending(id_of(folder, "r1"))
    assert item["arguments"] == {"order": "A7", "cents": 1200}
    assert other.status("POST", f"/pending/{item['id']}", {"approve": True}) == 204
    after = one.stream("GET", "/runs/r1", after=rest[-1]["id"])
    assert (after[0]["event"], text(after)) == ("working", "That is settled.")
    assert after[-1]["data"] == {"status": "completed", "output": "That is settled."}

    assert one.status("POST", f"/pending/{item['id']}", {"approve": True}) == 204
    assert one.status("POST", f"/pending/{item['id']}", {"approve": False}) == 409
    with open_log(folder / "log", account="acme") as log:
        assert [entry.event.tag for entry in log.events("r1")].count("tool_started") == 1


def test_a_request_sent_again_joins_its_run(workers):
    one, other = workers
    once = one.stream("PUT", "/runs/r2", QUESTION)
    assert text(other.stream("PUT", "/runs/r2", QUESTION)) == text(once) != ""
    assert other.status("PUT", "/runs/r2", {"text": "Something else"}) == 409


def test_p9_only_an_accounts_own_manager_sees_and_decides_its_calls(workers, folder):
    one, other = workers
    one.stream("PUT", "/runs/r3", QUESTION, user="acme-customer")
    run_id = id_of(folder, "r3")
    (item,) = one.pending(run_id)
    decide = "POST", f"/pending/{item['id']}", {"approve": True}
    assert other.pending(run_id, user="globex-manager") == []
    for name in ("r3", run_id):
        assert other.status("GET", f"/runs/{name}", user="globex-manager") == 404
    assert other.status("PUT", f"/runs/{run_id}", QUESTION, user="globex-manager") in (404, 409)
    assert other.status(*decide, user="globex-manager") == 404
    assert other.status(*decide, user="acme-customer") == 403
    assert other.status(*decide, user="nobody") == 401
    assert one.pending(run_id) == [item]


def test_a_malformed_last_event_id_is_refused_before_the_stream_starts(workers):
    workers[0].stream("PUT", "/runs/r4", QUESTION)
    assert workers[1].status("GET", "/runs/r4", after="junk") == 400
