"""What a running pipeline reports, for metrics and traces. Times are `time.monotonic` seconds."""

from collections.abc import Callable, Sequence
from time import monotonic

from msgspec import Struct

from ...scheduler.machine.events import Record
from ..system.logs import log
from .request import Request
from .table import outcome_name


class TaskRecord(Struct, frozen=True):
    """One run of a stage in one replica."""

    pipeline: str
    stage: str
    worker: str
    replica: int
    # One for each call: more than one is a batch.
    tickets: tuple[str, ...]
    # Its oldest call became ready; it was sent; the replica began and ended; the report arrived.
    queued_at: float
    sent_at: float
    started_at: float
    ended_at: float
    reported_at: float
    # The three parts of the whole span. Transfer is messages and copies.
    queue_s: float
    transfer_s: float
    compute_s: float
    failed: bool


class RequestRecord(Struct, frozen=True):
    """One request, from its acceptance to its outcome."""

    pipeline: str
    ticket: str
    accepted_at: float
    finished_at: float
    # "ok", "failed", "cancelled", "deadline" or "unavailable".
    outcome: str
    error: Exception | None
    # The caller's W3C trace context, if it sent one.
    traceparent: str | None
    # If its caller streamed, and got any chunk.
    first_chunk_at: float | None = None
    session: str | None = None


class Observer:
    """Its methods run on the engine's loop, so they must be quick."""

    def task_finished(self, record: TaskRecord) -> None:
        """A replica reported on a task."""

    def first_chunk(self, pipeline: str, seconds: float) -> None:
        """A stream's first chunk was ready, this long after its acceptance."""

    def request_finished(self, record: RequestRecord) -> None:
        """An accepted request got its outcome."""


class Observers:
    """The observers of one pipeline. One that fails harms no request."""

    def __init__(self, pipeline: str, observers: Sequence[Observer]) -> None:
        self._pipeline = pipeline
        self._observers = tuple(observers)

    def __bool__(self) -> bool:
        return bool(self._observers)

    def first_chunk(self, seconds: float) -> None:
        self._tell(lambda observer: observer.first_chunk(self._pipeline, seconds))

    def request_finished(self, request: Request) -> None:
        if self._observers:
            record = RequestRecord(
                self._pipeline,
                request.ticket,
                request.accepted_at,
                request.finished_at,
                outcome_name(request.outcome),
                request.outcome.error,
                request.traceparent,
                request.first_chunk_at,
                request.session.id if request.session else None,
            )
            self._tell(lambda observer: observer.request_finished(record))

    def task_finished(self, record: Record) -> None:
        report = record.report
        where = record.stage, record.worker, record.index, record.tickets
        times = record.queued_at, record.sent_at, report.started_at, report.ended_at, monotonic()
        parts = record.queue_s, record.transfer_s, report.compute_s
        task = TaskRecord(self._pipeline, *where, *times, *parts, report.failure is not None)
        self._tell(lambda observer: observer.task_finished(task))

    def _tell(self, news: Callable[[Observer], None]) -> None:
        for observer in self._observers:
            try:
                news(observer)
            except Exception:
                log.exception("an observer of pipeline %r failed", self._pipeline)
