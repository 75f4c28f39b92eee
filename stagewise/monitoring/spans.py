"""OpenTelemetry spans: one for each request, under the caller's, and one for each of its tasks."""

import os
import time
from collections import OrderedDict
from importlib.metadata import version
from typing import Any

from opentelemetry.context import Context
from opentelemetry.exporter.otlp.proto.grpc.trace_exporter import OTLPSpanExporter
from opentelemetry.sdk.resources import SERVICE_NAME, OTELResourceDetector, Resource
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import BatchSpanProcessor
from opentelemetry.trace import SpanKind, StatusCode, set_span_in_context
from opentelemetry.trace.propagation.tracecontext import TraceContextTextMapPropagator

from ..executor.engine.observer import RequestRecord, TaskRecord
from ..executor.rpc.channels import proxy_options
from ..scheduler.errors import ConfigError
from .background import BackgroundObserver, Record

_PROTOCOL_VARIABLES = ("OTEL_EXPORTER_OTLP_TRACES_PROTOCOL", "OTEL_EXPORTER_OTLP_PROTOCOL")
_ENDPOINT_VARIABLES = ("OTEL_EXPORTER_OTLP_TRACES_ENDPOINT", "OTEL_EXPORTER_OTLP_ENDPOINT")
_MOST_TASKS = 256
# Tasks that outlive their request would otherwise pile up.
_MOST_REQUESTS = 10_000
_PROPAGATOR = TraceContextTextMapPropagator()


class Spans(BackgroundObserver):
    """Sends by OTLP over gRPC. The standard OTEL_* variables say where, and what to sample."""

    def __init__(self) -> None:
        super().__init__("the OpenTelemetry export")
        protocol = next(filter(None, map(os.getenv, _PROTOCOL_VARIABLES)), "grpc")
        if protocol != "grpc":
            raise ConfigError(f"--otel sends OTLP over grpc, but the protocol is set to {protocol}")
        endpoint = next(filter(None, map(os.getenv, _ENDPOINT_VARIABLES)), "localhost")
        options: Any = proxy_options(endpoint.split("://")[-1])  # The exporter's type is wrong.
        named = Resource.create({SERVICE_NAME: "stagewise"}).merge(OTELResourceDetector().detect())
        try:
            self._provider = TracerProvider(resource=named, shutdown_on_exit=False)
            exporter = OTLPSpanExporter(channel_options=options)
            self._provider.add_span_processor(BatchSpanProcessor(exporter))
        except ValueError as error:
            raise ConfigError(f"an OTEL_* variable is wrong: {error}") from None
        self._tracer = self._provider.get_tracer("stagewise", version("stagewise"))
        self._tasks: OrderedDict[str, list[TaskRecord]] = OrderedDict()
        self._finished: list[RequestRecord] = []

    def take(self, records: list[Record]) -> None:
        # A request is exported one interval late, since the task that failed it is reported just
        # after it.
        due, self._finished = self._finished, []
        for record in records:
            if isinstance(record, RequestRecord):
                self._finished.append(record)
                continue
            for ticket in set(record.tickets):
                if len(tasks := self._tasks.setdefault(ticket, [])) < _MOST_TASKS:
                    tasks.append(record)
        epoch_ns = time.time_ns() - time.monotonic_ns()
        for request in due:
            self._export(request, self._tasks.pop(request.ticket, []), epoch_ns)
        while len(self._tasks) > _MOST_REQUESTS + len(self._finished):
            self._tasks.popitem(last=False)

    def finish(self) -> None:
        self.take([])
        self._provider.shutdown()

    def _export(self, request: RequestRecord, tasks: list[TaskRecord], epoch_ns: int) -> None:
        def on_wall_clock(seconds: float) -> int:
            return epoch_ns + int(seconds * 1e9)

        span = self._tracer.start_span(
            request.pipeline,
            _PROPAGATOR.extract({"traceparent": request.traceparent or ""}, Context()),
            SpanKind.SERVER,
            {
                "stagewise.pipeline": request.pipeline,
                "stagewise.ticket": request.ticket,
                "stagewise.outcome": request.outcome,
            },
            start_time=on_wall_clock(request.accepted_at),
        )
        if not span.is_recording():
            return
        if request.session is not None:
            span.set_attribute("stagewise.session", request.session)
        if request.first_chunk_at is not None:
            span.add_event("first chunk", timestamp=on_wall_clock(request.first_chunk_at))
        inside = set_span_in_context(span)
        for task in tasks:
            attributes: dict[str, str | float] = {
                "stagewise.worker": task.worker,
                "stagewise.replica": task.replica,
                "stagewise.calls": len(task.tickets),
                "stagewise.queue_s": task.queue_s,
                "stagewise.transfer_s": task.transfer_s,
                "stagewise.compute_s": task.compute_s,
            }
            child = self._tracer.start_span(
                task.stage, inside, attributes=attributes, start_time=on_wall_clock(task.queued_at)
            )
            if task.failed:
                child.set_status(StatusCode.ERROR)
            child.end(on_wall_clock(min(task.reported_at, request.finished_at)))
        if request.error is not None:
            span.set_attribute("error.type", type(request.error).__name__)
            span.set_status(StatusCode.ERROR, str(request.error).partition("\n")[0][:1000])
        span.end(on_wall_clock(request.finished_at))
