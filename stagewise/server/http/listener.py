"""Takes HTTP connections, each on a thread, so that none holds up the event loop."""

import asyncio
import logging
import socket
import ssl
import threading
from contextlib import suppress
from http.server import BaseHTTPRequestHandler
from socketserver import ThreadingTCPServer
from typing import Any

from ...scheduler.errors import UnavailableError
from ..address import Address
from ..settings import Settings
from .site import HttpRequest, Site

log = logging.getLogger(__name__)

_MOST_CONNECTIONS = 128
_SILENCE_S = 10.0
_TLS_HANDSHAKE = b"\x16"
_HEADERS = {
    "Cache-Control": "no-store",
    "Content-Security-Policy": (
        "default-src 'none'; script-src 'self'; style-src 'self'; connect-src 'self'; "
        "img-src data:; base-uri 'none'; form-action 'none'; frame-ancestors 'none'"
    ),
    "X-Content-Type-Options": "nosniff",
}


class Listener(ThreadingTCPServer):
    """The HTTP server. With TLS it also speaks plain HTTP, which most health probes need."""

    allow_reuse_address = True
    daemon_threads = True
    request_queue_size = _MOST_CONNECTIONS

    def __init__(self, address: Address, site: Site, settings: Settings) -> None:
        self.site = site
        self._tls = _tls_context(settings)
        self._connections = threading.Semaphore(_MOST_CONNECTIONS)
        self.address_family = socket.AF_INET6 if ":" in address.ip else socket.AF_INET
        try:
            super().__init__(address, _Handler)
        except OSError as error:
            raise UnavailableError(f"cannot serve HTTP on {address}: {error.strerror}") from None
        self.socket.setblocking(False)
        self._loop = asyncio.get_running_loop()
        self._loop.add_reader(self.fileno(), self.handle_request)
        address = address._replace(port=self.socket.getsockname()[1])
        log.info("the status page is at %s://%s", "https" if self._tls else "http", address)

    def close(self) -> None:
        self._loop.remove_reader(self.fileno())
        self.server_close()

    def verify_request(self, *_: object) -> bool:
        return self._connections.acquire(blocking=False)

    def finish_request(self, request: Any, client_address: Any) -> None:
        try:
            # A client that hangs up, times out or fails its handshake is not worth a log line.
            with suppress(OSError):
                request.settimeout(_SILENCE_S)
                if self._tls and request.recv(1, socket.MSG_PEEK) == _TLS_HANDSHAKE:
                    with self._tls.wrap_socket(request, server_side=True) as secured:
                        _Handler(secured, client_address, self)
                else:
                    _Handler(request, client_address, self)
        finally:
            self._connections.release()

    def handle_error(self, *_: object) -> None:
        log.exception("an HTTP request failed")


class _Handler(BaseHTTPRequestHandler):
    server: Listener
    error_content_type = "text/plain; charset=utf-8"
    error_message_format = "%(code)d %(explain)s\n"

    def do_GET(self) -> None:
        request = HttpRequest(
            self.path.partition("?")[0],
            self.headers["Host"],
            self.headers["Authorization"],
            isinstance(self.connection, ssl.SSLSocket),
        )
        reply = self.server.site.answer(request)
        self.send_response(reply.status)
        headers = {"Content-Type": reply.content_type, "Content-Length": str(len(reply.body))}
        if reply.status == 401:
            headers["WWW-Authenticate"] = "Bearer"
        for name, value in (_HEADERS | headers).items():
            self.send_header(name, value)
        self.end_headers()
        if self.command == "GET":
            self.wfile.write(reply.body)

    do_HEAD = do_GET

    def version_string(self) -> str:
        return "stagewise"

    def log_message(self, format: str, *args: Any) -> None:
        """Logs nothing, since scrapes and health probes would flood the log."""


def _tls_context(settings: Settings) -> ssl.SSLContext | None:
    if settings.tls_cert is None:
        return None
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    context.load_cert_chain(settings.tls_cert, settings.tls_key)
    if settings.tls_client_ca is not None:
        context.load_verify_locations(settings.tls_client_ca)
        context.verify_mode = ssl.CERT_REQUIRED
    return context
