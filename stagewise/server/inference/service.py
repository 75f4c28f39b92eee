"""The protocol's calls other than inference: health, metadata, the repository and regions."""

from importlib.metadata import version

from ...executor.engine.engine import Engine
from ...proto import open_inference_pb2 as pb
from ...scheduler.errors import InputError, NotFoundError
from ..catalog import Catalog
from . import metadata

_EXTENSIONS = ("model_configuration", "model_repository", "sequence", "statistics")


class OpenInference:
    """Each method takes a request message, and returns its reply."""

    def __init__(self, catalog: Catalog, *own_extensions: str) -> None:
        self._catalog = catalog
        self._extensions = (*_EXTENSIONS, *own_extensions)

    async def server_live(self, _: object) -> pb.ServerLiveResponse:
        return pb.ServerLiveResponse(live=True)

    async def server_ready(self, _: object) -> pb.ServerReadyResponse:
        return pb.ServerReadyResponse(ready=self._catalog.healthy)

    async def model_ready(self, call: pb.ModelReadyRequest) -> pb.ModelReadyResponse:
        catalog, wanted = self._catalog, metadata.read_version(call.version)
        ready = catalog.is_serving(call.name)
        return pb.ModelReadyResponse(
            ready=ready and wanted in (None, catalog.engine(call.name).graph.model_version)
        )

    async def server_metadata(self, _: object) -> pb.ServerMetadataResponse:
        shared = ["system_shared_memory"] if self._catalog.regions.allowed else []
        return pb.ServerMetadataResponse(
            name="stagewise", version=version("stagewise"), extensions=[*self._extensions, *shared]
        )

    async def model_metadata(self, call: pb.ModelMetadataRequest) -> pb.ModelMetadataResponse:
        return metadata.metadata_of(self._engine(call.name, call.version).graph)

    async def model_config(self, call: pb.ModelConfigRequest) -> pb.ModelConfigResponse:
        graph = self._engine(call.name, call.version).graph
        return pb.ModelConfigResponse(config=metadata.config_of(graph))

    async def statistics(self, call: pb.ModelStatisticsRequest) -> pb.ModelStatisticsResponse:
        names = [call.name] if call.name else sorted(self._catalog.running)
        # Like Triton, it heeds a version only beside a name.
        metadata.read_version(call.version)
        engines = [self._engine(name, call.version if call.name else "") for name in names]
        return pb.ModelStatisticsResponse(model_stats=map(metadata.statistics_of, engines))

    async def index(self, call: pb.RepositoryIndexRequest) -> pb.RepositoryIndexResponse:
        catalog = self._catalog
        await catalog.rescan()
        names = filter(catalog.is_serving, catalog.names) if call.ready else catalog.names
        return pb.RepositoryIndexResponse(models=[metadata.index_entry(catalog, n) for n in names])

    async def load(self, call: pb.RepositoryModelLoadRequest) -> pb.RepositoryModelLoadResponse:
        if call.parameters:
            raise InputError("a pipeline loads from the server's own files; send no config or file")
        await self._catalog.init(call.model_name, reload=True)
        return pb.RepositoryModelLoadResponse()

    async def unload(
        self, call: pb.RepositoryModelUnloadRequest
    ) -> pb.RepositoryModelUnloadResponse:
        await self._catalog.stop(call.model_name)
        return pb.RepositoryModelUnloadResponse()

    async def register(
        self, call: pb.SystemSharedMemoryRegisterRequest
    ) -> pb.SystemSharedMemoryRegisterResponse:
        self._catalog.regions.register(call.name, call.key, call.offset, call.byte_size)
        return pb.SystemSharedMemoryRegisterResponse()

    async def regions(
        self, call: pb.SystemSharedMemoryStatusRequest
    ) -> pb.SystemSharedMemoryStatusResponse:
        reply = pb.SystemSharedMemoryStatusResponse()
        for name, key, offset, size, _inode in self._catalog.regions.named(call.name):
            status = reply.RegionStatus(name=name, key=key, offset=offset, byte_size=size)
            reply.regions[name].CopyFrom(status)
        return reply

    async def unregister(
        self, call: pb.SystemSharedMemoryUnregisterRequest
    ) -> pb.SystemSharedMemoryUnregisterResponse:
        self._catalog.regions.unregister(call.name)
        return pb.SystemSharedMemoryUnregisterResponse()

    async def cuda_regions(
        self, call: pb.CudaSharedMemoryStatusRequest
    ) -> pb.CudaSharedMemoryStatusResponse:
        if call.name:
            raise NotFoundError(f"there is no CUDA shared memory region {call.name[:200]!r}")
        return pb.CudaSharedMemoryStatusResponse()

    async def cuda_unregister(self, _: object) -> pb.CudaSharedMemoryUnregisterResponse:
        return pb.CudaSharedMemoryUnregisterResponse()

    def _engine(self, name: str, wanted_version: str) -> Engine:
        engine = self._catalog.engine(name)
        metadata.check_version(engine.graph, wanted_version)
        return engine
