"""Serves the pages to a browser on this machine. It answers only GET and HEAD, and so changes nothing."""

import hmac
import os
import re
import secrets
import socket
import socketserver
import sys
import traceback
from collections.abc import Callable
from http import HTTPStatus
from http.server import BaseHTTPRequestHandler
from importlib import resources
from typing import Any, NamedTuple
from urllib.parse import unquote

from gangflow.cli.web.pages import Pages
from gangflow.cli.web.responses import BadRequest, NotFound, Request
from gangflow.core import debug
from gangflow.core.debug import ignoring
from gangflow.exception import GangflowError

# Another site can point its own name at 127.0.0.1, but not change the Host that a browser then sends. A tunnel may
# change the port.
_LOOPBACK = re.compile(r"(localhost|127\.0\.0\.1|\[::1\])(:\d+)?", re.IGNORECASE)
_NOTHING = "default-src 'none'; base-uri 'none'"
_PAGE_POLICY = (
    f"{_NOTHING}; style-src 'self'; script-src 'self'; img-src 'self'; connect-src 'self'; frame-src 'self'; "
    "form-action 'self'; frame-ancestors 'none'"
)
# Also when it is opened outside its frame. It keeps its origin, so that a page can keep its scroll position. That gives
# the card nothing, as long as it can run no script and make no request.
_CARD_POLICY = (
    f"{_NOTHING}; img-src data:; style-src 'unsafe-inline'; form-action 'none'; frame-ancestors 'self'; "
    "sandbox allow-same-origin allow-popups allow-popups-to-escape-sandbox"
)
_HEADERS = {
    "Cache-Control": "no-store",
    "Cross-Origin-Resource-Policy": "same-origin",
    "Referrer-Policy": "no-referrer",
    "X-Content-Type-Options": "nosniff",
}
_TYPES = {"css": "text/css", "js": "text/javascript", "svg": "image/svg+xml"}
_STATIC = {f"/static/{file.name}": file for file in (resources.files("gangflow.cli.web") / "static").iterdir()}
_NOT_YOURS = "These pages are only for the user who started gangflow ui. Open the address with its token.\n"
_RUN = "/runs/([^/]+)/([^/]+)"
_ROUTES: dict[str, Callable[..., str]] = {
    "/|/runs": Pages.runs,
    "/runs/([^/]+)": Pages.named,
    "/compare": Pages.compare,
    _RUN: Pages.run,
    f"{_RUN}/record": Pages.record,
    f"{_RUN}/logs": Pages.logs,
    f"{_RUN}/metrics": Pages.metrics,
    f"{_RUN}/steps/([^/]+)": Pages.step,
    f"{_RUN}/tasks/([^/]+)": Pages.task,
    f"{_RUN}/tasks/([^/]+)/cards/([^/]+)": Pages.card,
}
_LONGEST_ERROR = 500  # characters
_SOCKETS = "/proc/net/tcp"
_MAPPED_SOCKETS = "/proc/net/tcp6"  # a client's IPv6 socket may connect to an IPv4 address too
Address = tuple[str, int]


class Reply(NamedTuple):
    """A page, with its status and its content security policy."""

    text: str
    status: HTTPStatus = HTTPStatus.OK
    type: str = "text/html"
    policy: str = _PAGE_POLICY


def answer(pages: Pages, host: str, target: str) -> Reply:
    """Return the reply to a request that has been admitted."""
    if not _LOOPBACK.fullmatch(host):
        return Reply("gangflow ui answers only as localhost or 127.0.0.1.\n", HTTPStatus.FORBIDDEN, "text/plain")
    request = Request(target)
    try:
        if request.path in _STATIC:
            kind = _TYPES.get(request.path.rpartition(".")[2], "text/plain")
            return Reply(_STATIC[request.path].read_text("utf-8"), type=kind)
        for route, page in _ROUTES.items():
            match = re.fullmatch(route, request.path)
            if match:
                text = page(pages, request, *map(unquote, match.groups()))
                return Reply(text, policy=_CARD_POLICY if page is Pages.card else _PAGE_POLICY)
        raise NotFound("There is no such page.")
    except GangflowError as error:
        statuses = {NotFound: HTTPStatus.NOT_FOUND, BadRequest: HTTPStatus.BAD_REQUEST}
        status = statuses.get(type(error), HTTPStatus.BAD_GATEWAY)
        return _error_page(pages, status, str(error))
    except Exception as error:  # a record or a log may be damaged in any way
        debug.log("%s failed:\n%s", request.path, traceback.format_exc())
        message = f"Something that it shows may be damaged in the store ({type(error).__name__}: {error})."
        return _error_page(pages, HTTPStatus.INTERNAL_SERVER_ERROR, message[:_LONGEST_ERROR])


def _error_page(pages: Pages, status: HTTPStatus, message: str) -> Reply:
    return Reply(pages.draw("error", status=status, message=message), status)


class Server(socketserver.ThreadingTCPServer):
    """Listens on 127.0.0.1. It is not an `HTTPServer`, which asks DNS for its own name."""

    allow_reuse_address = daemon_threads = True
    request_queue_size = 64

    def __init__(self, pages: Pages, port: int) -> None:
        self.pages = pages
        try:
            super().__init__(("127.0.0.1", port), _Handler)
        except OSError as error:
            raise GangflowError(f"Port {port} cannot be used: {error.strerror}. Choose another with --port.") from None
        self.url = f"http://127.0.0.1:{self.server_address[1]}"
        self.access = Access(self.server_address[1])


class _Handler(BaseHTTPRequestHandler):
    server: Server
    timeout = 60

    def do_GET(self) -> None:
        access = self.server.access
        has_token = access.is_token(Request(self.path).text("token"))
        if has_token or access.admits(self.client_address, self.headers.get("Cookie", "")):
            reply = answer(self.server.pages, self.headers.get("Host", ""), self.path)
        else:
            reply = Reply(_NOT_YOURS, HTTPStatus.FORBIDDEN, "text/plain")
        body = reply.text.encode(errors="replace")  # users' text may hold a lone surrogate
        own = {"Content-Type": f"{reply.type}; charset=utf-8", "Content-Length": str(len(body))}
        if has_token:
            own["Set-Cookie"] = access.cookie
        with ignoring(ConnectionError):  # the browser has moved on
            self.send_response(reply.status)
            for name, value in (_HEADERS | own | {"Content-Security-Policy": reply.policy}).items():
                self.send_header(name, value)
            self.end_headers()
            self.wfile.write(body if self.command == "GET" else b"")

    do_HEAD = do_GET

    def log_message(self, format: str, *args: Any) -> None:
        """Log nothing, since a live page asks every other second."""


class Access:
    """Admits a process of the user who serves the pages, or a browser that knows the token.

    Every user of a machine can connect to 127.0.0.1, while the store's credentials are only this user's.
    """

    def __init__(self, port: int) -> None:
        self.token = secrets.token_urlsafe(24)
        self.knows_owners = os.path.exists(_SOCKETS)
        self._server = ("127.0.0.1", port)
        self._cookie_name = f"gangflow-{port}"  # a browser shares its cookies among all ports of a host

    @property
    def cookie(self) -> str:
        return f"{self._cookie_name}={self.token}; Path=/; HttpOnly; SameSite=Lax"

    def is_token(self, text: str) -> bool:
        return hmac.compare_digest(text.encode(errors="replace"), self.token.encode())

    def admits(self, client: Address, cookies: str) -> bool:
        for cookie in cookies.split(";"):
            name, _, value = cookie.strip().partition("=")
            if name == self._cookie_name and self.is_token(value):
                return True
        return owner_of(client, self._server) == os.geteuid()


def owner_of(client: Address, server: Address) -> int | None:
    """Return the id of the user whose socket made a local connection, or None where the system does not say."""
    for path, prefix in ((_SOCKETS, b""), (_MAPPED_SOCKETS, bytes(10) + b"\xff\xff")):
        ends = [_as_listed(prefix, client), _as_listed(prefix, server)]
        with ignoring(OSError), open(path) as table:
            for fields in map(str.split, table):
                # A socket that has been closed has no inode, and is listed as root's.
                if fields[1:3] == ends and fields[9] != "0":
                    return int(fields[7])
    return None


def _as_listed(prefix: bytes, address: Address) -> str:
    """Return an address as Linux lists it: in words of four bytes, each in the machine's byte order."""
    host, port = address
    packed = prefix + socket.inet_aton(host)
    words = (int.from_bytes(packed[start : start + 4], sys.byteorder) for start in range(0, len(packed), 4))
    return "".join(f"{word:08X}" for word in words) + f":{port:04X}"
