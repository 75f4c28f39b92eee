"""The read-only paths: what each answers, and to whom."""

import asyncio
import json
from importlib.resources import files

from starlette.responses import Response
from starlette.types import Receive, Scope, Send

from ...executor.rpc.status import Forbidden
from ...monitoring.metrics import Metrics, Stats
from ...scheduler.errors import AuthError
from ..access import Access
from ..catalog import Catalog
from .gate import Gate, Misdirected, headers_of
from .status import status_of

# Served without a token: they hold no server data, and a browser cannot send one for them.
_SCRIPTS = ("page", "layout", "form", "fields", "requests", "results", "media", "elements")
_ASSETS = {"/page.css": "text/css"} | {f"/{name}.js": "text/javascript" for name in _SCRIPTS}
PATHS = ("/", "/metrics", "/status.json", "/healthz", "/readyz", *_ASSETS)
_HEADERS = {
    "Cache-Control": "no-store",
    "Content-Security-Policy": (
        "default-src 'none'; script-src 'self'; style-src 'self'; connect-src 'self'; "
        "img-src data: blob:; media-src blob:; base-uri 'none'; form-action 'none'; "
        "frame-ancestors 'none'"
    ),
    "X-Content-Type-Options": "nosniff",
}


class Site:
    """An ASGI application: all of the monitoring port, and PATHS of the REST port."""

    def __init__(
        self, catalog: Catalog, access: Access, gate: Gate, metrics: Metrics, *, has_form: bool
    ) -> None:
        self._catalog = catalog
        self._access = access
        self._gate = gate
        self._metrics = metrics
        self._has_form = has_form

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        try:
            response = await self._answer(scope)
        except Forbidden as error:
            response = _reply(421 if isinstance(error, Misdirected) else 403, f"{error}\n")
        await response(scope, receive, send)

    async def _answer(self, scope: Scope) -> Response:
        path, headers = scope["path"], headers_of(scope)
        if scope["method"] not in ("GET", "HEAD"):
            return _reply(501, "this port only reads; --rest-port takes requests\n")
        self._gate.check_host(headers.get("host"))
        if path in ("/healthz", "/readyz"):
            is_well = path == "/healthz" or self._catalog.healthy
            return _reply(200, "ok\n") if is_well else _reply(503, "not ready\n")
        self._gate.check_tls(scope)
        if path in _ASSETS:
            return _file(200, path[1:], _ASSETS[path])
        try:
            self._access.check(headers.get("authorization"))
        except AuthError as error:
            # The empty page asks for the token, and sends it with its own requests.
            if path == "/":
                return _file(401, "page.html", "text/html")
            return _reply(401, f"{error}\n")
        if path == "/":
            return _file(200, "page.html", "text/html")
        if path == "/metrics":
            text = await asyncio.to_thread(self._metrics.render, self._stats())
            return _reply(200, text, "text/plain; version=0.0.4")
        if path == "/status.json":
            status = status_of(self._catalog) | {"has_form": self._has_form}
            return _reply(200, json.dumps(status), "application/json")
        return _reply(404, "this port has /, /metrics, /healthz and /readyz\n")

    def _stats(self) -> Stats:
        return {
            name: engine.stats() | {"ready": self._catalog.is_serving(name)}
            for name, engine in self._catalog.engines.items()
        }


def _reply(status: int, body: str | bytes, kind: str = "text/plain") -> Response:
    challenge = {"WWW-Authenticate": "Bearer"} if status == 401 else {}
    return Response(body, status, _HEADERS | challenge, kind)


def _file(status: int, name: str, kind: str) -> Response:
    return _reply(status, (files(__package__) / name).read_bytes(), kind)
