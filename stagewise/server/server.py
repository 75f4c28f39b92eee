"""A server: its services on one port, from start-up to the end of the drain."""

import asyncio
import resource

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
        self._grpc = grpc.aio.server(options=[*_OPTIONS, limit, _connection_limit()])

        handlers = Handlers(self.catalog, self.access, traced=self._monitor.needs_traceparent)
        adders = (add_pipeline_executor, add_open_inference)
        services = [add(self._grpc, self.catalog, handlers) for add in adders]
        health.add_health(self._grpc, self.catalog, self.access, services)
        add_reflection(self._grpc, [*services, health.SERVICE_NAME])

    async def start(self) -> None:
        """Takes the port first: a clash shows at once, and health answers during a long load."""
        self._bind()
        await self._grpc.start()
        self._monitor.start(self.address, self.catalog, self.access)
        if not self.address.is_loopback:
            self._warn_of_exposure()
        await self.catalog.start()

    async def drain(self, grace: float) -> None:
        """Refuses new work. Waits up to `grace` seconds for the rest to finish and be fetched."""
        loop = asyncio.get_running_loop()
        ends_at = loop.time() + grace
        await self.catalog.close(grace)
        while loop.time() < ends_at and (self.catalog.streams or self.catalog.count_outstanding()):
            await asyncio.sleep(_FETCH_POLL_S)
        if outstanding := self.catalog.count_outstanding():
            log.warning("%d results were not fetched in time", outstanding)

    async def stop(self) -> None:
        await self._grpc.stop(_FLUSH_S)
        await self._monitor.stop()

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


def _connection_limit() -> tuple[str, int]:
    """Idle connections must leave descriptors for workers, shared memory and reloads."""
    descriptors, _ = resource.getrlimit(resource.RLIMIT_NOFILE)
    descriptors = min(descriptors, 1 << 30) if descriptors > 0 else 1 << 30
    return "grpc.max_allowed_incoming_connections", descriptors - min(descriptors // 4, 1024)
