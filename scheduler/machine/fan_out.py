"""`for_each`: makes a call for each item, and passes on the results in order.

The rules:
- Items come from tensors, sequences and streams alike. Only a window of them is under way, and each
  ranks as a request accepted when it was issued.
- Results are gathered, or if the stage has streams, appended to its channel.
- An item that itself streams has channels of its own, which are forwarded when its turn comes.
"""

from collections.abc import Iterable
from typing import TYPE_CHECKING, Any

from ..errors import StagewiseError
from ..values import TensorList
from .gather import Gathering, check_counts
from .messages import Row
from .runs import Run
from .state import Call, Frame, Vertex
from .streams import GAP, Channel, Cursor, Items, Next, Stream, Waiter
from .taps import Tap

if TYPE_CHECKING:
    from .flow import Flow

# Results that wait for a slow one before them are passed on this many at a time.
_ROWS_PER_STEP = 16


class _Item:
    __slots__ = ("results", "taps", "worker")

    def __init__(self) -> None:
        self.results: Row | StagewiseError | None = None
        # For an item that streams: what runs it, and its channels.
        self.worker: Waiter | None = None
        self.taps: list[Tap[int]] = []


class FanOut(Run):
    """The calls of one `for_each`. Raises ValueError, whose text follows a module's name."""

    def __init__(self, flow: "Flow", frame: Frame, vertex: Vertex, inputs: list[Any]) -> None:
        super().__init__(flow, frame)
        self._vertex, self._inputs = vertex, inputs
        slots, head = vertex.stage.slots, vertex.stage.head
        each = {at: inputs[at] for at, slot in enumerate(slots) if slot.each}
        check_counts({slots[at].port: v for at, v in each.items() if type(v) is not Cursor})
        self._sources: dict[int, Cursor | Items] = {
            at: self._read(value) if type(value) is Cursor else Items(value)
            for at, value in each.items()
        }
        self._needed = [at for at in each if not head.signature.inputs[slots[at].port].optional]
        self._gathering = None
        if head.streams:
            self.channel = Channel(flow, self, vertex.window)
        else:
            self._gathering = Gathering(vertex, inputs)
        self._items: dict[int, _Item] = {}
        self._issued = self._returned = self._passed = 0
        self._has_more = True
        self._is_stopping = False

    def deliver(self, call: Call, results: Row | StagewiseError) -> None:
        item = self._items.get(call.item)
        if item is not None and item.results is None:
            if isinstance(results, list):
                self._flow.leases.hold_all(self.request, results)
            item.results = results
            self._returned += 1
            self.wake()

    def take_error(self, call: Call, error: StagewiseError) -> bool:
        if self.channel:
            self.deliver(call, error)
        return self.channel is not None

    def follow(self, call: Call, worker: Waiter, streams: dict[int, Stream]) -> None:
        """The item of this call gives these streams, by column."""
        if (item := self._items.get(call.item)) is not None:
            item.worker = worker
            taps = Tap.over(streams, self)
            item.taps += taps
            for tap in taps if self._is_stopping else ():
                tap.cursor.release(stopped=True)
            self.wake()

    def is_draining(self, cursor: Cursor) -> bool:
        # An item's own failure matters only once its turn comes.
        return cursor in self.cursors and super().is_draining(cursor)

    def _work(self) -> None:
        self._pass_on()
        if self.error or self.request.finished:
            return
        self._issue_items()
        if not self._has_more and not self._items:
            self._end()

    def _issue_items(self) -> None:
        vertex, channel, sources = self._vertex, self.channel, self._sources
        window = vertex.stage.window
        while self._has_more and self._issued - self._returned < window:
            found = [source.look() for source in sources.values()]
            if found.count(Next.READY) < len(found):
                self._on_no_item(found)
                return
            if vertex.items_stream and len(self._items) >= window:
                return
            if channel and not vertex.items_stream and channel.credit(len(self._items)) <= 0:
                return
            inputs = list(self._inputs)
            for at, source in sources.items():
                inputs[at] = source.take()
            call = self._flow.new_call(self.frame, vertex, inputs, self, self._add_item())
            if self.cursors and any(inputs[at] is None for at in self._needed):
                self.deliver(call, [None] * len(vertex.keep))
            else:
                self._flow.issue(call)

    def _add_item(self) -> int:
        self._items[self._issued] = _Item()
        self._issued += 1
        return self._issued - 1

    def _on_no_item(self, found: list[Next]) -> None:
        error: StagewiseError | None = None
        if Next.ERROR in found:
            error = next(c.channel.error for c in self.cursors if c.look() is Next.ERROR)
        elif Next.WAIT in found:
            return
        elif Next.READY in found:
            slots = self._vertex.stage.slots
            ended = next(slots[at].port for at, s in self._sources.items() if s.look() is Next.END)
            text = f"needs as many items in each `for_each` input, but {ended!r} has only"
            error = self._flow.mistake(self.frame, self._vertex, f"{text} {self._issued}", ())
        self._has_more = False
        if error:
            self._items[self._add_item()].results = error
            self.wake()

    def _pass_on(self) -> None:
        for _ in range(_ROWS_PER_STEP):
            if (item := self._items.get(self._passed)) is None:
                return
            if item.taps and not self._is_stopping and not self._forward(item):
                return
            if item.results is None:
                return
            if isinstance(item.results, list):
                if not self._is_stopping and not self._emit(item.results):
                    return
                self._flow.leases.drop_all(self.request, item.results)
            elif not self._is_stopping:
                self.fail(item.results)
                return
            for tap in item.taps:
                tap.cursor.release()
            del self._items[self._passed]
            self._passed += 1
            for source in self._sources.values() if not self._is_stopping else ():
                source.commit()
        self.wake()

    def _forward(self, item: _Item) -> bool:
        """Whether all that the item has streamed so far is in the channel."""
        assert self.channel is not None
        for tap in item.taps:
            while tap.has_row():
                if self.channel.credit() <= 0:
                    return False
                row = [GAP] * len(self._vertex.keep)
                for column, element in tap.take().items():
                    row[column] = element
                self.channel.append(row)
                tap.cursor.move_to(tap.cursor.position)
        for tap in item.taps:
            if error := tap.cursor.channel.error:
                self.fail(error)
                return False
        return True

    def _emit(self, results: Row) -> bool:
        """Whether there was room for the item's results."""
        if self._gathering:
            try:
                self._gathering.add(results)
            except ValueError as error:
                self.fail(self._flow.mistake(self.frame, self._vertex, str(error), ()))
                return False
            self._flow.leases.hold_all(self.request, results)
            return True
        assert self.channel is not None
        row: list[Any] = results
        if self._vertex.items_stream:
            # An item that was skipped has no part in a flat stream.
            flat = self._vertex.flat
            row = [GAP if at in flat and v is None else v for at, v in enumerate(results)]
            if all(cell is GAP for cell in row):
                return True
            if self.channel.credit() <= 0:
                return False
        if any(type(cell) is TensorList for cell in row):
            cells = [cell.items if type(cell) is TensorList else [cell] for cell in row]
            for at in range(max(map(len, cells))):
                self.channel.append([each[at] if at < len(each) else GAP for each in cells])
        else:
            self.channel.append(row)
        return True

    def _end(self) -> None:
        self._finish()
        if self._gathering:
            self._flow.end_gathered(self.frame, self._vertex, self._gathering)
        else:
            self._flow.end(self.frame, self._vertex, [None] * len(self._vertex.keep))

    def _may_stop(self, channel: Channel) -> bool:
        head = self._vertex.stage.head
        # Every item must have its effect, unless a reader's early stop reaches a source here.
        has_effects = head.side_effects or head.keeps_state
        is_source = self._vertex.items_stream or bool(self.cursors)
        return not has_effects or (is_source and channel.was_stopped)

    def _stop(self) -> None:
        """Items that are under way end by themselves, since nobody reads their streams."""
        if not self._is_stopping:
            self._is_stopping, self._has_more = True, False
            for item in self._items.values():
                for tap in item.taps:
                    tap.cursor.release(stopped=True)
        self._pass_on()
        if not self._items:
            self._end()

    def _blockers(self) -> Iterable[Waiter]:
        lagging = self.channel.lagging_readers() if self.channel else []
        if (item := self._items.get(self._passed)) is None:
            starved = [c.channel.source for c in self.cursors if c.is_starved()]
            return starved or lagging
        if item.results is not None or any(tap.has_row() for tap in item.taps):
            return lagging
        return [item.worker] if item.worker else []
