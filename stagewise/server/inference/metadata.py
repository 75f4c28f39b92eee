"""A pipeline, described as the protocol describes a model."""

import re

import msgspec

from ...executor.engine.engine import Engine
from ...executor.rpc.open_inference import DATATYPES, SIGNATURE_PARAMETER, why_not_carried
from ...proto import open_inference_pb2 as pb
from ...scheduler.errors import InputError, NotFoundError
from ...scheduler.graph import Graph
from ...scheduler.signature import Signature, TensorType
from ..catalog import Catalog

# Triton reads a version with C's `strtol`, which stops at the first character that is no digit.
_VERSION = re.compile(r"\s*(?P<sign>[+-]?)0*(?P<digits>[0-9]{1,19})(?![0-9])", re.ASCII)
# Not "ensemble", for which perf_analyzer would ask after every step as a model.
_PLATFORM = "stagewise"


def read_version(text: str) -> int | None:
    """The version that a call asks for, or None for any."""
    if not text:
        return None
    match = _VERSION.match(text[:100])
    if match is None or not 0 <= (number := int(match["sign"] + match["digits"])) < 1 << 63:
        raise InputError(f"a version must be a whole number above 0, not {text[:40]!r}")
    return number


def check_version(graph: Graph, text: str) -> None:
    if read_version(text) not in (None, graph.model_version):
        raise NotFoundError(
            f"pipeline {graph.name!r} has no version {text[:40]!r}; "
            f"its only version is {graph.model_version}"
        )


def metadata_of(graph: Graph) -> pb.ModelMetadataResponse:
    versions = [str(graph.model_version)]
    reply = pb.ModelMetadataResponse(name=graph.name, versions=versions, platform=_PLATFORM)
    for tensors, ports in ((reply.inputs, graph.inputs), (reply.outputs, graph.output_types)):
        for name, port in _carried(ports).items():
            tensors.add(name=name, datatype=DATATYPES.get(port.dtype or ""), shape=_dims(port))
    return reply


def config_of(graph: Graph) -> pb.ModelConfig:
    config = pb.ModelConfig(name=graph.name, platform=_PLATFORM, backend=_PLATFORM)
    for name, port in _carried(graph.inputs).items():
        config.input.add(name=name, data_type=_type(port), dims=_dims(port), optional=port.optional)
    for name, port in _carried(graph.output_types).items():
        config.output.add(name=name, data_type=_type(port), dims=_dims(port))
    if graph.has_stream_outputs:
        config.model_transaction_policy.decoupled = True
    if graph.needs_session:
        idle_us = min(graph.limits.session_ttl_s * 1e6, 2**63)
        config.sequence_batching.max_sequence_idle_microseconds = round(idle_us)
    signature = msgspec.json.encode(Signature(graph.inputs, graph.output_types))
    config.parameters[SIGNATURE_PARAMETER].string_value = signature.decode()
    return config


def statistics_of(engine: Engine) -> pb.ModelStatistics:
    stats = engine.stats()
    counts, seconds = stats["requests"], stats["request_seconds"]
    succeeded = counts["ok"]
    failures = [outcome for outcome in seconds if outcome != "ok"]

    def over_stages(key: str) -> pb.StatisticDuration:
        return _duration(succeeded, sum(stage[key] for stage in stats["stages"].values()))

    return pb.ModelStatistics(
        name=engine.name,
        version=str(engine.graph.model_version),
        inference_count=succeeded,
        execution_count=succeeded,
        inference_stats=pb.InferStatistics(
            success=_duration(succeeded, seconds["ok"]),
            fail=_duration(sum(counts[f] for f in failures), sum(seconds[f] for f in failures)),
            queue=over_stages("queue_s"),
            compute_input=over_stages("transfer_s"),
            compute_infer=over_stages("compute_s"),
            compute_output=_duration(succeeded, 0),
            cache_hit=_duration(0, 0),
            cache_miss=_duration(0, 0),
        ),
    )


def index_entry(catalog: Catalog, name: str) -> pb.RepositoryIndexResponse.ModelIndex:
    engine = catalog.engines.get(name)
    # The file of a pipeline that has never started is unread.
    version = str(engine.graph.model_version if engine else 1)
    entry = pb.RepositoryIndexResponse.ModelIndex(name=name, version=version, state="UNAVAILABLE")
    if catalog.is_serving(name):
        entry.state = "READY"
    elif (status := catalog.status(name))["state"] == "starting":
        entry.state = "LOADING"
    else:
        entry.reason = status.get("problem", "unloaded")
    return entry


def _carried(ports: dict[str, TensorType]) -> dict[str, TensorType]:
    return {name: port for name, port in ports.items() if not why_not_carried(port)}


def _dims(port: TensorType) -> list[int]:
    """The protocol has no word for any number of axes, and one free axis comes nearest."""
    if port.shape is None:
        return [-1]
    return [-1 if isinstance(axis, str) else axis for axis in port.shape]


def _type(port: TensorType) -> "pb.DataType.ValueType":
    datatype = DATATYPES.get(port.dtype or "", "INVALID")
    return pb.TYPE_STRING if datatype == "BYTES" else pb.DataType.Value(f"TYPE_{datatype}")


def _duration(count: int, seconds: float) -> pb.StatisticDuration:
    return pb.StatisticDuration(count=count, ns=max(0, round(seconds * 1e9)))
