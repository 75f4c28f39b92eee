"""What each path answers, and to whom."""

import asyncio
import ipaddress
import json
import re
from collections.abc import Callable
from importlib.resources import files
from typing import NamedTuple, TypeVar

from ...monitoring.metrics import Metrics, Stats
from ...scheduler.errors import AuthError
from ..access import Access
from ..address import Address
from ..catalog import Catalog
from ..settings import Settings
from .status import status_of

T = TypeVar("T")

_LOOP_ANSWER_S = 10.0
_HOST = re.compile(r"(?:\[(?P<ip>[^]]+)\]|(?P<name>[^:]+))(?::[0-9]*)?")
# Served without a token: they hold no server data, and a browser cannot send one for them.
_ASSETS = {"/page.css": "text/css", "/page.js": "text/javascript", "/layout.js": "text/javascript"}


class HttpRequest(NamedTuple):
    """The parts of an HTTP request that decide its reply."""

    path: str
    host: str | None
    authorization: str | None
    is_encrypted: bool


class Reply(NamedTuple):
    """An HTTP response."""

    status: int
    body: bytes
    content_type: str = "text/plain; charset=utf-8"


class Site:
    """Answers HTTP requests. Create it on the event loop, and call it from other threads."""

    def __init__(
        self,
        settings: Settings,
        address: Address,
        catalog: Catalog,
        access: Access,
        metrics: Metrics,
    ) -> None:
        self._catalog = catalog
        self._access = access
        self._metrics = metrics
        self._needs_tls = settings.tls_cert is not None
        self._is_loopback = address.is_loopback
        self._local_names = {"localhost", settings.host.lower()}
        self._loop = asyncio.get_running_loop()

    def answer(self, request: HttpRequest) -> Reply:
        # Against DNS rebinding: a web page can point its own name at 127.0.0.1.
        if self._is_loopback and request.host is not None and not self._is_local(request.host):
            return Reply(421, b"on loopback, the Host must be localhost or a loopback address\n")
        try:
            return self._probe(request.path) or self._guarded(request)
        except TimeoutError:
            return Reply(503, b"the server's event loop does not answer\n")

    def _probe(self, path: str) -> Reply | None:
        if path not in ("/healthz", "/readyz"):
            return None
        is_ready = self._on_loop(lambda: self._catalog.healthy)
        return Reply(200, b"ok\n") if is_ready or path == "/healthz" else Reply(503, b"not ready\n")

    def _guarded(self, request: HttpRequest) -> Reply:
        if self._needs_tls and not request.is_encrypted:
            return Reply(403, b"this server has TLS: use https\n")
        if request.path in _ASSETS:
            return _file(200, request.path[1:], _ASSETS[request.path])
        try:
            self._access.check(request.authorization)
        except AuthError as error:
            # The empty page asks for the token, and sends it with its own requests.
            if request.path == "/":
                return _file(401, "page.html", "text/html")
            return Reply(401, f"{error}\n".encode())
        if request.path == "/":
            return _file(200, "page.html", "text/html")
        if request.path == "/metrics":
            text = self._metrics.render(self._on_loop(self._stats))
            return Reply(200, text, "text/plain; version=0.0.4; charset=utf-8")
        if request.path == "/status.json":
            status = self._on_loop(lambda: status_of(self._catalog))
            return Reply(200, json.dumps(status).encode(), "application/json")
        return Reply(404, b"this port has /, /metrics, /healthz and /readyz\n")

    def _stats(self) -> Stats:
        return {
            name: engine.stats() | {"ready": self._catalog.is_serving(name)}
            for name, engine in self._catalog.engines.items()
        }

    def _is_local(self, host: str) -> bool:
        """With any port, which a tunnel may have changed."""
        match = _HOST.fullmatch(host.strip().lower())
        name = (match["ip"] or match["name"]) if match else ""
        try:
            return name in self._local_names or ipaddress.ip_address(name).is_loopback
        except ValueError:
            return False

    def _on_loop(self, read: Callable[[], T]) -> T:
        async def run() -> T:
            return read()

        return asyncio.run_coroutine_threadsafe(run(), self._loop).result(_LOOP_ANSWER_S)


def _file(status: int, name: str, kind: str) -> Reply:
    return Reply(status, (files(__package__) / name).read_bytes(), f"{kind}; charset=utf-8")
