"""The service `inference.GRPCInferenceService`."""

from functools import partial
from importlib.metadata import version

import grpc

from ...executor.engine.engine import Engine
from ...executor.rpc.open_inference import SERVICE_NAME
from ...proto import open_inference_pb2 as pb
from ...scheduler.errors import InputError, NotFoundError
from ..access import Access
from ..catalog import Catalog
from . import model_infer, model_metadata
from .calls import Context, Handlers, add_service, headers_of

_EXTENSIONS = ("model_configuration", "model_repository", "sequence", "statistics")


def add_open_inference(server: grpc.aio.Server, catalog: Catalog, make: Handlers) -> str:
    """Returns the service's name, for health and reflection."""
    service = _OpenInference(catalog)
    # Probes carry no token, and learn no more here than from the health service.
    probes = Handlers(catalog, Access(), traced=False)
    handlers = {
        "ServerLive": probes.unary(service.server_live, pb.ServerLiveRequest),
        "ServerReady": probes.unary(service.server_ready, pb.ServerReadyRequest),
        "ModelReady": probes.unary(service.model_ready, pb.ModelReadyRequest),
        "ServerMetadata": make.unary(service.server_metadata, pb.ServerMetadataRequest),
        "ModelMetadata": make.unary(service.model_metadata, pb.ModelMetadataRequest),
        "ModelInfer": make.request(partial(model_infer.infer, catalog)),
        "ModelStreamInfer": make.stream(service.stream_infer),
        "ModelConfig": make.unary(service.model_config, pb.ModelConfigRequest),
        "ModelStatistics": make.unary(service.statistics, pb.ModelStatisticsRequest),
        "RepositoryIndex": make.unary(service.index, pb.RepositoryIndexRequest),
        "RepositoryModelLoad": make.unary(
            service.load, pb.RepositoryModelLoadRequest, control=True
        ),
        "RepositoryModelUnload": make.unary(
            service.unload, pb.RepositoryModelUnloadRequest, control=True
        ),
    }
    # The messages for CUDA are the same on the wire.
    for memory in ("SystemSharedMemory", "CudaSharedMemory"):
        handlers[f"{memory}Status"] = make.unary(
            service.regions, pb.SystemSharedMemoryStatusRequest
        )
        handlers[f"{memory}Unregister"] = make.unary(
            service.unregister, pb.SystemSharedMemoryUnregisterRequest
        )
    add_service(server, SERVICE_NAME, handlers)
    return SERVICE_NAME


class _OpenInference:
    def __init__(self, catalog: Catalog) -> None:
        self._catalog = catalog

    async def server_live(self, *_: object) -> pb.ServerLiveResponse:
        return pb.ServerLiveResponse(live=True)

    async def server_ready(self, *_: object) -> pb.ServerReadyResponse:
        return pb.ServerReadyResponse(ready=self._catalog.healthy)

    async def model_ready(self, call: pb.ModelReadyRequest, _: object) -> pb.ModelReadyResponse:
        catalog, wanted = self._catalog, model_metadata.read_version(call.version)
        ready = catalog.is_serving(call.name)
        return pb.ModelReadyResponse(
            ready=ready and wanted in (None, catalog.engine(call.name).graph.model_version)
        )

    async def server_metadata(self, *_: object) -> pb.ServerMetadataResponse:
        return pb.ServerMetadataResponse(
            name="stagewise", version=version("stagewise"), extensions=_EXTENSIONS
        )

    async def model_metadata(
        self, call: pb.ModelMetadataRequest, _: object
    ) -> pb.ModelMetadataResponse:
        return model_metadata.metadata_of(self._engine(call.name, call.version).graph)

    async def stream_infer(self, context: Context, traceparent: str | None) -> None:
        stream = model_infer.InferStream(self._catalog, context, traceparent)
        stream.ends_on_failure = headers_of(context).get("triton_grpc_error") == "true"
        await stream.serve()

    async def model_config(self, call: pb.ModelConfigRequest, _: object) -> pb.ModelConfigResponse:
        graph = self._engine(call.name, call.version).graph
        return pb.ModelConfigResponse(config=model_metadata.config_of(graph))

    async def statistics(
        self, call: pb.ModelStatisticsRequest, _: object
    ) -> pb.ModelStatisticsResponse:
        running = [name for name, engine in self._catalog.engines.items() if not engine.stopped]
        names = [call.name] if call.name else sorted(running)
        # Like Triton, it heeds a version only beside a name.
        model_metadata.read_version(call.version)
        engines = [self._engine(name, call.version if call.name else "") for name in names]
        return pb.ModelStatisticsResponse(model_stats=map(model_metadata.statistics_of, engines))

    async def index(self, call: pb.RepositoryIndexRequest, _: object) -> pb.RepositoryIndexResponse:
        catalog = self._catalog
        await catalog.rescan()
        names = filter(catalog.is_serving, catalog.names) if call.ready else catalog.names
        return pb.RepositoryIndexResponse(
            models=[model_metadata.index_entry(catalog, n) for n in names]
        )

    async def load(
        self, call: pb.RepositoryModelLoadRequest, _: object
    ) -> pb.RepositoryModelLoadResponse:
        if call.parameters:
            raise InputError("a pipeline loads from the server's own files; send no config or file")
        await self._catalog.init(call.model_name, reload=True)
        return pb.RepositoryModelLoadResponse()

    async def unload(
        self, call: pb.RepositoryModelUnloadRequest, _: object
    ) -> pb.RepositoryModelUnloadResponse:
        await self._catalog.stop(call.model_name)
        return pb.RepositoryModelUnloadResponse()

    async def regions(
        self, call: pb.SystemSharedMemoryStatusRequest, _: object
    ) -> pb.SystemSharedMemoryStatusResponse:
        if call.name:
            raise NotFoundError(f"there is no shared memory region {call.name[:200]!r}")
        return pb.SystemSharedMemoryStatusResponse()

    async def unregister(self, *_: object) -> pb.SystemSharedMemoryUnregisterResponse:
        return pb.SystemSharedMemoryUnregisterResponse()

    def _engine(self, name: str, wanted_version: str) -> Engine:
        engine = self._catalog.engine(name)
        model_metadata.check_version(engine.graph, wanted_version)
        return engine
