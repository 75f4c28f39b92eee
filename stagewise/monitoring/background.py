"""An observer whose work is done on a thread, away from the dispatcher."""

import logging
import threading
from abc import ABC, abstractmethod
from collections import deque

from ..executor.engine.observer import Observer, RequestRecord, TaskRecord

log = logging.getLogger(__name__)

Record = TaskRecord | RequestRecord

_INTERVAL_S = 0.2
_MOST_WAITING = 50_000
# A stuck disk or collector must not keep the process from ending.
_CLOSE_S = 5.0


class BackgroundObserver(Observer, ABC):
    """If the thread falls behind, records are dropped: a request never waits for it."""

    def __init__(self, label: str) -> None:
        self._label = label
        self._waiting: deque[Record] = deque()
        self._dropped = 0
        self._closing = threading.Event()
        self._thread = threading.Thread(target=self._work, name="stagewise-observer", daemon=True)

    @abstractmethod
    def take(self, records: list[Record]) -> None:
        """Called at every interval, with what has come since the last."""

    @abstractmethod
    def finish(self) -> None:
        """Called once, after the last `take`."""

    def start(self) -> None:
        self._thread.start()

    def close(self) -> None:
        self._closing.set()
        if self._thread.is_alive():
            self._thread.join(_CLOSE_S)
        if self._dropped:
            log.warning("%s lacks %d records, which it could not take", self._label, self._dropped)

    def task_finished(self, record: Record) -> None:
        if len(self._waiting) < _MOST_WAITING:
            self._waiting.append(record)
        else:
            self._dropped += 1

    request_finished = task_finished

    def _work(self) -> None:
        try:
            while True:
                is_last = self._closing.wait(_INTERVAL_S)
                self.take([self._waiting.popleft() for _ in range(len(self._waiting))])
                if is_last:
                    return
        except OSError as error:
            log.error("%s ends here: %s", self._label, error.strerror)
        finally:
            self.finish()
