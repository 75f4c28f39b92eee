"""Whatever the operator has switched on to see inside a server. What is off costs nothing."""

import asyncio

from ..executor.engine.observer import Observer
from ..monitoring.background import BackgroundObserver
from ..scheduler.errors import ConfigError
from .settings import Settings


class Monitor:
    def __init__(self, settings: Settings) -> None:
        self.observers: list[Observer] = []
        self.needs_traceparent = settings.otel or settings.log_requests
        if settings.http_port is not None or settings.rest_port is not None:
            from ..monitoring.metrics import Metrics

            self.metrics = Metrics()
            self.observers.append(self.metrics)
        if settings.trace is not None:
            from ..monitoring.timeline import Timeline

            self.observers.append(Timeline(settings.trace))
        if settings.log_requests:
            from ..monitoring.logs import RequestLog

            self.observers.append(RequestLog())
        if settings.otel:
            self.observers.append(_open_spans())
        self._background = [o for o in self.observers if isinstance(o, BackgroundObserver)]

    def start(self) -> None:
        for observer in self._background:
            observer.start()

    async def stop(self) -> None:
        await asyncio.gather(*(asyncio.to_thread(each.close) for each in self._background))


def _open_spans() -> Observer:
    try:
        from ..monitoring.spans import Spans
    except ImportError as error:
        raise ConfigError(
            f"--otel needs the extra: pip install 'stagewise[otel]' ({error})"
        ) from None
    return Spans()
