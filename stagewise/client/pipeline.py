"""A pipeline on a server, with the methods of `stagewise.Pipeline`."""

import asyncio
import json
import threading
from collections import OrderedDict
from collections.abc import Iterable, Iterator, Mapping
from contextlib import closing
from typing import Any

from ..executor.rpc.status import was_answered
from ..executor.rpc.tensors import decode_ports, encode_tensors
from ..executor.tensors.arrays import conform
from ..proto import pipeline_executor_pb2 as pb
from ..scheduler.errors import InputError, NotFoundError, RejectedError, StagewiseError, WaitTimeout
from ..scheduler.signature import TensorType
from .connection import Connection
from .requests import (
    Inputs,
    Outputs,
    Ports,
    checked_seconds,
    checked_text,
    decode_reply,
    encode_options,
    encode_request,
)
from .stream import Sent, stream_replies

# Tickets that another client fetches, or nobody does, must not pile up for ever.
_REMEMBERED_TICKETS = 250_000


class RemotePipeline:
    """Made by `Client.pipeline` and `Client.init`. Thread-safe.

    Lists and scalars are converted by the signature last seen. A reload may have changed it, so
    an InputError, after which nothing has run, is tried again if the signature proves stale.
    """

    def __init__(self, connection: Connection, name: str, ports: Ports) -> None:
        self.name = name
        self._connection = connection
        self._ports = ports
        self._unfetched: OrderedDict[str, None] = OrderedDict()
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
        options = encode_options(self.name, outputs, deadline, request_id)
        ticket = pb.RunReply.FromString(self._send("Run", options, inputs)).ticket
        with self._lock:
            self._unfetched[ticket] = None
            if len(self._unfetched) > _REMEMBERED_TICKETS:
                self._unfetched.popitem(last=False)
        return ticket

    def get_output(self, ticket: str | None = None, *, timeout: float | None = None) -> Outputs:
        """Waits for a result: by default, of the oldest unfetched request of this object."""
        request = pb.GetOutputRequest(pipeline=self.name)
        if timeout is not None:
            request.timeout_s = max(checked_seconds(timeout, "timeout"), 0)
        request.ticket = self._claim() if ticket is None else checked_text(ticket, "a ticket")
        try:
            reply = self._connection.send("GetOutput", request.SerializeToString())
        except BaseException as error:
            if was_answered(error) and not isinstance(error, WaitTimeout):
                self._forget(request.ticket)
            elif ticket is None:
                self._put_back(request.ticket)
            raise
        self._forget(request.ticket)
        return decode_reply(reply)

    def infer(
        self,
        inputs: Inputs,
        *,
        outputs: Iterable[str] | None = None,
        deadline: float | None = None,
        request_id: str | None = None,
    ) -> Outputs:
        """`run` and `get_output` in one call."""
        options = encode_options(self.name, outputs, deadline, request_id)
        return decode_reply(self._send("Infer", options, inputs))

    async def ainfer(
        self,
        inputs: Inputs,
        *,
        outputs: Iterable[str] | None = None,
        deadline: float | None = None,
        request_id: str | None = None,
    ) -> Outputs:
        """`infer` for asyncio. Cancelling the task cancels a request that has no `request_id`."""
        options = encode_options(self.name, outputs, deadline, request_id)
        while True:
            ports = self._ports
            try:
                request = encode_request(options, inputs, ports)
                return decode_reply(await self._connection.asend("Infer", request))
            except RejectedError:
                raise
            except InputError:
                if not await asyncio.to_thread(self._is_stale, ports):
                    raise

    def map(
        self, iterable: Iterable[Inputs], *, outputs: Iterable[str] | None = None
    ) -> Iterator[Outputs]:
        """Results in order, lazily, over one stream. Waits for room instead of raising."""
        options = encode_options(self.name, outputs)
        sent = (self._encode(options, inputs) for inputs in iterable)
        with closing(stream_replies(self._connection, sent)) as replies:
            for request, reply in replies:
                try:
                    result = decode_reply(reply)
                except RejectedError:
                    raise
                except InputError:
                    if not (self._is_stale(request.ports) and request.is_unchanged(options)):
                        raise
                    result = decode_reply(self._send("Infer", options, request.inputs))
                yield result

    def cancel(self, ticket: str) -> None:
        """Work that has not started never starts."""
        request = pb.CancelRequest(pipeline=self.name, ticket=checked_text(ticket, "a ticket"))
        self._connection.call("Cancel", request, pb.CancelReply)

    def set_params(
        self, group: str, params: Mapping[str, object], *, incremental: bool = False
    ) -> None:
        """Earlier requests see only the old values, later ones only the new."""
        if not isinstance(params, Mapping):
            raise InputError(f"params must be a mapping by name, not {type(params).__name__}")
        arrays = {
            checked_text(name, "a parameter's name"): conform(
                value, TensorType(sequence=False), f"parameter {name!r}"
            )
            for name, value in params.items()
        }
        head = pb.SetParamsRequest(pipeline=self.name, group=checked_text(group, "a group"))
        head.incremental = bool(incremental)
        pieces = encode_tensors(pb.SetParamsRequest.PARAMS_FIELD_NUMBER, arrays, {})
        request = b"".join([head.SerializeToString(), *pieces])
        self._connection.send("SetParams", request)

    def describe(self) -> dict[str, Any]:
        """Signatures and the dependency map."""
        description: dict[str, Any] = json.loads(self._describe().json)
        return description

    def stats(self) -> dict[str, Any]:
        """Counters and timings, of all clients' requests."""
        reply = self._connection.call("Stats", pb.StatsRequest(pipeline=self.name), pb.StatsReply)
        stats: dict[str, Any] = json.loads(reply.json)
        return stats

    def stop(self, *, drain: bool = True) -> None:
        """Stops the pipeline for every client. Accepted requests finish, unless `drain` is off."""
        self._connection.call("Stop", pb.StopRequest(pipeline=self.name, drain=drain), pb.StopReply)

    def __repr__(self) -> str:
        return f"<RemotePipeline {self.name!r} at {self._connection.target}>"

    def _send(self, method: str, options: bytes, inputs: Inputs) -> bytes:
        while True:
            ports = self._ports
            try:
                return self._connection.send(method, encode_request(options, inputs, ports))
            except RejectedError:
                raise
            except InputError:
                if not self._is_stale(ports):
                    raise

    def _encode(self, options: bytes, inputs: Inputs) -> Sent:
        while True:
            ports = self._ports
            try:
                return Sent(encode_request(options, inputs, ports), dict(inputs), ports)
            except InputError:
                if not self._is_stale(ports):
                    raise

    def _is_stale(self, ports: Ports) -> bool:
        try:
            self._describe()
        except StagewiseError:
            return False
        return self._ports != ports

    def _describe(self) -> pb.DescribeReply:
        request = pb.DescribeRequest(pipeline=self.name)
        reply = self._connection.call("Describe", request, pb.DescribeReply)
        self._ports = decode_ports(reply.inputs)
        return reply

    def _claim(self) -> str:
        """Takes the oldest ticket out of line, so that two threads do not wait for one result."""
        with self._lock:
            if not self._unfetched:
                raise NotFoundError("no request made through this object is unfetched")
            return self._unfetched.popitem(last=False)[0]

    def _put_back(self, ticket: str) -> None:
        with self._lock:
            self._unfetched[ticket] = None
            self._unfetched.move_to_end(ticket, last=False)

    def _forget(self, ticket: str) -> None:
        with self._lock:
            self._unfetched.pop(ticket, None)
