"""Readers of streams that are no module: the caller, and the gathering of a list."""

from collections import deque
from collections.abc import Container, Iterable, Mapping
from typing import TYPE_CHECKING, Generic, TypeVar

from ..errors import CancelledError, TooLargeError
from ..values import MAX_ITEMS, Tensor, TensorList, Value, buffers_of, sequence_of
from .events import Chunk
from .runs import Run
from .state import Frame, Request, Shared
from .streams import GAP, Cursor, Next, Stream, Waiter

if TYPE_CHECKING:
    from .flow import Flow

K = TypeVar("K")


class Tap(Generic[K]):
    """Reads whole rows of one channel, so that the elements of one `yield` stay together."""

    def __init__(self, stream: Stream, run: Run) -> None:
        self.cursor = Cursor(stream, run)
        self.cursor.attach(run)
        self.columns: dict[K, int] = {}

    @staticmethod
    def over(streams: Mapping[K, Stream], run: Run) -> "list[Tap[K]]":
        taps: dict[object, Tap[K]] = {}
        for key, stream in streams.items():
            if stream.channel not in taps:
                taps[stream.channel] = Tap(stream, run)
            taps[stream.channel].columns[key] = stream.column
        return list(taps.values())

    def has_row(self) -> bool:
        return self.cursor.position < self.cursor.channel.end

    def take(self) -> dict[K, Value | None]:
        row = self.cursor.channel.rows[self.cursor.position]
        self.cursor.position += 1
        return {key: row[at] for key, at in self.columns.items() if row[at] is not GAP}


class ListReader(Run):
    """Gathers a stream for the readers that wait for its end."""

    def __init__(self, flow: "Flow", frame: Frame, source: str, stream: Stream) -> None:
        super().__init__(flow, frame)
        self._source = source
        self._cursor = self._read(Cursor(stream, self))
        self._elements: list[Tensor] = []
        self._bytes = 0

    def abandon(self) -> None:
        """All of the list's readers have been skipped."""
        self._cursor.release()
        self._end(None)

    def _work(self) -> None:
        cursor, flow, request = self._cursor, self._flow, self.request
        while not request.finished and (found := cursor.look()) is Next.READY:
            if (element := cursor.take()) is not None:
                assert not isinstance(element, TensorList)
                flow.leases.hold(request, buffers_of(element))
                self._elements.append(element)
                self._bytes += (size := flow.leases.cost_of([element]))
                flow.count_gathered(request, size)
            cursor.commit()
        if request.finished:
            return
        if len(self._elements) > MAX_ITEMS:
            text = f"a stream that is read as a list has more than {MAX_ITEMS:,} elements"
            flow.finish(request, TooLargeError(f"{text}; read it with `stream`"))
        elif found is Next.ERROR and cursor.channel.error:
            self.fail(cursor.channel.error)
        elif found is Next.END:
            self._end(sequence_of(self._elements))

    def _end(self, value: TensorList | None) -> None:
        self._finish()
        self._flow.count_gathered(self.request, -self._bytes)
        self._flow.end_reader(self.frame, self._source, value)
        self._flow.leases.drop_all(self.request, self._elements)

    def _blockers(self) -> Iterable[Waiter]:
        return [self._cursor.channel.source]


class ClientReader(Run):
    """Sends the caller a chunk for each row of some of the pipeline's stream outputs."""

    def __init__(
        self, flow: "Flow", frame: Frame, chunks: "Chunks", streams: Mapping[str, Stream]
    ) -> None:
        super().__init__(flow, frame)
        self._chunks = chunks
        self._taps = Tap.over(streams, self)
        chunks.taps += self._taps

    def is_draining(self, cursor: Cursor) -> bool:
        return cursor.position < cursor.channel.end

    def _work(self) -> None:
        self._chunks.send_rows()
        channels = [tap.cursor.channel for tap in self._taps]
        for error in filter(None, (channel.error for channel in channels)):
            # It stays at work, since other streams may still bring elements that came before.
            self._flow.fail_frame(self.frame, error, after_elements=True)
        if all(channel.has_ended and not channel.error for channel in channels):
            self.is_over = True
            self._flow.end_reader(self.frame, None, None)

    def _blockers(self) -> Iterable[Waiter]:
        return ()


class Chunks:
    """The chunks that one request's caller has been sent, and has not read yet."""

    def __init__(self, flow: "Flow", shared: Shared, request: Request) -> None:
        self._flow = flow
        self._shared = shared
        self._request = request
        # When each was sent, and how far its cursor may move once it is read. Or no time, for a
        # row that had nothing for the caller.
        self._unread: deque[tuple[float | None, Cursor | None, int]] = deque()
        self.taps: list[Tap[str]] = []
        self.timer = 0
        self.sent = 0

    def send_rows(self) -> None:
        for tap in self.taps:
            while tap.has_row():
                outputs = {name: value for name, value in tap.take().items() if value is not None}
                self._send(outputs, tap.cursor)

    def _send(self, outputs: dict[str, Value], cursor: Cursor | None = None) -> None:
        shared = self._shared
        position = cursor.position if cursor else 0
        self._unread.append((shared.now if outputs else None, cursor, position))
        if not outputs:
            self.credit(0)
            return
        buffers = tuple({buffer for value in outputs.values() for buffer in buffers_of(value)})
        shared.pool.retain(buffers)
        shared.commands.append(Chunk(self._request.ticket, outputs, buffers))
        self.sent += 1
        if not self.timer:
            self._watch()

    def send_whole(self, outputs: dict[str, Value], streams: Container[str]) -> None:
        """A sequence that stands in for a stream output goes element by element."""
        # A `final` output must not overtake its generator's last element.
        self.send_rows()
        self._send({name: value for name, value in outputs.items() if name not in streams})
        for name, value in outputs.items():
            if name in streams:
                for element in value.items if isinstance(value, TensorList) else (value,):
                    self._send({name: element})

    def credit(self, count: int) -> None:
        """The caller has read this many more."""
        unread, moved = self._unread, {}
        while unread and (count or unread[0][0] is None):
            sent_at, cursor, position = unread.popleft()
            count -= sent_at is not None
            if cursor:
                moved[cursor] = position
        for cursor, position in moved.items():
            cursor.move_to(position)

    def _watch(self) -> None:
        self.timer, ttl_s = 0, self._shared.limits.result_ttl_s
        if not self._unread or (sent_at := self._unread[0][0]) is None:
            return
        if self._shared.now < sent_at + ttl_s:
            self.timer = self._shared.timers.add(sent_at + ttl_s, self._watch)
        else:
            self._flow.finish(self._request, left_unread(ttl_s))


def left_unread(ttl_s: float) -> CancelledError:
    return CancelledError(
        f"a chunk of the stream was left unread for limits.result_ttl_s of {ttl_s:g} s"
    )
