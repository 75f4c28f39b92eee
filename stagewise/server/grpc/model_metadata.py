"""A pipeline, described as the protocol describes a model."""

import msgspec

from ...executor.engine.engine import Engine
from ...executor.rpc.open_inference import DATATYPES, SIGNATURE_PARAMETER, why_not_carried
from ...proto import open_inference_pb2 as pb
from ...scheduler.errors import NotFoundError
from ...scheduler.graph import Graph
from ...scheduler.signature import Signature, TensorType
from ..catalog import Catalog

VERSION = "1"
# Not "ensemble", for which perf_analyzer would ask after every step as a model.
_PLATFORM = "stagewise"


def check_version(name: str, version: str) -> None:
    if version and version != VERSION:
        raise NotFoundError(
            f"pipeline {name!r} has no version {version[:40]!r}; its only version is {VERSION}"
        )


def metadata_of(graph: Graph) -> pb.ModelMetadataResponse:
    reply = pb.ModelMetadataResponse(name=graph.name, versions=[VERSION], platform=_PLATFORM)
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
        version=VERSION,
        inference_count=succeeded,
        execution_count=succeeded,
        inference_stats=pb.InferStatistics(
            success=_duration(succeeded, seconds["ok"]),
            fail=_duration(sum(counts[f] for f in failures), sum(seconds[f] for f in failures)),
            queue=over_stages("queue_s"),
            compute_input=over_stages("transfer_s"),
            compute_infer=over_stages("compute_s"),
            compute_output=_duration(succeeded, 0),
        ),
    )


def index_entry(catalog: Catalog, name: str) -> pb.RepositoryIndexResponse.ModelIndex:
    entry = pb.RepositoryIndexResponse.ModelIndex(name=name, version=VERSION, state="UNAVAILABLE")
    engine = catalog.engines.get(name)
    if catalog.is_serving(name):
        entry.state = "READY"
    elif name in catalog.starting:
        entry.state = "LOADING"
    else:
        entry.reason = (engine and not engine.stopped and engine.problem) or "unloaded"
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
