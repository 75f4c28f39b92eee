"""What a running pipeline reports, for metrics and traces. Times are `time.monotonic` seconds."""

from msgspec import Struct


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
    pipeline: str
    ticket: str
    accepted_at: float
    finished_at: float
    # "ok", "failed", "cancelled", "deadline" or "unavailable".
    outcome: str
    error: Exception | None
    # The caller's W3C trace context, if it sent one.
    traceparent: str | None


class Observer:
    """Its methods run on the dispatcher's path, on any thread: they must be quick."""

    def task_finished(self, record: TaskRecord) -> None:
        """A replica reported on a task."""

    def request_finished(self, record: RequestRecord) -> None:
        """An accepted request got its outcome."""
