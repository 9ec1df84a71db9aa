"""Serving the viewer: on loopback alone, and only to whoever has the token."""

import secrets
import socket
from collections.abc import Iterator
from contextlib import closing, contextmanager
from threading import Thread

from refold.events.errors import InvalidInput, MissingExtra
from refold.projections.log import Log
from refold.viewer.rendering import policy, prepare
from refold.viewer.states import Keys

try:
    import uvicorn
    from starlette.datastructures import Headers
    from starlette.responses import PlainTextResponse, RedirectResponse
    from starlette.types import ASGIApp, Receive, Scope, Send

    from refold.viewer.site import Finder, Site
except ModuleNotFoundError:
    raise MissingExtra("viewer") from None

LOOPBACK = "127.0.0.1"


class Guard:
    """The token is the first part of every path: a cookie would also go to other local ports."""

    def __init__(self, application: ASGIApp, token: str) -> None:
        self._application, self._token = application, token.encode()

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        token, slash, path = scope["path"][1:].partition("/")
        # Any port will do, since a tunnel changes it. Another name means that DNS was rebound.
        host = Headers(scope=scope).get("host", "").partition(":")[0].lower()
        answer = self._application
        if host not in (LOOPBACK, "localhost"):
            answer = PlainTextResponse(f"The viewer answers only at {LOOPBACK}.", 403)
        elif not secrets.compare_digest(token.encode(errors="replace"), self._token):
            answer = PlainTextResponse("Open the address that `refold view` printed.", 403)
        elif not slash:
            answer = RedirectResponse(f"/{token}/")
        await answer({**scope, "path": f"/{path}"}, receive, send)


def _listen(port: int) -> socket.socket:
    try:
        listener = socket.create_server((LOOPBACK, port))
    except OSError as error:
        raise InvalidInput(f"cannot listen on port {port}: {error.strerror}") from None
    # Connections inherit it. Without it, a small body waits 40 ms behind its headers.
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    return listener


@contextmanager
def serving(log: Log, keys: Keys, find: Finder, port: int = 0) -> Iterator[str]:
    """Serve a log until the block ends, and yield the address with its token."""
    prepare()
    site, token = Site(log, keys, find), secrets.token_urlsafe(24)
    config = uvicorn.Config(
        Guard(site.application(), token),
        headers=[
            ("content-security-policy", f"{policy(served=True)}; frame-ancestors 'none'"),
            ("referrer-policy", "no-referrer"),
            ("x-content-type-options", "nosniff"),
            ("cross-origin-resource-policy", "same-origin"),
            ("cache-control", "no-store"),
        ],
        access_log=False,  # its lines would hold the token
        log_config=None,
        lifespan="off",
        ws="none",
        server_header=False,
        proxy_headers=False,
    )
    server = uvicorn.Server(config)
    with _listen(port) as listener, closing(site.verifier):
        address = f"http://{LOOPBACK}:{listener.getsockname()[1]}/{token}/"
        thread = Thread(target=server.run, args=([listener],), name="refold-viewer")
        thread.start()
        try:
            yield address
        finally:
            server.should_exit = True
            thread.join()
