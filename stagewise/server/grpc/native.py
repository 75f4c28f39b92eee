"""The native service, `stagewise.v1.PipelineExecutor`."""

import json
from collections.abc import Sequence
from math import inf

import grpc

from ...executor.engine.inputs import seconds_of
from ...executor.engine.request import RUNNING, Outcome, Request, SessionUse
from ...executor.rpc.status import encode_error
from ...executor.rpc.tensors import (
    decode_inputs,
    decode_tensors,
    encode_inline,
    encode_ports,
    encode_tensors,
    split_tensors,
)
from ...executor.system.logs import log
from ...executor.tensors.raw import Piece
from ...proto import pipeline_executor_pb2 as pb
from ...proto.wire import Buffer, joined_field, split_field
from ...scheduler.describe import describe
from ...scheduler.errors import InputError, StagewiseError
from ...scheduler.graph import Graph, split_source
from ...scheduler.machine.messages import ParamUpdate
from ..catalog import Catalog
from ..submission import Submission, encode_for, inline_outputs, leave_loop, result_of, run_anywhere
from .calls import QUICK_BYTES, Context, Handlers, add_service, parse, read_message
from .chunks import ChunkWriter
from .stream import Stream

SERVICE_NAME: str = pb.DESCRIPTOR.services_by_name["PipelineExecutor"].full_name

# A request of a stream. Those of a large message are parsed one at a time.
_Entry = pb.RunRequest | memoryview
# Hashing more than this takes milliseconds.
_QUICK_HASH_BYTES = 1 << 20
_OUTPUTS = pb.OutputReply.OUTPUTS_FIELD_NUMBER


def add_pipeline_executor(server: grpc.aio.Server, catalog: Catalog, make: Handlers) -> str:
    """Returns the service's name, for health and reflection."""
    service = _PipelineExecutor(catalog)
    handlers = {
        "Init": make.unary(service.init, pb.InitRequest, control=True),
        "Run": make.request(service.run),
        "GetOutput": make.unary(service.get_output, pb.GetOutputRequest),
        "Stop": make.unary(service.stop, pb.StopRequest, control=True, frees=True),
        "Infer": make.request(service.infer),
        "InferStream": make.stream(service.infer_stream),
        "Cancel": make.unary(service.cancel, pb.CancelRequest, frees=True),
        "SetParams": make.unary(service.set_params, pb.SetParamsRequest, control=True),
        "Describe": make.unary(service.describe, pb.DescribeRequest),
        "Stats": make.unary(service.stats, pb.StatsRequest),
        "List": make.unary(service.list_pipelines, pb.ListRequest),
        "InferChunks": make.stream(service.infer_chunks),
        "Credit": make.unary(service.credit, pb.CreditRequest, frees=True),
    }
    add_service(server, SERVICE_NAME, handlers)
    return SERVICE_NAME


class _PipelineExecutor:
    def __init__(self, catalog: Catalog) -> None:
        self._catalog = catalog
        self._writers: dict[str, ChunkWriter] = {}

    async def init(self, call: pb.InitRequest) -> pb.InitReply:
        graph = (await self._catalog.init(call.pipeline, reload=call.reload)).graph
        return pb.InitReply(
            inputs=encode_ports(graph.inputs),
            outputs=_output_ports(graph),
            needs_session=graph.needs_session,
        )

    async def run(self, data: bytes, traceparent: str | None) -> bytes:
        engine, request = await self._catalog.decode(_read, data, traceparent)
        request.keep = True
        request = engine.submit(request)
        # Or the client's next request could overtake one whose inputs are still being copied.
        await request.until(RUNNING)
        return pb.RunReply(ticket=request.ticket).SerializeToString()

    async def get_output(self, call: pb.GetOutputRequest) -> bytes:
        if not call.timeout_s >= 0:
            raise InputError(f"timeout must be at least 0 seconds, not {call.timeout_s}")
        engine, request = self._catalog.find(call.pipeline, call.ticket)
        timeout = seconds_of(call.timeout_s, "timeout") if call.HasField("timeout_s") else None
        return await run_anywhere(
            _encode_outputs, request, await engine.get_output(request, timeout)
        )

    async def stop(self, call: pb.StopRequest) -> pb.StopReply:
        await self._catalog.stop(call.pipeline, drain=call.drain or not call.HasField("drain"))
        return pb.StopReply()

    async def infer(self, data: bytes, traceparent: str | None) -> bytes:
        engine, request = await self._catalog.decode(_read, data, traceparent)
        request = engine.submit(request)
        outcome = await engine.outcome(request)
        return await run_anywhere(encode_for, request, _encode_outputs, request, outcome)

    async def infer_stream(self, context: Context, traceparent: str | None) -> None:
        await _InferStream(self._catalog, context, traceparent).serve()

    async def infer_chunks(self, context: Context, traceparent: str | None) -> None:
        catalog = self._catalog
        writer = await catalog.decode(_writer_of, await read_message(context), context, traceparent)
        self._writers[writer.name] = writer
        catalog.streams += 1
        try:
            await writer.serve()
        finally:
            catalog.streams -= 1
            del self._writers[writer.name]

    async def credit(self, call: pb.CreditRequest) -> pb.CreditReply:
        if writer := self._writers.get(call.call):
            writer.raise_credit(call.credit)
        return pb.CreditReply()

    async def cancel(self, call: pb.CancelRequest) -> pb.CancelReply:
        engine, request = self._catalog.find(call.pipeline, call.ticket)
        engine.cancel(request)
        return pb.CancelReply()

    async def set_params(self, call: pb.SetParamsRequest) -> pb.SetParamsReply:
        engine = self._catalog.accepting_engine(call.pipeline)
        checker = engine.version.checker

        def read() -> ParamUpdate:
            if call.ByteSize() > QUICK_BYTES:
                leave_loop()
            params = decode_tensors(call.params, "parameter")
            return checker.update(call.group, params, call.incremental)

        await engine.set_params(call.group, await run_anywhere(read))
        log.info("pipeline %r has new values for %r", call.pipeline, call.group)
        return pb.SetParamsReply()

    async def describe(self, call: pb.DescribeRequest) -> pb.DescribeReply:
        engine = self._catalog.engine(call.pipeline)
        return pb.DescribeReply(
            inputs=encode_ports(engine.graph.inputs),
            outputs=_output_ports(engine.graph),
            json=json.dumps(describe(engine.graph)),
            needs_session=engine.graph.needs_session,
        )

    async def stats(self, call: pb.StatsRequest) -> pb.StatsReply:
        return pb.StatsReply(json=json.dumps(self._catalog.engine(call.pipeline).stats()))

    async def list_pipelines(self, call: pb.ListRequest) -> pb.ListReply:
        await self._catalog.rescan()
        reply = pb.ListReply()
        for status in map(self._catalog.status, self._catalog.names):
            reply.pipelines.add(**status | {"state": status["state"].upper()})
        return reply


class _InferStream(Stream[_Entry]):
    def unpack(self, data: bytes) -> Sequence[_Entry]:
        self._is_large = len(data) > QUICK_BYTES
        rest, large = split_field(data, pb.StreamRequests.REQUESTS_FIELD_NUMBER)
        if large and not rest:
            return large
        return parse(self.catalog, pb.StreamRequests, data).requests

    def prepare(self, message: _Entry, received_at: float) -> Submission:
        if isinstance(message, memoryview):
            return _read(self.catalog, message, self.traceparent, received_at)
        if self._is_large and message.ByteSize() > QUICK_BYTES:
            leave_loop()
        return _submission(self.catalog, message, (), self.traceparent, received_at)

    def encode_reply(self, message: _Entry, request: Request, outcome: Outcome) -> bytes:
        return _encode_entry(request, outcome)

    def encode_failure(self, message: _Entry, error: StagewiseError) -> bytes:
        return _as_entry([pb.OutputReply(error=encode_error(error)).SerializeToString()])

    def pack(self, replies: list[bytes]) -> list[bytes]:
        return [b"".join(replies)]


def _output_ports(graph: Graph) -> list[pb.Port]:
    ports = encode_ports(graph.output_types)
    for port in ports:
        port.final = _is_final(graph, port.name)
    return ports


def _is_final(graph: Graph, output: str) -> bool:
    for name, port in map(split_source, graph.outputs[output]):
        if (module := graph.modules.get(name)) is None or module.for_each:
            return False
        if not (
            _is_final(module.body, port) if module.body else module.signature.outputs[port].final
        ):
            return False
    return True


def _read(
    catalog: Catalog, data: Buffer, traceparent: str | None, received_at: float | None = None
) -> Submission:
    return _submission(catalog, *_parse(catalog, data), traceparent, received_at)


def _writer_of(
    catalog: Catalog, data: bytes, context: Context, traceparent: str | None
) -> ChunkWriter:
    call, views = _parse(catalog, data)
    submission = _submission(catalog, call, views, traceparent, None, streams=not call.gather)
    credit = call.credit if call.HasField("credit") else inf
    return ChunkWriter(context, submission, credit, _encode_entry)


def _parse(catalog: Catalog, data: Buffer) -> tuple[pb.RunRequest, Sequence[memoryview | None]]:
    # The data of large tensors is left where it arrived.
    rest, views = split_tensors(data, pb.RunRequest.INPUTS_FIELD_NUMBER)
    call = parse(catalog, pb.RunRequest, rest)
    if len(data) > _QUICK_HASH_BYTES and call.HasField("request_id"):
        leave_loop()
    return call, views


def _submission(
    catalog: Catalog,
    call: pb.RunRequest,
    views: Sequence[memoryview | None],
    traceparent: str | None,
    received_at: float | None,
    streams: bool = False,
) -> Submission:
    engine = catalog.accepting_engine(call.pipeline)
    version, session = engine.version, _session_of(call)
    checker = version.checker
    request_id = call.request_id if call.HasField("request_id") else None
    if session and call.session_only:
        request = checker.empty_request(session, request_id)
    else:
        request = checker.request(
            decode_inputs(call.inputs, views, version.graph.inputs),
            () if call.no_outputs else call.outputs[:] or None,
            call.deadline_s if call.HasField("deadline_s") else None,
            request_id,
            received_at,
            session=session,
            streams=streams,
        )
    request.traceparent = traceparent
    return Submission(engine, request)


def _session_of(call: pb.RunRequest) -> SessionUse | None:
    if not call.HasField("session"):
        if call.session_start or call.session_end or call.session_only:
            raise InputError("session_start, session_end and session_only need a `session`")
        return None
    if call.session_only and call.inputs:
        raise InputError("a request with session_only runs nothing, so it takes no inputs")
    return SessionUse(call.session, call.session_start, call.session_end)


def _encode_entry(request: Request, outcome: Outcome) -> bytes:
    return _as_entry(_output_pieces(request, outcome))


def _encode_outputs(request: Request, outcome: Outcome) -> bytes:
    return b"".join(_output_pieces(request, outcome))


def _output_pieces(request: Request, outcome: Outcome) -> list[Piece]:
    if outputs := inline_outputs(outcome):
        return [encode_inline(_OUTPUTS, name, value) for name, value in outputs.items()]
    return encode_tensors(_OUTPUTS, result_of(outcome), request.graph.output_types)


def _as_entry(reply: list[Piece]) -> bytes:
    """With its header in `StreamReplies`, so that a large reply is not copied again to get it."""
    return joined_field(pb.StreamReplies.REPLIES_FIELD_NUMBER, reply)
