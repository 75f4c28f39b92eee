"""Takes HTTP connections on the server's own loop, and hands each to uvicorn's protocol.

uvicorn's own server would take over the signals, has no limit on connections that send nothing,
and cannot speak plain HTTP on a TLS port, which most health probes need.
"""

import asyncio
import logging
import socket
import ssl
from contextlib import suppress
from time import monotonic
from typing import cast

from starlette.types import ASGIApp, Receive, Scope, Send
from uvicorn.config import Config
from uvicorn.server import ServerState

from ...scheduler.errors import UnavailableError
from ..address import Address
from ..settings import Settings
from .connection import READ_S, Connection

_TLS_HANDSHAKE = b"\x16"
_CHECK_EVERY_S = 1.0
_ACCEPT_AGAIN_S = 0.1


class Listener:
    """One HTTP port. Create it on the event loop."""

    def __init__(
        self, address: Address, app: ASGIApp, settings: Settings, max_connections: int
    ) -> None:
        self._app = app
        self._tls = _tls_context(settings)
        self._max_connections = max_connections
        self._config = Config(
            self._answer,
            interface="asgi3",
            http=Connection,
            ws="none",
            lifespan="off",
            log_config=None,
            # Its warnings are about callers' mistakes, with which anyone could fill the log.
            log_level=logging.ERROR,
            access_log=False,
            proxy_headers=False,
        )
        self._state = ServerState()
        self._connections: set[Connection] = set()
        # Also those that are still in their handshake.
        self._by_age: dict[Connection, asyncio.Task[None]] = {}
        self._tasks: set[asyncio.Task[None]] = set()
        family = socket.AF_INET6 if ":" in address.ip else socket.AF_INET
        try:
            self._socket = socket.create_server(
                address, family=family, backlog=socket.SOMAXCONN, dualstack_ipv6=address.ip == "::"
            )
        except OSError as error:
            raise UnavailableError(f"cannot serve HTTP on {address}: {error.strerror}") from None
        self._socket.setblocking(False)
        self.address = address._replace(port=self._socket.getsockname()[1])
        self.url = f"{'https' if self._tls else 'http'}://{self.address}"
        self._loop = asyncio.get_running_loop()
        self._accepting = self._loop.create_task(self._accept())
        self._timer = self._loop.call_later(_CHECK_EVERY_S, self._check_progress)

    @property
    def is_answering(self) -> bool:
        return not all(connection.is_idle for connection in self._connections)

    async def close(self, flush_s: float) -> None:
        """Replies that are under way get `flush_s` seconds to reach their callers."""
        self._accepting.cancel()
        await asyncio.wait([self._accepting])
        self._socket.close()
        for connection in list(self._connections):
            connection.shutdown()
        if closing := [connection.closed for connection in self._connections]:
            await asyncio.wait(closing, timeout=flush_s)
        self._timer.cancel()
        for task in self._tasks:
            task.cancel()

    async def _answer(self, scope: Scope, receive: Receive, send: Send) -> None:
        try:  # noqa: SIM105 - this is on every request's path
            await self._app(scope, receive, send)
        except asyncio.CancelledError:
            # The caller hung up, which uvicorn would log as our failure.
            pass

    async def _accept(self) -> None:
        while True:
            try:
                accepted, _ = await self._loop.sock_accept(self._socket)
            except OSError:
                # Out of descriptors, most likely.
                await asyncio.sleep(_ACCEPT_AGAIN_S)
                continue
            if len(self._by_age) < self._max_connections or self._close_one_idle():
                task = self._loop.create_task(self._serve(accepted))
                self._tasks.add(task)
                task.add_done_callback(self._tasks.discard)
            else:
                accepted.close()

    def _close_one_idle(self) -> bool:
        """The oldest. One that has not finished its TLS handshake counts as idle."""
        for connection, task in self._by_age.items():
            if connection not in self._connections:
                task.cancel()
            elif connection.is_idle:
                self._connections.remove(connection)
                connection.transport.abort()
            else:
                continue
            del self._by_age[connection]
            return True
        return False

    async def _serve(self, accepted: socket.socket) -> None:
        connection = Connection(self._config, self._state, {})
        self._by_age[connection] = cast("asyncio.Task[None]", asyncio.current_task())
        try:
            # A caller who hangs up, times out or fails the handshake is not worth a log line.
            with accepted, suppress(OSError):
                await self._run(connection, accepted)
        finally:
            self._by_age.pop(connection, None)

    async def _run(self, connection: Connection, accepted: socket.socket) -> None:
        accepted.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        async with asyncio.timeout(READ_S):
            is_tls = self._tls is not None and await self._peek(accepted) == _TLS_HANDSHAKE
            transport, _ = await self._loop.connect_accepted_socket(
                lambda: connection, accepted, ssl=self._tls if is_tls else None
            )
        self._connections.add(connection)
        try:
            await connection.closed
        finally:
            self._connections.discard(connection)
            if connection.closed.cancelled():
                transport.abort()

    async def _peek(self, accepted: socket.socket) -> bytes:
        readable = asyncio.Event()
        self._loop.add_reader(accepted, readable.set)
        try:
            await readable.wait()
        finally:
            self._loop.remove_reader(accepted)
        return accepted.recv(1, socket.MSG_PEEK)

    def _check_progress(self) -> None:
        self._timer = self._loop.call_later(_CHECK_EVERY_S, self._check_progress)
        now = monotonic()
        for connection in list(self._connections):
            if not connection.closed.done():
                connection.check_progress(now)


def _tls_context(settings: Settings) -> ssl.SSLContext | None:
    if settings.tls_cert is None:
        return None
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    context.load_cert_chain(settings.tls_cert, settings.tls_key)
    if settings.tls_client_ca is not None:
        context.load_verify_locations(settings.tls_client_ca)
        context.verify_mode = ssl.CERT_REQUIRED
    return context
