"""Carries a decoupled model's responses from the threads that send them to the module's call."""

import threading
from collections import deque
from collections.abc import Callable, Iterator

from ...executor.backends.current import cancelled
from ...executor.tensors.arrays import Array
from ...scheduler.errors import CancelledError
from .backend_utils import (
    TRITONSERVER_RESPONSE_COMPLETE_FINAL,
    InferenceResponse,
    TritonModelException,
)

Outputs = dict[str, Array]

# A `send` that waits holds up the model's other requests, so it waits only with this much unread.
_MOST_BYTES = 16 << 20
_RESPONSE_BYTES = 1024
_LONGEST_PAUSE_S = 300
_CANCEL_POLL_S = 0.1


class Responses:
    """One request's. Iterating gives their outputs, and then raises the error that ended them."""

    def __init__(self, outputs_of: Callable[[InferenceResponse], Outputs]) -> None:
        self._outputs_of = outputs_of
        self._changed = threading.Condition()
        self._unread: deque[tuple[Outputs, int]] = deque()
        self._bytes = 0
        self._has_ended = False
        self._error: BaseException | None = None
        # Nobody will read another.
        self.is_cancelled = False

    def add(self, response: InferenceResponse) -> None:
        try:
            # Copies, because a model may use an array again once it has sent it.
            outputs = {name: array.copy() for name, array in self._outputs_of(response).items()}
        except Exception as error:
            self.end(error)
            return
        size = _RESPONSE_BYTES + sum(map(_size_of, outputs.values()))
        with self._changed:
            if not self._changed.wait_for(self._has_room, _LONGEST_PAUSE_S):
                self.end(TimeoutError(f"its responses were unread for {_LONGEST_PAUSE_S} s"))
            if outputs and not self._has_ended:
                self._unread.append((outputs, size))
                self._bytes += size
                self._changed.notify_all()

    def end(self, error: BaseException | None = None) -> None:
        """Only the first end counts."""
        with self._changed:
            if not self._has_ended:
                self._has_ended, self._error = True, error
                self._changed.notify_all()

    def cancel(self) -> None:
        with self._changed:
            self.is_cancelled = self._error is not None or not self._has_ended
            self._unread.clear()
            self.end()

    def __iter__(self) -> Iterator[Outputs]:
        while True:
            with self._changed:
                while not (self._unread or self._has_ended):
                    if not self._changed.wait(_CANCEL_POLL_S) and cancelled():
                        raise CancelledError("the call was cancelled")
                if not self._unread:
                    break
                outputs, size = self._unread.popleft()
                self._bytes -= size
                self._changed.notify_all()
            yield outputs
        if self._error:
            raise self._error

    def _has_room(self) -> bool:
        return self._has_ended or self._bytes < _MOST_BYTES


class ResponseSender:
    """What `get_response_sender` returns. Any thread may use it."""

    def __init__(self, responses: Responses) -> None:
        self._responses = responses
        self._is_closed = False

    def send(self, response: InferenceResponse | None = None, flags: int = 0) -> None:
        if self._is_closed:
            raise TritonModelException("the response sender is closed: it has sent the final flag")
        if flags not in (0, TRITONSERVER_RESPONSE_COMPLETE_FINAL):
            raise TritonModelException(f"a response cannot have the flags {flags!r}")
        if response is None and not flags:
            raise TritonModelException("send needs a response, the final flag, or both")
        if response is not None:
            self._responses.add(response)
        if flags:
            self._is_closed = True
            self._responses.end()

    def is_cancelled(self) -> bool:
        return self._responses.is_cancelled

    def __del__(self) -> None:
        text = "the model dropped its response sender before it had sent the final flag"
        self._responses.end(TritonModelException(text))


def _size_of(array: Array) -> int:
    return array.nbytes + (sum(map(len, array.flat)) if array.dtype.kind == "O" else 0)
