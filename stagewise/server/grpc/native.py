"""The native service, `stagewise.v1.PipelineExecutor`."""

import asyncio
import json
from collections.abc import Sequence

import grpc

from ...executor.engine.engine import seconds_of
from ...executor.engine.request import Request
from ...executor.rpc.status import encode_error
from ...executor.rpc.tensors import decode_tensors, encode_ports, encode_tensors, split_tensors
from ...executor.tensors.arrays import Data
from ...executor.tensors.raw import Piece
from ...proto import pipeline_executor_pb2 as pb
from ...proto.wire import Buffer, joined_field, split_field
from ...scheduler.errors import InputError, StagewiseError, WaitTimeout
from ..catalog import Catalog
from .calls import Context, Gate, Submission, add_service, parse
from .stream import Stream

SERVICE_NAME: str = pb.DESCRIPTOR.services_by_name["PipelineExecutor"].full_name

# A request, and the data of its large tensors, which is left where it arrived.
_RunCall = tuple[pb.RunRequest, Sequence[memoryview | None]]


def add_pipeline_executor(server: grpc.aio.Server, catalog: Catalog, gate: Gate) -> str:
    """Returns the service's name, for health and reflection."""
    service = _PipelineExecutor(catalog)
    handlers = {
        "Init": gate.unary(service.init, pb.InitRequest, control=True),
        "Run": gate.request(service.run),
        "GetOutput": gate.unary(service.get_output, pb.GetOutputRequest),
        "Stop": gate.unary(service.stop, pb.StopRequest, control=True),
        "Infer": gate.request(service.infer),
        "InferStream": gate.stream(service.infer_stream),
        "Cancel": gate.unary(service.cancel, pb.CancelRequest),
        "SetParams": gate.unary(service.set_params, pb.SetParamsRequest, control=True),
        "Describe": gate.unary(service.describe, pb.DescribeRequest),
        "Stats": gate.unary(service.stats, pb.StatsRequest),
        "List": gate.unary(service.list_pipelines, pb.ListRequest),
    }
    add_service(server, SERVICE_NAME, handlers)
    return SERVICE_NAME


class _PipelineExecutor:
    def __init__(self, catalog: Catalog) -> None:
        self._catalog = catalog

    async def init(self, call: pb.InitRequest, _: str | None) -> pb.InitReply:
        graph = (await self._catalog.init(call.pipeline, reload=call.reload)).graph
        return pb.InitReply(
            inputs=encode_ports(graph.inputs), outputs=encode_ports(graph.output_types)
        )

    async def run(self, data: bytes, traceparent: str | None) -> bytes:
        request = _submission(self._catalog, _parse_run(data), traceparent).submit(keep=True)
        return pb.RunReply(ticket=request.ticket).SerializeToString()

    async def get_output(self, call: pb.GetOutputRequest, _: str | None) -> bytes:
        if not call.timeout_s >= 0:
            raise InputError(f"timeout must be at least 0 seconds, not {call.timeout_s}")
        engine, request = self._catalog.find(call.pipeline, call.ticket)
        if not request.done:
            timeout = seconds_of(call.timeout_s, "timeout") if call.HasField("timeout_s") else None
            try:
                async with asyncio.timeout(timeout):
                    await request.finished()
            except TimeoutError:
                raise WaitTimeout(
                    f"the request did not finish within {timeout:g} s; it lives on"
                ) from None
        return _encode_outputs(request, engine.fetch(request))

    async def stop(self, call: pb.StopRequest, _: str | None) -> pb.StopReply:
        await self._catalog.stop(call.pipeline, drain=call.drain or not call.HasField("drain"))
        return pb.StopReply()

    async def infer(self, data: bytes, traceparent: str | None) -> bytes:
        submission = _submission(self._catalog, _parse_run(data), traceparent)
        return _encode_outputs(*await submission.infer())

    async def infer_stream(self, context: Context, traceparent: str | None) -> None:
        await _InferStream(self._catalog, context, traceparent).serve()

    async def cancel(self, call: pb.CancelRequest, _: str | None) -> pb.CancelReply:
        engine, request = self._catalog.find(call.pipeline, call.ticket)
        engine.cancel(request)
        return pb.CancelReply()

    async def set_params(self, call: pb.SetParamsRequest, _: str | None) -> pb.SetParamsReply:
        params = decode_tensors(call.params, "parameter")
        await self._catalog.set_params(call.pipeline, call.group, params)
        return pb.SetParamsReply()

    async def describe(self, call: pb.DescribeRequest, _: str | None) -> pb.DescribeReply:
        engine = self._catalog.engine(call.pipeline)
        return pb.DescribeReply(
            inputs=encode_ports(engine.graph.inputs),
            outputs=encode_ports(engine.graph.output_types),
            json=json.dumps(engine.describe()),
        )

    async def stats(self, call: pb.StatsRequest, _: str | None) -> pb.StatsReply:
        return pb.StatsReply(json=json.dumps(self._catalog.engine(call.pipeline).stats()))

    async def list_pipelines(self, call: pb.ListRequest, _: str | None) -> pb.ListReply:
        await self._catalog.rescan()
        return pb.ListReply(pipelines=map(self._status_of, self._catalog.names))

    def _status_of(self, name: str) -> pb.PipelineStatus:
        engine = self._catalog.engines.get(name)
        if name in self._catalog.starting:
            return pb.PipelineStatus(name=name, state=pb.PipelineStatus.STARTING)
        if engine is None or engine.stopped:
            return pb.PipelineStatus(name=name, state=pb.PipelineStatus.STOPPED)
        if problem := engine.problem:
            return pb.PipelineStatus(name=name, state=pb.PipelineStatus.UNHEALTHY, problem=problem)
        return pb.PipelineStatus(name=name, state=pb.PipelineStatus.READY)


class _InferStream(Stream[_RunCall]):
    def unpack(self, data: bytes) -> Sequence[_RunCall]:
        rest, large = split_field(data, pb.StreamRequests.REQUESTS_FIELD_NUMBER)
        if len(large) == 1 and not rest:
            return [_parse_run(large[0])]
        return [(request, ()) for request in parse(pb.StreamRequests, data).requests]

    def prepare(self, message: _RunCall) -> Submission:
        return _submission(self.catalog, message, self.traceparent)

    def encode_reply(self, message: _RunCall, request: Request, outputs: dict[str, Data]) -> bytes:
        return _as_entry(_output_pieces(request, outputs))

    def encode_failure(self, message: _RunCall, error: StagewiseError) -> bytes:
        return _as_entry([pb.OutputReply(error=encode_error(error)).SerializeToString()])

    def pack(self, replies: list[bytes]) -> list[bytes]:
        return [b"".join(replies)]


def _parse_run(data: Buffer) -> _RunCall:
    rest, views = split_tensors(data, pb.RunRequest.INPUTS_FIELD_NUMBER)
    return parse(pb.RunRequest, rest), views


def _submission(catalog: Catalog, run: _RunCall, traceparent: str | None) -> Submission:
    call, views = run
    return Submission(
        catalog.accepting_engine(call.pipeline),
        decode_tensors(call.inputs, "input", views),
        () if call.no_outputs else call.outputs[:] or None,
        call.deadline_s if call.HasField("deadline_s") else None,
        call.request_id if call.HasField("request_id") else None,
        traceparent,
    )


def _encode_outputs(request: Request, outputs: dict[str, Data]) -> bytes:
    return b"".join(_output_pieces(request, outputs))


def _output_pieces(request: Request, outputs: dict[str, Data]) -> list[Piece]:
    return encode_tensors(pb.OutputReply.OUTPUTS_FIELD_NUMBER, outputs, request.output_types)


def _as_entry(reply: list[Piece]) -> bytes:
    """With its header in `StreamReplies`, so that a large reply is not copied again to get it."""
    return joined_field(pb.StreamReplies.REPLIES_FIELD_NUMBER, reply)
