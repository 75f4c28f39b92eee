"""The requests that a served pipeline and its sessions share."""

import asyncio
import threading
from collections import OrderedDict
from collections.abc import Iterable
from contextlib import closing, suppress
from typing import Self

from ..proto import pipeline_executor_pb2 as pb
from ..scheduler.errors import InputError, NotFoundError, SessionError, StoppedError
from .chunks import AsyncChunkIterator, ChunkCall, ChunkIterator
from .requests import Inputs, Outputs, checked_seconds, checked_text, decode_reply, encode_request
from .signature import Signature, is_refusal

# Tickets that another client fetches, or nobody does, must not pile up for ever.
_REMEMBERED_TICKETS = 250_000
_GATHER = pb.RunRequest(gather=True).SerializeToString()


class Tickets:
    """Those that `run` gave out and that are not fetched, oldest first. Thread-safe."""

    def __init__(self) -> None:
        self._unfetched: OrderedDict[str, None] = OrderedDict()
        self._lock = threading.Lock()

    def add(self, ticket: str) -> None:
        with self._lock:
            self._unfetched[ticket] = None
            if len(self._unfetched) > _REMEMBERED_TICKETS:
                self._unfetched.popitem(last=False)

    def claim(self) -> str:
        """Takes the oldest out of line, so that two threads do not wait for one result."""
        with self._lock:
            if not self._unfetched:
                raise NotFoundError("no request made through this object is unfetched")
            return self._unfetched.popitem(last=False)[0]

    def put_back(self, ticket: str) -> None:
        with self._lock:
            self._unfetched[ticket] = None
            self._unfetched.move_to_end(ticket, last=False)

    def forget(self, ticket: str) -> None:
        with self._lock:
            self._unfetched.pop(ticket, None)


class RemoteCaller:
    """The ways to make a request to a server. All are thread-safe."""

    def __init__(self, signature: Signature, tickets: Tickets, session: str | None = None) -> None:
        self._signature = signature
        self._connection = signature.connection
        self._tickets = tickets
        self._session = session
        # Calls can overtake each other on their way. So each of a session's waits for this: that
        # the server has accepted or refused the latest one that was sent in the background.
        self._settled: threading.Event | None = None
        self._lock = threading.Lock()

    def run(
        self,
        inputs: Inputs,
        *,
        outputs: Iterable[str] | None = None,
        deadline: float | None = None,
        request_id: str | None = None,
    ) -> str:
        """Has the server accept a request, and returns its ticket. `deadline` is in seconds."""
        options = self._options(outputs, deadline, request_id)
        self._wait_for_earlier()
        ticket = pb.RunReply.FromString(self._signature.send("Run", options, inputs)).ticket
        self._tickets.add(ticket)
        return ticket

    def infer(
        self,
        inputs: Inputs,
        *,
        outputs: Iterable[str] | None = None,
        deadline: float | None = None,
        request_id: str | None = None,
    ) -> Outputs:
        """`run` and `get_output` in one call."""
        options = self._options(outputs, deadline, request_id)
        self._wait_for_earlier()
        return decode_reply(self._signature.send("Infer", options, inputs))

    async def ainfer(
        self,
        inputs: Inputs,
        *,
        outputs: Iterable[str] | None = None,
        deadline: float | None = None,
        request_id: str | None = None,
    ) -> Outputs:
        """`infer` for asyncio. Cancelling the task cancels a request that has no `request_id`."""
        options = self._options(outputs, deadline, request_id)
        if self._session is not None:
            # Infer does not say when it has accepted a request.
            with closing(self._in_background(options + _GATHER, inputs)) as chunks:
                return await anext(chunks)
        while True:
            ports, request = self._signature.ports, None
            try:
                request = encode_request(options, inputs, ports)
                return decode_reply(await self._connection.asend("Infer", request))
            except InputError as error:
                if request and not is_refusal(error):
                    raise
                if not await asyncio.to_thread(self._signature.is_stale, ports):
                    raise

    def stream(
        self,
        inputs: Inputs,
        *,
        outputs: Iterable[str] | None = None,
        deadline: float | None = None,
        request_id: str | None = None,
    ) -> ChunkIterator:
        """The outputs as they come: a dict for each element of a stream, and any other once.

        An error is raised after the elements before it. Closing the iterator, or dropping it,
        cancels the request.
        """
        call = ChunkCall(self._signature, self._options(outputs, deadline, request_id), inputs)
        chunks = ChunkIterator(call)
        try:
            call.open(self._settled)
        except BaseException:
            chunks.close()
            raise
        if isinstance(call.refusal, InputError):
            raise call.refusal
        return chunks

    def astream(
        self,
        inputs: Inputs,
        *,
        outputs: Iterable[str] | None = None,
        deadline: float | None = None,
        request_id: str | None = None,
    ) -> AsyncChunkIterator:
        """`stream` for `async for`."""
        return self._in_background(self._options(outputs, deadline, request_id), inputs)

    def _options(
        self,
        outputs: Iterable[str] | None = None,
        deadline: float | None = None,
        request_id: str | None = None,
    ) -> bytes:
        """A RunRequest but for its inputs."""
        request = pb.RunRequest(pipeline=self._signature.name, session=self._session)
        if outputs is not None:
            if isinstance(outputs, str) or not isinstance(outputs, Iterable):
                raise InputError(f"outputs must be a list of names, not {type(outputs).__name__}")
            request.outputs.extend(checked_text(name, "an output's name") for name in outputs)
            request.no_outputs = not request.outputs
        if deadline is not None:
            request.deadline_s = checked_seconds(deadline, "deadline")
        if request_id is not None:
            request.request_id = checked_text(request_id, "request_id")
        return request.SerializeToString()

    def _wait_for_earlier(self) -> None:
        if settled := self._settled:
            settled.wait()

    def _in_background(self, options: bytes, inputs: Inputs) -> AsyncChunkIterator:
        call = ChunkCall(self._signature, options, inputs)
        with self._lock:
            chunks = AsyncChunkIterator(call, self._settled)
            if self._session is not None:
                self._settled = call.settled
        return chunks


class RemoteSession(RemoteCaller):
    """Made by `RemotePipeline.session`. The tickets of its `run` are fetched from the pipeline."""

    def __init__(self, signature: Signature, tickets: Tickets, id: str) -> None:
        self.id = checked_text(id, "a session's id")
        super().__init__(signature, tickets, id)
        self._mark(starts=True)

    def close(self) -> None:
        """Ends it. Requests that it has made still finish. Safe to call twice."""
        self._wait_for_earlier()
        with suppress(SessionError, StoppedError):
            self._mark(starts=False)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        await asyncio.to_thread(self.close)

    def _mark(self, *, starts: bool) -> None:
        mark = pb.RunRequest(session_only=True, session_start=starts, session_end=not starts)
        self._connection.send("Infer", self._options() + mark.SerializeToString())
