"""Whatever the operator has switched on to see inside a server. What is off costs nothing."""

import asyncio
from typing import TYPE_CHECKING

from ..executor.engine.observer import Observer
from ..monitoring.background import BackgroundObserver
from ..scheduler.errors import ConfigError
from .access import Access
from .address import Address
from .catalog import Catalog
from .settings import Settings

if TYPE_CHECKING:
    from .http.listener import Listener


class Monitor:
    def __init__(self, settings: Settings) -> None:
        self._settings = settings
        self._listener: Listener | None = None
        self.observers: list[Observer] = []
        self.needs_traceparent = settings.otel or settings.log_requests
        if settings.http_port is not None:
            from ..monitoring.metrics import Metrics

            self._metrics = Metrics()
            self.observers.append(self._metrics)
        if settings.trace is not None:
            from ..monitoring.timeline import Timeline

            self.observers.append(Timeline(settings.trace))
        if settings.log_requests:
            from ..monitoring.logs import RequestLog

            self.observers.append(RequestLog())
        if settings.otel:
            self.observers.append(_open_spans())
        self._background = [o for o in self.observers if isinstance(o, BackgroundObserver)]

    def start(self, beside: Address, catalog: Catalog, access: Access) -> None:
        """`beside` is where the gRPC server listens."""
        if (port := self._settings.http_port) is not None:
            from .http.listener import Listener
            from .http.site import Site

            site = Site(self._settings, beside, catalog, access, self._metrics)
            self._listener = Listener(beside._replace(port=port), site, self._settings)
        for observer in self._background:
            observer.start()

    async def stop(self) -> None:
        if self._listener is not None:
            self._listener.close()
        await asyncio.gather(*(asyncio.to_thread(each.close) for each in self._background))


def _open_spans() -> Observer:
    try:
        from ..monitoring.spans import Spans
    except ImportError as error:
        raise ConfigError(
            f"--otel needs the extra: pip install 'stagewise[otel]' ({error})"
        ) from None
    return Spans()
