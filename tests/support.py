"""What the runtime's tests share: scripted agents, a count of effects, and real kills."""

import itertools
import json
import multiprocessing
import os
import signal
import threading
from pathlib import Path

from refold import Agent
from refold.actors import runtime
from refold.testing import Call, FunctionModel, Reply, ScriptedModel

PATIENCE = 60
processes = multiprocessing.get_context("forkserver")
processes.set_forkserver_preload(["refold", "psycopg", "pytest", "hypothesis", "tests.support"])


def calling(name, /, **arguments):
    return Reply(calls=[Call(name, arguments)])


def scripted(*replies, name="agent", **options):
    return Agent(name, ScriptedModel(replies), **options)


def watched(*replies, name="agent", **options):
    """A scripted agent, and the list that its requests go to."""
    requests = []

    async def answer(request):
        requests.append(request)
        return replies[request.iteration]

    return Agent(name, FunctionModel(answer), **options), requests


def texts(messages):
    return [message.text for message in messages]


def results(log, run_id):
    return [message.parts[0] for message in log.messages(run_id) if message.role == "tool"]


def result_texts(log, run_id):
    return [result.text for result in results(log, run_id)]


def tags(log, run_id):
    return [entry.event.tag for entry in log.events(run_id)]


def assert_sendable(messages):
    """Each call has exactly one result, directly after it, and nothing else is a result."""
    expected = []
    for message in messages:
        if expected:
            assert message.role == "tool"
            assert message.parts[0].call_id == expected.pop(0)
        else:
            assert message.role != "tool"
            expected = [call.id for call in message.calls]
            assert len(set(expected)) == len(expected)
    assert not expected


class Gate:
    """Holds a tool or a model at a point until the test lets it through."""

    def __init__(self, events=threading):
        self._reached, self._opened = events.Event(), events.Event()

    def pass_through(self):
        self._reached.set()
        assert self._opened.wait(PATIENCE)

    def arrive(self):
        self._reached.set()

    def wait(self):
        assert self._reached.wait(PATIENCE)

    def open(self):
        self._opened.set()


class Ledger:
    """Effects, counted in a file, so that the count outlives the process that made them."""

    def __init__(self, path):
        self.path = Path(path)
        self.path.touch()

    def add(self, kind, detail=None):
        with self.path.open("a") as file:
            file.write(json.dumps([kind, detail]) + "\n")

    def __getitem__(self, kind):
        entries = map(json.loads, self.path.read_text().splitlines())
        return [detail for found, detail in entries if found == kind]


def die():
    os.kill(os.getpid(), signal.SIGKILL)


def in_child(function, *arguments):
    """Run a module's function in a child process, and say whether it was killed."""
    child = processes.Process(target=function, args=arguments)
    child.start()
    try:
        child.join(PATIENCE)
        assert child.exitcode in (0, -signal.SIGKILL)
        return child.exitcode != 0
    finally:
        child.kill()


class Intercepted:
    """A real store, some of whose methods go through `wrappers[name](method, *arguments)`."""

    def __init__(self, store, wrappers):
        self._store, self._wrappers = store, wrappers

    def __getattr__(self, name):
        method = getattr(self._store, name)
        if name not in self._wrappers:
            return method
        return lambda *arguments: self._wrappers[name](method, *arguments)


def intercept(patch, **wrappers):
    """Have runtimes open their stores through wrappers. `patch` is a `setattr`."""
    real = runtime.open_store
    patch(runtime, "open_store", lambda *a, **k: Intercepted(real(*a, **k), wrappers))


def _play_until(moment, play, location, ledger):
    moments = itertools.count()

    def commit(real, batches):
        if next(moments) == moment:
            die()
        outcome = real(batches)
        if next(moments) == moment:
            die()
        return outcome

    intercept(setattr, commit=commit)
    play(location, ledger)


def killed_at_every_commit(play, new_location, folder):
    """For a kill before and after each commit of `play(location, ledger)`, and then for none:
    play it again to its end, and yield the location, the ledger and what it returned."""
    for moment in itertools.count():
        location, ledger = new_location(), Ledger(folder / f"ledger-{moment}")
        killed = in_child(_play_until, moment, play, location, ledger)
        yield location, ledger, play(location, ledger)
        if not killed:
            assert moment >= 4
            return
