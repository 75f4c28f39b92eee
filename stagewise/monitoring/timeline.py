"""Writes a timeline in the Trace Event format, which Perfetto opens."""

import fcntl
import os
from collections import OrderedDict
from collections.abc import Iterator
from contextlib import closing, contextmanager, suppress
from errno import EEXIST
from itertools import count
from time import monotonic
from typing import Any

import msgspec

from ..executor.engine.observer import RequestRecord, TaskRecord
from ..scheduler.errors import ConfigError
from .background import BackgroundObserver, Record

Event = dict[str, Any]

_END = b"\n]\n"
_MOST_TICKETS = 16
# For one request. Each element of a stream is a task, and a stream may be endless.
_MOST_TASKS = 10_000
# Tasks that outlive their request would otherwise pile up.
_MOST_REQUESTS = 50_000


class _Track(msgspec.Struct):
    number: int
    free_at: int = 0


class Timeline(BackgroundObserver):
    """A process for each pipeline, a track for each replica, a slice for each task.

    Each write ends the array and the next one overwrites that end, so the file is whole JSON
    whenever the process is killed between two writes.
    """

    def __init__(self, path: str) -> None:
        super().__init__(f"the trace in {path}")
        self._path = path
        self._origin = monotonic()
        self._numbers = count(1)
        self._processes: dict[str, int] = {}
        self._tracks: dict[tuple[str, str, int], list[_Track]] = {}
        # By ticket, the most recently active last.
        self._task_counts: OrderedDict[str, int] = OrderedDict()
        self._file = -1
        self._end_at = 1

    def start(self) -> None:
        try:
            self._file = os.open(self._path, os.O_RDWR | os.O_CREAT, 0o666)
            fcntl.flock(self._file, fcntl.LOCK_EX | fcntl.LOCK_NB)
            # A user who thinks `--trace` takes no value would overwrite the pipeline file after it.
            if os.pread(self._file, 2, 0) not in (b"", b"[\n"):
                raise FileExistsError(EEXIST, "the file exists, and is not a trace")
            os.ftruncate(self._file, 0)
            os.pwrite(self._file, b"[" + _END, 0)
        except OSError as error:
            self.finish()
            is_taken = isinstance(error, BlockingIOError)
            reason = "another process is writing one there" if is_taken else error.strerror
            raise ConfigError(f"cannot write a trace to {self._path}: {reason}") from None
        super().start()

    def take(self, records: list[Record]) -> None:
        events = [event for record in records for event in self._events(record)]
        if not events:
            return
        data = b",\n" if self._end_at > 1 else b"\n"
        data += b",\n".join(map(msgspec.json.encode, events)) + _END
        try:
            written = 0
            while written < len(data):
                written += os.pwrite(self._file, data[written:], self._end_at + written)
        except OSError:
            os.ftruncate(self._file, self._end_at + len(_END))
            os.pwrite(self._file, _END, self._end_at)
            raise
        self._end_at += len(data) - len(_END)

    def finish(self) -> None:
        with suppress(OSError):
            os.close(self._file)
        self._file = -1

    def _events(self, record: Record) -> Iterator[Event]:
        if (process := self._processes.get(record.pipeline)) is None:
            process = self._processes[record.pipeline] = next(self._numbers)
            yield _label("process_name", process, process, record.pipeline)
        if isinstance(record, RequestRecord):
            yield from self._request_events(record, process)
        elif self._count_task(record) <= _MOST_TASKS:
            yield from self._task_events(record, process)

    def _count_task(self, task: TaskRecord) -> int:
        """Returns how many tasks, with this one, the request that has had the fewest has had."""
        counts, tickets = self._task_counts, set(task.tickets)
        for ticket in tickets:
            counts[ticket] = counts.pop(ticket, 0) + 1
        fewest = min((counts[ticket] for ticket in tickets), default=0)
        while len(counts) > _MOST_REQUESTS:
            counts.popitem(last=False)
        return fewest

    def _task_events(self, task: TaskRecord, process: int) -> Iterator[Event]:
        start, end = self._microseconds(task.started_at), self._microseconds(task.ended_at)
        # Slices on a track cannot overlap, so a replica that makes calls at once gets more tracks.
        tracks = self._tracks.setdefault((task.pipeline, task.worker, task.replica), [])
        track = next((track for track in tracks if track.free_at <= start), None)
        if track is None:
            tracks.append(track := _Track(next(self._numbers)))
            extra = f", call {len(tracks)}" if len(tracks) > 1 else ""
            name = f"{task.worker} #{task.replica}{extra}"
            yield _label("thread_name", process, track.number, name)
        track.free_at = end
        details = {
            "tickets": task.tickets[:_MOST_TICKETS],
            "calls": len(task.tickets),
            "queue_ms": round(task.queue_s * 1000, 3),
            "transfer_ms": round(task.transfer_s * 1000, 3),
            "compute_ms": round(task.compute_s * 1000, 3),
            "failed": task.failed,
        }
        where = {"pid": process, "tid": track.number, "ts": start, "dur": end - start}
        yield {"ph": "X", "cat": "task", "name": task.stage, **where, "args": details}

    def _request_events(self, request: RequestRecord, process: int) -> Iterator[Event]:
        event = {"cat": "request", "name": "request", "pid": process, "tid": process}
        event["id2"] = {"local": hex(next(self._numbers))}
        details: dict[str, object] = {"ticket": request.ticket, "outcome": request.outcome}
        if request.session is not None:
            details["session"] = request.session
        if (tasks := self._task_counts.pop(request.ticket, 0)) > _MOST_TASKS:
            details["tasks"] = tasks
        yield {"ph": "b", **event, "ts": self._microseconds(request.accepted_at), "args": details}
        if request.first_chunk_at is not None:
            at = self._microseconds(request.first_chunk_at)
            yield {"ph": "n", **event, "name": "first chunk", "ts": at}
        yield {"ph": "e", **event, "ts": self._microseconds(request.finished_at)}

    def _microseconds(self, time: float) -> int:
        return round((time - self._origin) * 1e6)


@contextmanager
def observe_into(path: str | None) -> Iterator[list[Timeline]]:
    """The observers that write a timeline to `path`: none, if there is no path."""
    if path is None:
        yield []
        return
    with closing(Timeline(path)) as timeline:
        timeline.start()
        yield [timeline]


def _label(kind: str, process: int, track: int, name: str) -> Event:
    return {"ph": "M", "name": kind, "pid": process, "tid": track, "args": {"name": name}}
