"""An inference request's way in, and its outputs' way out, over gRPC or REST."""

from collections.abc import Iterable, Mapping, Sequence
from functools import partial
from math import prod

import numpy as np

from ...executor.engine.dispatcher import LONG_WORK_BYTES
from ...executor.engine.request import SessionUse
from ...executor.engine.version import Version
from ...executor.rpc.open_inference import (
    EMPTY_FINAL_PARAMETER,
    RawTensor,
    decode_tensors,
    raw_tensors,
    why_not_carried,
)
from ...executor.tensors.arrays import Data
from ...executor.tensors.packing import LatePacker
from ...executor.tensors.raw import Piece
from ...proto import open_inference_pb2 as pb
from ...scheduler.errors import CodedError, InputError, TooLargeError
from ...scheduler.signature import MAX_RANK
from ...scheduler.values import INLINE_BYTES, Inline
from ..catalog import Catalog
from ..parts import check_parts
from ..regions import Span
from ..submission import LONG_WORK_ELEMENTS, Submission, leave_loop
from .metadata import check_version

_Input = pb.ModelInferRequest.InferInputTensor
_Output = pb.ModelInferRequest.InferRequestedOutputTensor
_REGION = "shared_memory_region"


class InferCall:
    """A parsed request. Its methods are for `run_anywhere`."""

    __slots__ = ("_catalog", "_raws", "_spans", "message")

    def __init__(
        self, catalog: Catalog, message: pb.ModelInferRequest, raws: Sequence[Piece]
    ) -> None:
        self.message = message
        self._catalog = catalog
        # Kept apart, since going through the message would copy each of them twice.
        self._raws = raws
        # Where outputs go in the client's shared memory.
        self._spans: dict[str, Span] = {}

    def submission(
        self, traceparent: str | None, received_at: float | None = None, *, no_streams: str = ""
    ) -> Submission:
        """A call with one reply gives `no_streams`: its refusal, with a field for the name."""
        message = self.message
        engine = self._catalog.accepting_engine(message.model_name)
        version, graph = engine.version, engine.graph
        check_version(graph, message.model_version)
        if streams := version.has_stream_outputs:
            if no_streams:
                raise CodedError(no_streams.format(message.model_name), status="UNIMPLEMENTED")
            flag(message.parameters, EMPTY_FINAL_PARAMETER)
        # For the reply, which a reload may come before.
        message.model_version = str(graph.model_version)
        outputs = message.outputs[:]
        self._spans = self._spans_of(outputs)
        if streams and self._spans:
            raise InputError(
                "a decoupled model's outputs cannot go to shared memory, "
                "where each reply would overwrite the last"
            )
        wanted = [output.name for output in outputs] or None
        for output, port in graph.output_types.items():
            if (reason := why_not_carried(port)) and (wanted is None or output in wanted):
                raise InputError(f"output {output!r} {reason}; ask for the others by name")
        parameters = message.parameters
        inputs, unread = self._read_inputs(version)
        request = version.checker.request(
            inputs,
            wanted,
            _read_deadline(parameters) if parameters else None,
            None,
            received_at,
            # As in Triton, a model with no state passes over a sequence id.
            session=_read_session(parameters) if version.has_state else None,
            streams=streams,
        )
        for name, span in unread.items():
            fill = partial(self._catalog.regions.read, span)
            request.unpacked[version.checker.sources[name]] = LatePacker(
                np.asarray(inputs[name]), fill
            )
        request.traceparent = traceparent
        # The body may now be freed, as soon as the pipeline has copied its tensors.
        self._raws = ()
        return Submission(engine, request)

    def deliver(self, outputs: Mapping[str, Data | Inline]) -> list[RawTensor]:
        """The reply's tensors. Those that are written to shared memory come back with no bytes."""
        if len(outputs) > 1 and self.message.outputs:
            # Some clients take outputs by position, in the order in which they asked.
            names = [output.name for output in self.message.outputs]
            outputs = {name: outputs[name] for name in names if name in outputs}
        tensors = raw_tensors(outputs, "output")
        if not self._spans:
            return tensors
        for name, _, _, raw in tensors:
            if (span := self._spans.get(name)) and len(raw) > span.size:
                raise InputError(
                    f"output {name!r} takes {len(raw)} bytes, but its place in shared memory "
                    f"region {span.region.name!r} has {span.size}"
                )
        for index, (name, datatype, shape, raw) in enumerate(tensors):
            if span := self._spans.get(name):
                self._catalog.regions.write(span, raw)
                tensors[index] = name, datatype, shape, b""
        return tensors

    def _read_inputs(self, version: Version) -> tuple[dict[str, Data], dict[str, Span]]:
        """The inputs, and the places of those that are still blank."""
        tensors = self.message.inputs[:]
        if not (spans := self._spans_of(tensors)):
            return _decode(tensors, self._raws, version), {}
        if len({tensor.name for tensor in tensors}) < len(tensors):
            raise InputError("an input is given twice")
        if (size := sum(span.size for span in spans.values())) > version.max_bytes:
            raise TooLargeError(
                f"the inputs in shared memory take {size >> 20} MB, which is more than "
                f"limits.max_memory_mb of {version.max_bytes / (1 << 20):g}"
            )
        # No check looks at the elements of numbers, so large ones need not be read for it.
        # But a request that fails only once it is admitted may have started or ended a session.
        unread = {
            tensor.name: span
            for tensor in tensors
            if (span := spans.get(tensor.name))
            and span.size > INLINE_BYTES
            and tensor.datatype not in ("BOOL", "BYTES")
            and not version.has_state
        }
        if size - sum(span.size for span in unread.values()) > LONG_WORK_BYTES:
            leave_loop()
        inputs = _decode([t for t in tensors if t.name not in spans], self._raws, version)
        shared = [tensor for tensor in tensors if tensor.name in spans]
        for tensor in shared:
            if tensor.contents.ListFields():
                raise InputError(f"input {tensor.name[:200]!r} has both data and shared memory")
        raws = [np.empty(span.size, np.uint8).data for span in spans.values()]
        for (name, span), raw in zip(spans.items(), raws, strict=True):
            if name not in unread:
                self._catalog.regions.read(span, raw)
        return inputs | _decode(shared, raws, version), unread

    def _spans_of(self, tensors: Iterable[_Input | _Output]) -> dict[str, Span]:
        spans = {}
        for tensor in tensors:
            if parameters := tensor.parameters:
                _check_parameters(parameters)
                given = {name: value_of(value) for name, value in parameters.items()}
                if given.get(_REGION):
                    spans[tensor.name] = self._catalog.regions.span(
                        given[_REGION],
                        given.get("shared_memory_offset", 0),
                        given.get("shared_memory_byte_size"),
                    )
        return spans


def _decode(tensors: list[_Input], raws: Sequence[Piece], version: Version) -> dict[str, Data]:
    for tensor in tensors:
        if tensor.datatype == "BYTES" or not raws:
            if (count := prod(tensor.shape[:MAX_RANK])) > LONG_WORK_ELEMENTS:
                leave_loop()
            # One whose shape overstates its contents is refused as such below.
            if tensor.datatype == "BYTES" and 4 * count <= sum(map(len, raws)):
                check_parts(0, count, version.max_bytes)
    return decode_tensors(tensors, raws, version.graph.inputs, "input")


def _check_parameters(parameters: Mapping[str, pb.InferParameter]) -> None:
    """To pass over this one would give an answer other than the one asked for."""
    if "classification" in parameters and value_of(parameters["classification"]):
        raise InputError(
            "parameter 'classification' asks for the classification extension, "
            "which Stagewise lacks"
        )


def _read_deadline(parameters: Mapping[str, pb.InferParameter]) -> float | None:
    _check_parameters(parameters)
    if _REGION in parameters and value_of(parameters[_REGION]):
        raise InputError(f"parameter {_REGION!r} belongs on a tensor in shared memory")
    microseconds = value_of(parameters["timeout"]) if "timeout" in parameters else 0
    if type(microseconds) is not int or microseconds < 0:
        raise InputError("parameter 'timeout' must be a whole number of microseconds, at least 0")
    return microseconds / 1e6 or None


def _read_session(parameters: Mapping[str, pb.InferParameter]) -> SessionUse | None:
    name = value_of(parameters["sequence_id"]) if "sequence_id" in parameters else None
    if not name:
        return None
    if type(name) not in (int, str):
        raise InputError("parameter 'sequence_id' must be a whole number or a string")
    starts, ends = flag(parameters, "sequence_start"), flag(parameters, "sequence_end")
    return SessionUse(str(name), starts, ends, restarts=True)


def flag(parameters: Mapping[str, pb.InferParameter], name: str) -> bool:
    value = value_of(parameters[name]) if name in parameters else False
    if not isinstance(value, bool):
        raise InputError(f"parameter {name!r} must be a bool")
    return value


def value_of(parameter: pb.InferParameter) -> object:
    field = parameter.WhichOneof("parameter_choice")
    return getattr(parameter, field) if field else None
