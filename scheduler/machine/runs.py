"""Work that outlasts one call: a `for_each`, an open call, or the reading of a stream.

The rules:
- A run is woken when something that it waits for changes, and then does a bounded step.
- A source stops once its last reader has gone, and so on upstream. That is success.
- A source that has failed waits to see whether a reader gets as far as its error.
"""

from abc import ABC, abstractmethod
from collections.abc import Iterable
from typing import TYPE_CHECKING

from ..errors import StagewiseError
from .state import Call, Frame
from .streams import Channel, Cursor, Waiter

if TYPE_CHECKING:
    from .flow import Flow


class Run(ABC):
    """It may read streams through `cursors`, and may be the source of a `channel`."""

    channel: Channel | None = None
    error: StagewiseError | None = None
    is_over = False
    _is_due = False
    _has_reported = False
    # It ends because no reader is left, though none of them stopped early.
    _is_unwanted = False

    def __init__(self, flow: "Flow", frame: Frame) -> None:
        self._flow = flow
        self.frame = frame
        self.request = frame.request
        self.cursors: list[Cursor] = []

    def wake(self) -> None:
        if not self._is_due and not self.is_over:
            self._is_due = True
            self._flow.pending.append((Run._advance, self, None))

    def waits_for(self) -> Iterable[Waiter]:
        if self.is_over:
            return ()
        if self.error:
            return [cursor.reader for cursor in self.channel.cursors] if self.channel else ()
        return self._blockers()

    def take_error(self, call: Call, error: StagewiseError) -> bool:
        """One of its calls has failed. Whether it deals with that, or leaves it to its frame."""
        return False

    def fail(self, error: StagewiseError) -> None:
        if self.error or self.is_over:
            return
        self.error = error
        if self.channel:
            self.channel.close(error)
            self.request.failed_channels.append(self.channel)
            self.wake()
        else:
            self._report(error)

    def is_draining(self, cursor: Cursor) -> bool:
        return not (self.error or self.is_over)

    def is_unblocked(self) -> bool:
        """For a source whose channel is among its request's blocked ones."""
        assert self.channel is not None
        return self._error_is_awaited(self.channel) if self.error else self.channel.credit() > 0

    @abstractmethod
    def _work(self) -> None: ...

    @abstractmethod
    def _blockers(self) -> Iterable[Waiter]: ...

    def _may_stop(self, channel: Channel) -> bool:
        return False

    def _stop(self) -> None:  # noqa: B027 - only sources are stopped
        """Its last reader has gone."""

    def _report(self, error: StagewiseError) -> None:
        self._flow.fail_frame(self.frame, error, after_elements=True)

    def _read(self, cursor: Cursor) -> Cursor:
        cursor.attach(self)
        self.cursors.append(cursor)
        return cursor

    def _finish(self) -> None:
        self.is_over = True
        if self.channel:
            self.request.blocked.pop(self.channel, None)
            if not self.error:
                self.channel.close()
        for cursor in self.cursors:
            cursor.release(stopped=not self._is_unwanted)

    def _error_is_awaited(self, channel: Channel) -> bool:
        return not channel.cursors or any(channel.is_awaited_by(c.reader) for c in channel.cursors)

    def _advance(self, _: None) -> None:
        self._is_due = False
        channel, request = self.channel, self.request
        if request.finished or self.is_over:
            return
        if channel and not channel.cursors and self._may_stop(channel):
            self._is_unwanted = not channel.was_stopped
            self._stop()
        elif not self.error:
            self._work()
        elif channel and not self._has_reported:
            request.blocked[channel] = None
            if self._error_is_awaited(channel):
                self._has_reported = True
                del request.blocked[channel]
                self._report(self.error)
        if request.blocked or request.failure:
            self._flow.review(request)
