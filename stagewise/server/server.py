"""A server: its services and their ports, from start-up to the end of the drain."""

import asyncio
import resource
from typing import TYPE_CHECKING

import grpc

from ..executor.rpc.channels import message_limit, server_credentials
from ..executor.system.logs import log
from ..scheduler.errors import UnavailableError
from .access import Access
from .address import resolve_address
from .catalog import Catalog
from .grpc import health
from .grpc.calls import Handlers
from .grpc.native import add_pipeline_executor
from .grpc.open_inference import add_open_inference
from .grpc.reflection import add_reflection
from .monitor import Monitor
from .settings import Settings

if TYPE_CHECKING:
    from .http.listener import Listener

_OPTIONS = (
    # With gRPC's default, two servers share a port unnoticed.
    ("grpc.so_reuseport", 0),
    # gRPC cancels calls that wait their turn in a burst of over 1,000. Let each get its answer.
    ("grpc.server.max_pending_requests", 65536),
    ("grpc.server.max_pending_requests_hard_limit", 131072),
    # Each side notices, during a call, that the other's machine is gone.
    ("grpc.keepalive_time_ms", 60_000),
    ("grpc.http2.min_ping_interval_without_data_ms", 10_000),
)
_MONITORING_CONNECTIONS = 128
_FETCH_POLL_S = 0.05
# For the last replies to reach their clients.
_FLUSH_S = 2.0


class Server:
    """Built, and used, on the event loop."""

    def __init__(self, settings: Settings) -> None:
        self._settings = settings
        self.address = resolve_address(settings.host, settings.port)
        self.access = Access(
            token=settings.token,
            admin_token=settings.admin_token,
            allow_control=settings.allow_control,
            loopback=self.address.is_loopback,
        )
        self._credentials = server_credentials(
            cert=settings.tls_cert, key=settings.tls_key, client_ca=settings.tls_client_ca
        )
        self._monitor = Monitor(settings)
        self.catalog = Catalog(settings, self._monitor.observers)
        limit = ("grpc.max_receive_message_length", message_limit(settings.max_message_mb))
        self._max_connections = _connection_limit() // (1 if settings.rest_port is None else 2)
        connections = ("grpc.max_allowed_incoming_connections", self._max_connections)
        self._grpc = grpc.aio.server(options=[*_OPTIONS, limit, connections])
        self._listeners: list[Listener] = []
        self.rest: Listener | None = None

        handlers = Handlers(self.catalog, self.access, traced=self._monitor.needs_traceparent)
        adders = (add_pipeline_executor, add_open_inference)
        services = [add(self._grpc, self.catalog, handlers) for add in adders]
        health.add_health(self._grpc, self.catalog, self.access, services)
        add_reflection(self._grpc, [*services, health.SERVICE_NAME])

    async def start(self) -> None:
        """Takes the port first: a clash shows at once, and health answers during a long load."""
        self._bind()
        await self._grpc.start()
        if self._settings.http_port is not None or self._settings.rest_port is not None:
            self._listen_for_http()
        self._monitor.start()
        if not self.address.is_loopback:
            self._warn_of_exposure()
        await self.catalog.start()

    async def drain(self, grace: float) -> None:
        """Refuses new work. Waits up to `grace` seconds for the rest to finish and be fetched."""
        loop = asyncio.get_running_loop()
        ends_at = loop.time() + grace
        await self.catalog.close(grace)
        while loop.time() < ends_at and self._has_callers():
            await asyncio.sleep(_FETCH_POLL_S)
        if outstanding := self.catalog.count_outstanding():
            log.warning("%d results were not fetched in time", outstanding)

    async def stop(self) -> None:
        closing = (listener.close(_FLUSH_S) for listener in self._listeners)
        await asyncio.gather(self._grpc.stop(_FLUSH_S), *closing)
        await self._monitor.stop()

    def _has_callers(self) -> bool:
        is_answering = self.rest is not None and self.rest.is_answering
        return bool(is_answering or self.catalog.streams or self.catalog.count_outstanding())

    def _listen_for_http(self) -> None:
        from .http.gate import Gate
        from .http.listener import Listener
        from .http.site import Site
        from .rest.app import App
        from .rest.calls import Front

        settings = self._settings
        gate = Gate(settings, self.address)
        if settings.http_port is not None:
            address = self.address._replace(port=settings.http_port)
            site = Site(self.catalog, self.access, gate, self._monitor.metrics, has_form=False)
            self._listeners.append(Listener(address, site, settings, _MONITORING_CONNECTIONS))
        if settings.rest_port is not None:
            address = self.address._replace(port=settings.rest_port)
            site = Site(self.catalog, self.access, gate, self._monitor.metrics, has_form=True)
            app = App(Front(self.catalog, self.access, gate, settings), site)
            self.rest = Listener(address, app, settings, self._max_connections)
            self._listeners.append(self.rest)
        log.info("the status page is at %s", self._listeners[0].url)

    def _bind(self) -> None:
        self.address.check_free()
        try:
            if self._credentials is None:
                port = self._grpc.add_insecure_port(str(self.address))
            else:
                port = self._grpc.add_secure_port(str(self.address), self._credentials)
        except RuntimeError:
            raise UnavailableError(f"cannot listen on {self.address}") from None
        self.address = self.address._replace(port=port)

    def _warn_of_exposure(self) -> None:
        settings = self._settings
        if settings.token is None and settings.tls_client_ca is None:
            log.warning("anyone who can reach %s can send requests: see --token", self.address)
        if self._credentials is None and (settings.token or settings.admin_token):
            log.warning("tokens will cross the network as plain text: see --tls-cert")


def _connection_limit() -> int:
    """Idle connections must leave descriptors for workers, shared memory and reloads."""
    descriptors, _ = resource.getrlimit(resource.RLIMIT_NOFILE)
    descriptors = min(descriptors, 1 << 30) if descriptors > 0 else 1 << 30
    return descriptors - min(descriptors // 4, 1024)
