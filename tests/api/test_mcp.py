import asyncio
import base64
import json
import os
import signal
import socket
import subprocess
import sys
import time
from contextlib import contextmanager
from pathlib import Path

import pytest

from refold import Agent, Image, InvalidInput, Runtime, Text
from refold.mcp import MCPError, MCPTools
from refold.providers.mcp_tools import Secrets, names_of
from refold.testing import Call, Reply, ScriptedModel

COMMAND = [sys.executable, str(Path(__file__).with_name("mcp_server.py"))]
SECRETS = ("hunter2-in-env", "hunter2-in-header", "hunter2-in-url", "hunter2-in-query")


class Web:
    """The server over HTTP. The test keeps the port, and refuses on it while the server is down."""

    def __init__(self, folder):
        self.folder, self.port = folder, 0
        self._reserve()
        self.port = self._socket.getsockname()[1]
        self.url = f"http://127.0.0.1:{self.port}/mcp"
        self.start()

    def _reserve(self):
        self._socket = socket.socket()
        self._socket.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        self._socket.bind(("127.0.0.1", self.port))

    def start(self):
        with self._socket as listening:
            listening.listen()
            fd = listening.fileno()
            self._child = subprocess.Popen(
                [*COMMAND, str(fd)], pass_fds=[fd], cwd=self.folder, stderr=subprocess.DEVNULL
            )

    def stop(self):
        self._child.kill()
        self._child.wait()
        self._socket.close()
        self._reserve()

    def __enter__(self):
        return self

    def __exit__(self, *exception):
        self.stop()
        self._socket.close()


@pytest.fixture(scope="module")
def web(tmp_path_factory):
    with Web(tmp_path_factory.mktemp("web")) as web:
        yield web


@pytest.fixture(scope="module", params=["stdio", "http"])
def tools(request, web):
    where = {"command": COMMAND, "env": {"SHOP_TOKEN": SECRETS[0]}}
    if request.param == "http":
        url = web.url.replace("//", f"//ann:{SECRETS[2]}@") + f"?api_key={SECRETS[3]}"
        where = {"url": url, "headers": {"X-Api-Key": SECRETS[1]}}
    with MCPTools("shop", trusted=True, **where) as tools:
        yield tools


@pytest.fixture
def rt(tmp_path):
    with Runtime(tmp_path / "log") as rt:
        yield rt


def agent_for(tools, name, **arguments):
    name = name if name.startswith("mcp__") else f"mcp__shop__{name}"
    return Agent("a", ScriptedModel([Reply(calls=[Call(name, arguments)]), "Done"]), tools=tools)


def call(rt, tools, name, **arguments):
    run = rt.run(agent_for(tools, name, **arguments), "Go")
    assert run.status == "completed", run
    return rt.log.messages(run.run_id)[2].parts[0]


def doubt(rt, tools, name, **arguments):
    (item,) = rt.run(agent_for(tools, name, **arguments), "Go").pending
    assert item.kind == "unknown_outcome"
    return item.reason


def alive(pid):
    try:
        os.kill(pid, 0)
    except ProcessLookupError:
        return False
    return True


def test_every_page_is_listed_and_a_trusted_servers_hints_count(tools):
    declared = {tool.name: (tool.definition.effect, tool.definition.approval) for tool in tools}
    assert len(declared) == 11
    assert declared["mcp__shop__pid"] == ("read", "never")
    assert declared["mcp__shop__echo"] == ("idempotent", "never")
    assert declared["mcp__shop__hang"] == ("once", "never")


def test_by_default_hints_are_ignored_and_nothing_runs_unapproved(rt, web, tmp_path):
    with MCPTools("shop", url=web.url) as tools:
        assert {(t.definition.effect, t.definition.approval) for t in tools} == {("once", "always")}
        run = rt.run(agent_for(tools, "pid", mark=str(tmp_path / "mark")), "Go")
        assert not (tmp_path / "mark").exists()
        rt.approve(run.pending[0].id, by="bo")
        assert rt.get(run.run_id).wait().status == "completed"
        assert (tmp_path / "mark").read_text() == "x"


def test_options_override_single_tools_and_a_misspelt_one_is_refused(web):
    with MCPTools("shop", url=web.url, trusted=True, options={"die": {"approval": True}}) as tools:
        assert [tool.name for tool in tools if tool.approval] == ["mcp__shop__die"]
    with pytest.raises(InvalidInput, match="no tool 'dye'"):
        MCPTools("shop", url=web.url, options={"dye": {"approval": True}}).open()


def test_names_are_sanitized_and_long_ones_end_in_a_hash():
    names = names_of("my shop", ["get.order", "x" * 50, "x" * 51])
    assert names["get.order"] == "mcp__my_shop__get_order"
    assert names["x" * 50] == "mcp__my_shop__" + "x" * 50
    assert names["x" * 51] == "mcp__my_shop__" + "x" * 45 + "_2a26"


def test_tools_whose_names_collide_are_each_reached(rt, tools):
    names = [tool.name for tool in tools if "a_b" in tool.name]
    assert "mcp__shop__a_b" not in names
    assert [call(rt, tools, name).content for name in names] == ["a.b", "a_b"]


def test_text_joins_and_images_reach_the_model(rt, tools):
    assert call(rt, tools, "echo", texts=["é", "b"]).content == "é\nb"
    assert call(rt, tools, "picture").content == (
        Text("Look"),
        Image("data:image/png;base64,aGk="),
        Text("[Content of type audio/wav is left out.]"),
    )


def test_a_large_result_arrives_whole(rt, tools):
    assert call(rt, tools, "echo", texts=["x" * 2_000_000]).content == "x" * 2_000_000


@pytest.mark.parametrize(
    ("texts", "data", "shown"),
    [
        ([], {"n": 1}, '{"n":1}'),
        (['{ "n": 1 }'], {"n": 1}, '{ "n": 1 }'),
        (["Found one"], {"n": 1}, 'Found one\n{"n":1}'),
        (["a", "2"], {"result": ["a", 2]}, "a\n2"),
    ],
)
def test_a_structured_result_is_shown_once(rt, tools, texts, data, shown):
    assert call(rt, tools, "data", texts=texts, data=data).content == shown


def test_a_servers_errors_are_error_results(rt, tools):
    failed, rejected = call(rt, tools, "fail"), call(rt, tools, "reject")
    assert (failed.is_error, failed.content) == (True, "no such order")
    assert rejected.is_error
    assert "refused the call: bad order" in rejected.content


@pytest.mark.parametrize("error", [False, True])
def test_credentials_never_reach_the_log_though_the_server_sends_them_back(rt, tools, error):
    assert "***" in call(rt, tools, "leak", error=error).content
    logged = repr(list(rt.log.follow(timeout=0)))
    assert "hunter2" not in logged
    assert base64.b64encode(f"ann:{SECRETS[2]}".encode()).decode() not in logged


def test_settings_that_are_no_secrets_stay_in_results():
    given = {"DESIGN_DIR": "/srv/design", "GIT_AUTHOR": "the shop", "DB": "pg://u:hunter2@db/x"}
    secrets, text = Secrets(given.items()), "/srv/design by the shop, hunter2"
    assert secrets.hide(text) == "/srv/design by the shop, ***"
    assert secrets.hide_all(text) == "*** by ***, ***"


@pytest.mark.parametrize("name", ["SHOP_API_KEYS", "SHOP_PWD", "SHOP_PAT"])
@pytest.mark.parametrize("secret", ["hunter2-hunter2", 'hun"ter\\2-é/hunter2'])
def test_a_secret_is_hidden_under_any_usual_name_and_inside_json(name, secret):
    hide = Secrets([(name, f"first-of-two,{secret}"), ("PWD", "/srv/shop")]).hide
    assert hide(f"{secret} in /srv/shop") == "*** in /srv/shop"
    assert hide(json.dumps([secret, json.dumps(secret)])) == json.dumps(["***", '"***"'])


def test_p2_a_child_that_dies_in_mid_call_leaves_doubt_and_is_started_again(rt, tmp_path):
    with MCPTools("shop", command=COMMAND, trusted=True) as tools:
        first = int(call(rt, tools, "pid").content)
        assert "gave no result" in doubt(rt, tools, "die", mark=str(tmp_path / "mark"))
        second = int(call(rt, tools, "pid").content)
        assert second != first
    assert (tmp_path / "mark").read_text() == "x"
    assert not alive(first) and not alive(second)


def test_a_child_that_died_idle_and_cannot_start_again_gives_a_plain_error(rt, tmp_path):
    script = tmp_path / "server.py"
    script.symlink_to(COMMAND[1])
    with MCPTools("shop", command=[sys.executable, script], trusted=True) as tools:
        os.kill(pid := int(call(rt, tools, "pid").content), signal.SIGKILL)
        while alive(pid):
            time.sleep(0.01)
        script.unlink()
        result = call(rt, tools, "picture")
        assert result.is_error
        assert "could not be reached" in result.content
        script.symlink_to(COMMAND[1])
        assert not call(rt, tools, "picture").is_error


@pytest.mark.parametrize("era", ["", "?legacy"])
def test_p2_over_http_a_death_in_mid_call_is_doubt_and_a_refused_connection_is_not(
    rt, tmp_path, era
):
    with Web(tmp_path) as web, MCPTools("shop", url=web.url + era, trusted=True) as tools:
        doubt(rt, tools, "die", mark=str(tmp_path / "mark"))
        web.stop()
        assert "could not be reached" in call(rt, tools, "picture").content
        web.start()
        assert not call(rt, tools, "picture", mark=str(tmp_path / "mark")).is_error
    assert (tmp_path / "mark").read_text() == "xx"


@contextmanager
def answering(web, status):
    (web.folder / "status").write_text(str(status))
    try:
        yield
    finally:
        (web.folder / "status").unlink()


def test_p2_a_gateways_timeout_is_doubt_and_its_refusal_is_not(rt, web):
    with MCPTools("shop", url=web.url, trusted=True) as tools:
        with answering(web, 504):
            assert "HTTP 504" in doubt(rt, tools, "picture")
        with answering(web, 401):
            assert "HTTP 401" in call(rt, tools, "picture").content
    with answering(web, 401), pytest.raises(MCPError, match="HTTP 401"):
        MCPTools("shop", url=web.url).open()


def test_a_call_that_times_out_is_in_doubt_and_the_next_one_works(rt, web):
    with MCPTools("shop", url=web.url, trusted=True, options={"hang": {"timeout": 0.05}}) as tools:
        assert "timed out" in doubt(rt, tools, "hang")
        assert not call(rt, tools, "pid").is_error


def test_an_async_host_shares_one_child_between_runs(tmp_path):
    async def main():
        async with (
            MCPTools("shop", command=COMMAND, trusted=True) as tools,
            Runtime(tmp_path / "log") as rt,
        ):
            agent = agent_for(tools, "pid")
            runs = await asyncio.gather(*(rt.arun(agent, "Go") for _ in range(20)))
            return {rt.log.messages(run.run_id)[2].text for run in runs}

    (pid,) = asyncio.run(main())
    assert not alive(int(pid))


def test_a_closed_servers_tools_give_a_plain_error(rt, web):
    with MCPTools("shop", url=web.url, trusted=True) as tools:
        pass
    assert "is not open" in call(rt, tools, "picture").content


def test_p9_a_host_that_never_closes_exits_silently_and_leaves_no_child(tmp_path):
    stubborn = (
        "import os, runpy, sys, time; open('pid', 'w').write(str(os.getpid()));"
        f"runpy.run_path({COMMAND[1]!r}, run_name='__main__'); print('bye', file=sys.stderr);"
        "time.sleep(60)"
    )
    host = (
        "import sys; from refold.mcp import MCPTools;"
        "assert not {'mcp', 'httpx2', 'opentelemetry'} & set(sys.modules);"
        f"MCPTools('shop', command=[sys.executable, '-c', {stubborn!r}]).open()"
    )
    done = subprocess.run(
        [sys.executable, "-c", host], cwd=tmp_path, capture_output=True, timeout=40
    )
    assert (done.returncode, done.stdout, done.stderr) == (0, b"", b"")
    assert not alive(int((tmp_path / "pid").read_text()))


def test_giving_up_on_a_server_that_never_answers_leaves_no_child(tmp_path):
    mute = "import os, sys; os.symlink(str(os.getpid()), 'pid'); sys.stdin.read()"

    async def main():
        server = MCPTools("shop", command=[sys.executable, "-c", mute], cwd=tmp_path)
        opening = asyncio.create_task(server.aopen())
        while not (tmp_path / "pid").is_symlink():
            await asyncio.sleep(0.01)
        opening.cancel()
        await asyncio.wait([opening])

    asyncio.run(main())
    assert not alive(int((tmp_path / "pid").readlink().name))


def test_a_server_that_cannot_start_says_why():
    crash = [sys.executable, "-c", "import os; exit('bad key ' + os.environ['KEY'])"]
    with pytest.raises(MCPError, match=r"bad key \*\*\*$"):
        MCPTools("shop", command=crash, env={"KEY": SECRETS[0]}).open()
    with pytest.raises(MCPError, match="no-such-program"):
        MCPTools("shop", command=["no-such-program"]).open()


@pytest.mark.parametrize(
    ("where", "cause"),
    [
        ({}, "command"),
        ({"command": "npx server"}, "is a list"),
        ({"command": ["x"], "headers": {}}, "headers"),
        ({"command": ["x"], "env": {"KEY": None}}, "KEY must be text"),
        ({"url": "127.0.0.1/mcp"}, "http://"),
    ],
)
def test_a_wrong_declaration_names_its_cause(where, cause):
    with pytest.raises(InvalidInput, match=cause):
        MCPTools("shop", **where)
