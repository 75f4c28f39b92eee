"""The client's end of InferChunks, and the iterators that `stream` and `astream` return."""

import threading
from collections import deque
from collections.abc import Sequence
from queue import SimpleQueue
from time import monotonic
from typing import Any, Self

import grpc

from ..executor.engine.inbox import Mailbox
from ..executor.rpc.status import ACCEPTED_HEADER
from ..proto import pipeline_executor_pb2 as pb
from ..proto.wire import Buffer
from ..scheduler.errors import InputError, UnavailableError
from .requests import Inputs, Outputs, decode_reply, split_replies
from .signature import Signature, is_refusal

# How many chunks count as read before they are. It grows while Credit calls are closer together
# than this, so that a fast reader makes few of them and never waits for one.
_LEAST_AHEAD, _MOST_AHEAD = 8, 512
_CREDIT_GAP_S = 0.05
_FIRST_CREDIT = pb.RunRequest(credit=_LEAST_AHEAD).SerializeToString()


class ChunkCall:
    """One request, whose inputs are copied at once. Any thread may cancel it."""

    def __init__(self, signature: Signature, options: bytes, inputs: Inputs) -> None:
        self._signature = signature
        self._options = options + _FIRST_CREDIT
        self._unsent = [signature.encode(self._options, inputs)]
        self._name = ""
        self._ahead, self._credit_due, self._credited_at = _LEAST_AHEAD, _LEAST_AHEAD, monotonic()
        self._crediting: Any = None
        self._call: Any = None
        self._is_cancelled = False
        self.refusal: Exception | None = None
        # Set once the server has accepted or refused the request, or it will never be sent.
        self.settled = threading.Event()

    def open(self, after: threading.Event | None) -> None:
        """Sends it once an earlier call has settled, and waits until this one has."""
        try:
            if after:
                after.wait()
            while not self._is_cancelled and self._unsent:
                self._send()
        except Exception as error:
            self.refusal = error
        finally:
            self.settled.set()

    def read(self) -> Sequence[Buffer]:
        """Waits for more chunks. Gives none at the end."""
        if self.refusal:
            raise self.refusal
        try:
            return () if self._is_cancelled else split_replies(next(self._call, b""))
        except (grpc.RpcError, ValueError) as failure:
            if self._is_cancelled:
                return ()
            raise self._signature.connection.explain(failure) from None

    def credit(self, read: int) -> None:
        """The caller has read this many chunks, and asks for the next."""
        if read < self._credit_due:
            return
        is_fast = (now := monotonic()) - self._credited_at < _CREDIT_GAP_S
        ahead = self._ahead * 2 if is_fast else self._ahead // 2
        self._ahead = min(max(ahead, _LEAST_AHEAD), _MOST_AHEAD)
        self._credit_due, self._credited_at = read + self._ahead // 2, now
        # A later call stands for the one before, whether or not that has arrived.
        request = pb.CreditRequest(call=self._name, credit=read + self._ahead)
        self._crediting = self._signature.connection.start("Credit", request)

    def cancel(self) -> None:
        self._is_cancelled = True
        if self._call is not None:
            self._call.cancel()

    def _send(self) -> None:
        signature, sent = self._signature, self._unsent.pop()
        self._call = signature.connection.stream("InferChunks", sent.data)
        if self._is_cancelled:
            self._call.cancel()
        self._name = dict(self._call.initial_metadata() or ()).get(ACCEPTED_HEADER, "")
        if self._name:
            return
        try:
            if self.read():
                raise UnavailableError(f"a proxy has dropped the header {ACCEPTED_HEADER}")
        except InputError as error:
            is_stale = is_refusal(error) and signature.is_stale(sent.ports)
            if not (is_stale and sent.is_unchanged(self._options)):
                raise
            self._unsent.append(signature.encode(self._options, sent.inputs))


class _Chunks:
    """Closing it, or dropping it, cancels its request."""

    def __init__(self, call: ChunkCall) -> None:
        self._call = call
        self._ready: deque[Buffer] = deque()
        self._is_closed = False
        self._read = 0

    def close(self) -> None:
        self._is_closed = True
        self._ready.clear()
        self._call.cancel()

    def __del__(self) -> None:
        self.close()

    def _must_wait(self) -> bool:
        """A chunk counts as read when the next is asked for."""
        if self._is_closed:
            return False
        self._call.credit(self._read)
        return not self._ready

    def _take(self, end: type[Exception]) -> Outputs:
        if self._is_closed or not self._ready:
            raise end
        self._read += 1
        return decode_reply(self._ready.popleft())


class ChunkIterator(_Chunks):
    """What `stream` returns."""

    def __iter__(self) -> Self:
        return self

    def __next__(self) -> Outputs:
        try:
            if self._must_wait():
                self._ready.extend(self._call.read())
            return self._take(StopIteration)
        except BaseException:
            self.close()
            raise


class AsyncChunkIterator(_Chunks):
    """What `astream` returns. A thread makes the call, since grpc.aio is tied to one loop."""

    def __init__(self, call: ChunkCall, after: threading.Event | None) -> None:
        super().__init__(call)
        self._wanted: SimpleQueue[bool] = SimpleQueue()
        self._mailbox: Mailbox[Sequence[Buffer]] = Mailbox()
        arguments = call, after, self._wanted, self._mailbox
        threading.Thread(target=_read, args=arguments, name="stagewise-chunks", daemon=True).start()

    def __aiter__(self) -> Self:
        return self

    async def __anext__(self) -> Outputs:
        try:
            if self._must_wait():
                self._ready.extend(await self._mailbox.aget())
                self._wanted.put(True)
            return self._take(StopAsyncIteration)
        except BaseException:
            self.close()
            raise

    def close(self) -> None:
        super().close()
        self._wanted.put(False)

    async def aclose(self) -> None:
        self.close()


def _read(
    call: ChunkCall,
    after: threading.Event | None,
    wanted: "SimpleQueue[bool]",
    mailbox: Mailbox[Sequence[Buffer]],
) -> None:
    """Stays one message ahead of the caller."""
    call.open(after)
    try:
        while chunks := call.read():
            mailbox.put(chunks)
            if not wanted.get():
                break
        mailbox.put(())
    except Exception as error:
        mailbox.put(error)
