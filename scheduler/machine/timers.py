"""Things to do at a given time."""

from collections.abc import Callable
from heapq import heapify, heappop, heappush
from itertools import count


class Timers:
    """A heap of actions, each of which can be cancelled by its id."""

    def __init__(self) -> None:
        self._heap: list[tuple[float, int]] = []
        self._actions: dict[int, Callable[[], None]] = {}
        self._ids = count(1)

    def add(self, when: float, action: Callable[[], None]) -> int:
        timer = next(self._ids)
        self._actions[timer] = action
        heappush(self._heap, (when, timer))
        return timer

    def cancel(self, timer: int) -> None:
        self._actions.pop(timer, None)
        # Far deadlines of quick requests would otherwise pile up.
        if len(self._heap) > 2 * len(self._actions) + 64:
            self._heap = [entry for entry in self._heap if entry[1] in self._actions]
            heapify(self._heap)

    def earliest(self) -> float | None:
        heap = self._heap
        while heap and heap[0][1] not in self._actions:
            heappop(heap)
        return heap[0][0] if heap else None

    def run_due(self, now: float) -> None:
        while (when := self.earliest()) is not None and when <= now:
            self._actions.pop(heappop(self._heap)[1])()
