"""The elements of streams between their source and their readers.

The rules:
- A source appends rows to its channel, with a cell for each output. Each reader has a cursor.
- A row is freed once every cursor is done with it.
- A source runs at most a window ahead of any cursor, unless that cursor's reader is waiting,
  however indirectly, for the source itself. What is held beyond the window counts as gathered.
- An error comes after the rows before it, and counts only if a reader gets that far.
"""

from collections import deque
from collections.abc import Iterable
from enum import Enum
from typing import TYPE_CHECKING, Any, Protocol

from ..errors import StagewiseError
from ..values import Value, count_items, iterate_items

if TYPE_CHECKING:
    from .flow import Flow
    from .runs import Run

# In a row, for an output that has no element there. None is an element that was skipped.
GAP: Any = object()


class Next(Enum):
    """What a reader finds when it looks for its next element."""

    READY = 0
    WAIT = 1
    END = 2
    ERROR = 3


class Waiter(Protocol):
    """Anything that can hold a request up."""

    def waits_for(self) -> Iterable["Waiter"]:
        """Nothing, if it is at work or waits for something outside the request."""


class Channel:
    """The rows that one source has made, and that some reader is not done with."""

    def __init__(self, flow: "Flow", source: "Run", window: int) -> None:
        self._flow = flow
        self.source = source
        self.window = window
        self.rows: dict[int, list[Any]] = {}
        self._first = self.end = 0
        self._gathered: dict[int, int] = {}
        self.cursors: list[Cursor] = []
        self.has_ended = False
        self.error: StagewiseError | None = None
        # A reader has stopped before the end.
        self.was_stopped = False

    def append(self, row: list[Any]) -> None:
        if not self.cursors:
            self._first = self.end = self.end + 1
            return
        request = self.source.request
        self._flow.leases.hold_all(request, row)
        self.rows[self.end] = row
        self.end += 1
        if len(self.rows) > self.window:
            size = self._gathered[self.end - 1] = self._flow.leases.cost_of(row)
            self._flow.count_gathered(request, size)
        self._wake_readers()

    def close(self, error: StagewiseError | None = None) -> None:
        self.has_ended, self.error = True, error
        self._wake_readers()

    def credit(self, promised: int = 0) -> int:
        """How many rows the source may begin, beyond those `promised` by work under way."""
        room = credit = self.window - promised
        for cursor in self.cursors:
            own = room - (self.end - cursor.done)
            if own < credit and (own > 0 or not self.is_awaited_by(cursor.reader)):
                credit = own
        blocked = self.source.request.blocked
        if credit <= 0 and not promised:
            blocked[self] = None
        elif blocked:
            blocked.pop(self, None)
        return credit

    def lagging_readers(self) -> list[Waiter]:
        return [each.reader for each in self.cursors if self.end - each.done >= self.window]

    def is_awaited_by(self, reader: Waiter) -> bool:
        seen, unvisited = {reader}, [reader]
        while unvisited:
            for other in unvisited.pop().waits_for():
                if other is self.source:
                    return True
                if other not in seen:
                    seen.add(other)
                    unvisited.append(other)
        return False

    def trim(self) -> None:
        """A cursor has moved on, or has gone."""
        request = self.source.request
        least = min((cursor.done for cursor in self.cursors), default=self.end)
        while self._first < least:
            self._flow.leases.drop_all(request, self.rows.pop(self._first))
            if self._gathered and (size := self._gathered.pop(self._first, 0)):
                self._flow.count_gathered(request, -size)
            self._first += 1
        self.source.wake()

    def _wake_readers(self) -> None:
        for cursor in self.cursors:
            if cursor.run:
                cursor.run.wake()


class Stream:
    """A stream as a frame's value: one column of a channel."""

    __slots__ = ("channel", "column")

    def __init__(self, channel: Channel, column: int) -> None:
        self.channel = channel
        self.column = column


class Cursor:
    """One reader's position in a stream. It is made before the source's first row."""

    def __init__(self, stream: Stream, reader: Waiter) -> None:
        self.stream = stream
        self.channel = stream.channel
        self.reader = reader
        # The reader, once it has begun.
        self.run: Run | None = None
        # The next row to hand out, and the first that is still needed.
        self.position = self.done = 0
        self._uncommitted: deque[int] = deque()
        self.channel.cursors.append(self)

    def attach(self, run: "Run") -> None:
        self.reader = self.run = run

    def look(self) -> Next:
        channel, column = self.channel, self.stream.column
        while self.position < channel.end:
            if channel.rows[self.position][column] is not GAP:
                return Next.READY
            self.position += 1
            if not self._uncommitted:
                self.move_to(self.position)
        return Next.ERROR if channel.error else Next.END if channel.has_ended else Next.WAIT

    def is_starved(self) -> bool:
        """As `look` finding that it must wait, but with no effect."""
        channel, column = self.channel, self.stream.column
        ahead = (channel.rows[at][column] for at in range(self.position, channel.end))
        return not channel.has_ended and all(cell is GAP for cell in ahead)

    def is_draining(self) -> bool:
        """Of a channel that has failed: whether the reader may still make something of its rows."""
        return self.run is not None and self.run.is_draining(self)

    def take(self) -> Value | None:
        """After `look` has found it ready. The element stays leased until its `commit`."""
        self._uncommitted.append(self.position)
        self.position += 1
        element: Value | None = self.channel.rows[self.position - 1][self.stream.column]
        return element

    def commit(self) -> None:
        """The reader is done with the oldest element that it took."""
        self._uncommitted.popleft()
        self.move_to(self._uncommitted[0] if self._uncommitted else self.position)

    def move_to(self, done: int) -> None:
        self.done = done
        self.channel.trim()

    def release(self, *, stopped: bool = False) -> None:
        if self in self.channel.cursors:
            self.channel.cursors.remove(self)
            self.channel.was_stopped |= stopped
            self.channel.trim()


class Items:
    """The elements of a sequence or the rows of a tensor, read as a cursor reads a stream."""

    def __init__(self, value: Value) -> None:
        self._left = count_items(value) or 0
        self._items = iterate_items(value)

    def look(self) -> Next:
        return Next.READY if self._left else Next.END

    def take(self) -> Value | None:
        self._left -= 1
        return next(self._items)

    def commit(self) -> None:
        pass
