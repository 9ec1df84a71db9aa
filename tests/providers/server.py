"""A loopback server that answers with given bytes and records what it was asked.

    with Server(chat_stream(calls=[("lookup", '{"order": "A7"}')]), chat_stream("Done")) as server:
        server.point(monkeypatch)   # the SDKs' environment variables now lead here
        ...
        server.requests[0].body["messages"]

An answer is SSE bytes, an `Answer`, or a function from the `Asked` to either. The last one repeats.
"""

import json
import select
import socket
import threading
from contextlib import suppress
from dataclasses import dataclass, field
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

KEY = "test-key-0123456789"


@dataclass
class Asked:
    path: str
    headers: dict
    body: dict
    port: int
    """The client's port, which tells its connections apart."""


@dataclass
class Answer:
    body: bytes | list
    """Bytes, or a list of pieces to send one by one, among which a `threading.Event` is awaited."""
    status: int = 200
    headers: dict = field(default_factory=dict)
    then: str = "end"
    """`end` the response, `drop` the connection, or `hang` until the client leaves."""


def refusal(status, message, headers=None, **fields):
    body = json.dumps({"error": {"message": message, **fields}}).encode()
    return Answer(body, status, {"content-type": "application/json", **(headers or {})})


def sse(*events):
    """Events as SSE bytes. One with a `type` is named by it, as in Responses and Messages."""
    frames = []
    for event in events:
        name = f"event: {event['type']}\n" if isinstance(event, dict) and "type" in event else ""
        frames.append(f"{name}data: {event if isinstance(event, str) else json.dumps(event)}\n\n")
    return "".join(frames).encode()


def chunk(finish=None, **delta):
    choice = {"index": 0, "delta": delta, "finish_reason": finish}
    return {"id": "chatcmpl-1", "object": "chat.completion.chunk", "choices": [choice]}


def fragment(arguments="", name=None, **fields):
    """A chunk with a piece of a call. `fields` are its `index`, its `id` and so on."""
    function = {"arguments": arguments} | ({"name": name} if name else {})
    return chunk(tool_calls=[{**fields, "function": function}])


def chat_stream(*texts, calls=(), finish=None):
    """A whole Chat Completions reply: pieces of text, then calls as (name, arguments)."""
    return sse(
        chunk(role="assistant"),
        *[chunk(content=text) for text in texts],
        *[fragment(text, name, index=n, id=f"call_{n}") for n, (name, text) in enumerate(calls)],
        chunk(finish or ("tool_calls" if calls else "stop")),
        {"choices": [], "usage": {"prompt_tokens": 10, "completion_tokens": 5}},
        "[DONE]",
    )


class Server(ThreadingHTTPServer):
    request_queue_size = 128

    def __init__(self, *answers):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.answers = list(answers)
        self.requests = []
        self.connections = set()
        self.changed = threading.Condition()
        self.root = f"http://127.0.0.1:{self.server_port}"
        self.url = f"{self.root}/v1"

    def __enter__(self):
        threading.Thread(target=self.serve_forever, args=(0.005,), daemon=True).start()
        return self

    def __exit__(self, *exception):
        self.shutdown()
        for connection in list(self.connections):
            with suppress(OSError):
                connection.shutdown(socket.SHUT_RDWR)
        self.server_close()

    @property
    def environment(self):
        return {
            "OPENAI_BASE_URL": self.url,
            "OPENAI_API_KEY": KEY,
            "ANTHROPIC_BASE_URL": self.root,
            "ANTHROPIC_API_KEY": KEY,
        }

    def point(self, monkeypatch):
        for name, value in self.environment.items():
            monkeypatch.setenv(name, value)
        return self

    def is_left(self, timeout=5):
        """Whether every client has closed its connection, or does so in time."""
        with self.changed:
            return self.changed.wait_for(lambda: not self.connections, timeout)

    def answer(self, asked):
        with self.changed:
            answer = self.answers[min(len(self.requests), len(self.answers) - 1)]
            self.requests.append(asked)
        answer = answer(asked) if callable(answer) else answer
        return answer if isinstance(answer, Answer) else Answer(answer)


class _Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def handle(self):
        self.server.connections.add(self.connection)
        try:
            with suppress(ConnectionError):
                super().handle()
        finally:
            with self.server.changed:
                self.server.connections.discard(self.connection)
                self.server.changed.notify_all()

    def do_POST(self):
        body = json.loads(self.rfile.read(int(self.headers["content-length"])))
        assert self.headers["content-type"] == "application/json"
        headers = {name.lower(): value for name, value in self.headers.items()}
        answer = self.server.answer(Asked(self.path, headers, body, self.client_address[1]))
        self.send_response(answer.status)
        usual = {"content-type": "text/event-stream", "transfer-encoding": "chunked"}
        for name, value in (usual | answer.headers).items():
            self.send_header(name, value)
        self.end_headers()
        for piece in answer.body if isinstance(answer.body, list) else [answer.body]:
            if isinstance(piece, threading.Event):
                piece.wait(30)
            elif piece:
                self.wfile.write(b"%x\r\n%s\r\n" % (len(piece), piece))
        if answer.then == "end":
            self.wfile.write(b"0\r\n\r\n")
            return
        if answer.then == "hang":
            select.select([self.connection], [], [], 30)
        self.close_connection = True

    def log_message(self, *arguments):
        pass
