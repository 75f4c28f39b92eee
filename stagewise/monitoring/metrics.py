"""Prometheus metrics. Histograms are counted as records come; the rest is read at a scrape."""

import threading
from bisect import bisect_left
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from itertools import accumulate
from typing import Any

from prometheus_client import ProcessCollector, generate_latest
from prometheus_client.core import (
    CounterMetricFamily,
    GaugeMetricFamily,
    HistogramMetricFamily,
    Metric,
)
from prometheus_client.registry import Collector
from prometheus_client.utils import floatToGoString

from ..executor.engine.observer import Observer, RequestRecord, TaskRecord
from ..executor.engine.table import OUTCOMES

# `Engine.stats()` by pipeline, each with `ready` added.
Stats = Mapping[str, Mapping[str, Any]]

_SECONDS = tuple(float(f"{step}e{power}") for power in range(-5, 2) for step in (1, 2.5, 5))
_CALLS = tuple(2**power for power in range(11))

_STAGE_HISTOGRAMS = {
    "stage_queue_seconds": "Time that a task waited for a replica.",
    "stage_transfer_seconds": "Time that a task spent on messages and copies.",
    "stage_compute_seconds": "Time that a task spent in its modules.",
    "stage_batch_size": "Calls in a task.",
}
# For each part of the stats: a metric's name, its key there, and its help.
_READINGS = {
    "requests": (
        ("requests_running", "running", "Requests accepted and not finished."),
        ("results_unfetched", "unfetched", "Results that wait to be fetched."),
    ),
    "memory": (
        ("memory_held_bytes", "held_bytes", "Running requests' inputs, and unfetched results."),
        ("memory_limit_bytes", "limit_bytes", "The most that may be held."),
        ("shared_memory_bytes", "managed_bytes", "Shared buffers, in use or pooled."),
        ("shared_memory_leased_bytes", "leased_bytes", "Shared buffers in use."),
        ("device_to_host_copies_total", "device_to_host_copies", "Tensors copied from a device."),
        ("device_to_host_bytes_total", "device_to_host_bytes", "Bytes copied from a device."),
    ),
    "streams": (
        ("streams_open", "open", "Running requests whose results are read as a stream."),
        ("stream_chunks_total", "chunks", "Chunks given to the callers of streams."),
    ),
    "sessions": (
        ("sessions_live", "live", "Sessions that have started and not ended."),
        ("session_state_bytes", "state_bytes", "The `state` that is held for sessions."),
    ),
    "stages": (
        ("stage_queued_calls", "queued", "Calls that have not been sent to a replica."),
        ("stage_cache_bytes", "cache_bytes", "Key-value caches of a `generate` module."),
        ("stage_failures_total", "failed", "Tasks that failed."),
    ),
    "workers": (
        ("worker_replicas", "replicas", "Replicas that the plan has."),
        ("worker_ready_replicas", "ready", "Replicas that are up."),
        ("worker_restarts_total", "restarts", "Replicas started in place of one that ended."),
    ),
}
_LABELS = {"stages": "stage", "workers": "worker"}


class _Histogram:
    """Several times quicker than prometheus-client's, which walks its buckets and locks each."""

    __slots__ = ("bounds", "counts", "total")

    def __init__(self, bounds: Sequence[float] = _SECONDS) -> None:
        self.bounds = bounds
        self.counts = [0] * (len(bounds) + 1)
        self.total = 0.0

    def add(self, value: float) -> None:
        self.counts[bisect_left(self.bounds, value)] += 1
        self.total += value


class Metrics(Observer):
    """An observer that keeps the metrics, and renders them for a scrape."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._durations: defaultdict[str, _Histogram] = defaultdict(_Histogram)
        self._first_chunks: defaultdict[str, _Histogram] = defaultdict(_Histogram)
        self._stages: defaultdict[tuple[str, str], tuple[_Histogram, ...]] = defaultdict(
            lambda: (_Histogram(), _Histogram(), _Histogram(), _Histogram(_CALLS))
        )
        self._process = ProcessCollector(registry=None)

    def task_finished(self, record: TaskRecord) -> None:
        with self._lock:
            queue, transfer, compute, batch = self._stages[record.pipeline, record.stage]
            queue.add(record.queue_s)
            transfer.add(record.transfer_s)
            compute.add(record.compute_s)
            batch.add(len(record.tickets))

    def first_chunk(self, pipeline: str, seconds: float) -> None:
        with self._lock:
            self._first_chunks[pipeline].add(seconds)

    def request_finished(self, record: RequestRecord) -> None:
        with self._lock:
            self._durations[record.pipeline].add(record.finished_at - record.accepted_at)

    def render(self, stats: Stats) -> bytes:
        families = [*_readings(stats), *self._histograms(stats), *self._process.collect()]
        return generate_latest(_Collected(families))

    def _histograms(self, stats: Stats) -> Iterator[Metric]:
        durations = HistogramMetricFamily(
            "stagewise_request_duration_seconds",
            "Time from a request's acceptance to its outcome.",
            labels=["pipeline"],
        )
        first_chunks = HistogramMetricFamily(
            "stagewise_first_chunk_seconds",
            "Time from a stream's acceptance to its first chunk.",
            labels=["pipeline"],
        )
        families = [
            HistogramMetricFamily(f"stagewise_{name}", text, labels=["pipeline", "stage"])
            for name, text in _STAGE_HISTOGRAMS.items()
        ]
        for pipeline, own in stats.items():
            with self._lock:
                duration, first_chunk = self._durations[pipeline], self._first_chunks[pipeline]
            self._add(durations, [pipeline], duration)
            self._add(first_chunks, [pipeline], first_chunk)
            for stage in own["stages"]:
                with self._lock:
                    histograms = self._stages[pipeline, stage]
                for family, histogram in zip(families, histograms, strict=True):
                    self._add(family, [pipeline, stage], histogram)
        yield from (durations, first_chunks, *families)

    def _add(self, family: HistogramMetricFamily, labels: list[str], found: _Histogram) -> None:
        with self._lock:
            counts, total = list(accumulate(found.counts)), found.total
        bounds = [*map(floatToGoString, found.bounds), "+Inf"]
        family.add_metric(labels, list(zip(bounds, counts, strict=True)), total)


class _Collected(Collector):
    def __init__(self, families: list[Metric]) -> None:
        self._families = families

    def collect(self) -> Iterable[Metric]:
        return self._families


def _readings(stats: Stats) -> Iterator[Metric]:
    ready = _family("pipeline_ready", "1 if the pipeline takes requests.")
    requests = _family("requests_total", "Requests, by how they ended.", "outcome")
    for pipeline, own in stats.items():
        ready.add_metric([pipeline], own["ready"])
        for outcome in (*OUTCOMES, "refused"):
            requests.add_metric([pipeline, outcome], own["requests"][outcome])
    yield from (ready, requests)
    for part, readings in _READINGS.items():
        label = _LABELS.get(part)
        for name, key, text in readings:
            family = _family(name, text, label)
            for pipeline, own in stats.items():
                if label is None:
                    family.add_metric([pipeline], own[part][key])
                    continue
                for member, values in own[part].items():
                    family.add_metric([pipeline, member], values[key])
            yield family


def _family(
    name: str, text: str, label: str | None = None
) -> CounterMetricFamily | GaugeMetricFamily:
    kind = CounterMetricFamily if name.endswith("_total") else GaugeMetricFamily
    return kind(f"stagewise_{name}", text, labels=["pipeline", label] if label else ["pipeline"])
