"""A pipeline on a server, with the methods of `stagewise.Pipeline`."""

import json
import os
from collections.abc import Iterable, Iterator, Mapping
from contextlib import closing
from typing import Any

from ..executor.rpc.status import was_answered
from ..executor.rpc.tensors import encode_tensors
from ..executor.tensors.arrays import conform
from ..proto import pipeline_executor_pb2 as pb
from ..scheduler.errors import InputError, RejectedError, WaitTimeout
from ..scheduler.signature import TensorType
from .caller import RemoteCaller, RemoteSession, Tickets
from .connection import Connection
from .requests import Inputs, Outputs, Ports, checked_seconds, checked_text, decode_reply
from .signature import Signature
from .stream import stream_replies


class RemotePipeline(RemoteCaller):
    """Made by `Client.pipeline` and `Client.init`. Thread-safe."""

    def __init__(self, connection: Connection, name: str, ports: Ports) -> None:
        super().__init__(Signature(connection, name, ports), Tickets())
        self.name = name

    def get_output(self, ticket: str | None = None, *, timeout: float | None = None) -> Outputs:
        """Waits for a result: by default, of the oldest unfetched request of this object."""
        request = pb.GetOutputRequest(pipeline=self.name)
        if timeout is not None:
            request.timeout_s = max(checked_seconds(timeout, "timeout"), 0)
        request.ticket = (
            self._tickets.claim() if ticket is None else checked_text(ticket, "a ticket")
        )
        try:
            reply = self._connection.send("GetOutput", request.SerializeToString())
        except BaseException as error:
            if was_answered(error) and not isinstance(error, WaitTimeout):
                self._tickets.forget(request.ticket)
            elif ticket is None:
                self._tickets.put_back(request.ticket)
            raise
        self._tickets.forget(request.ticket)
        return decode_reply(reply)

    def map(
        self, iterable: Iterable[Inputs], *, outputs: Iterable[str] | None = None
    ) -> Iterator[Outputs]:
        """Results in order, lazily, over one stream. Waits for room instead of raising."""
        signature, options = self._signature, self._options(outputs)
        sent = (signature.encode(options, inputs) for inputs in iterable)
        with closing(stream_replies(self._connection, sent)) as replies:
            for request, reply in replies:
                try:
                    result = decode_reply(reply)
                except RejectedError:
                    raise
                except InputError:
                    if not (signature.is_stale(request.ports) and request.is_unchanged(options)):
                        raise
                    result = decode_reply(signature.send("Infer", options, request.inputs))
                yield result

    def session(self, id: str | None = None) -> RemoteSession:
        """Starts a run of requests that share state. Leaving its `with` block ends it."""
        id = os.urandom(16).hex() if id is None else id
        return RemoteSession(self._signature, self._tickets, id)

    def cancel(self, ticket: str) -> None:
        """Running code is told, and the rest never starts."""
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
        description: dict[str, Any] = json.loads(self._signature.describe().json)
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
