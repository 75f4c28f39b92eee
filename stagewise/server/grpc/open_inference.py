"""The service `inference.GRPCInferenceService`."""

from functools import partial

import grpc

from ...executor.rpc.open_inference import SERVICE_NAME
from ...proto import open_inference_pb2 as pb
from ..access import Access
from ..catalog import Catalog
from ..inference.service import OpenInference
from . import model_infer
from .calls import Context, Handlers, add_service, headers_of


def add_open_inference(server: grpc.aio.Server, catalog: Catalog, make: Handlers) -> str:
    """Returns the service's name, for health and reflection."""
    service = OpenInference(catalog)
    # Probes carry no token, and learn no more here than from the health service.
    probes = Handlers(catalog, Access(), traced=False)
    handlers = {
        "ServerLive": probes.unary(service.server_live, pb.ServerLiveRequest),
        "ServerReady": probes.unary(service.server_ready, pb.ServerReadyRequest),
        "ModelReady": probes.unary(service.model_ready, pb.ModelReadyRequest),
        "ServerMetadata": make.unary(service.server_metadata, pb.ServerMetadataRequest),
        "ModelMetadata": make.unary(service.model_metadata, pb.ModelMetadataRequest),
        "ModelInfer": make.request(partial(model_infer.infer, catalog)),
        "ModelStreamInfer": make.stream(partial(_stream_infer, catalog)),
        "ModelConfig": make.unary(service.model_config, pb.ModelConfigRequest),
        "ModelStatistics": make.unary(service.statistics, pb.ModelStatisticsRequest),
        "RepositoryIndex": make.unary(service.index, pb.RepositoryIndexRequest),
        "RepositoryModelLoad": make.unary(
            service.load, pb.RepositoryModelLoadRequest, control=True
        ),
        "RepositoryModelUnload": make.unary(
            service.unload, pb.RepositoryModelUnloadRequest, control=True
        ),
        "SystemSharedMemoryRegister": make.unary(
            service.register, pb.SystemSharedMemoryRegisterRequest
        ),
        "SystemSharedMemoryStatus": make.unary(service.regions, pb.SystemSharedMemoryStatusRequest),
        "SystemSharedMemoryUnregister": make.unary(
            service.unregister, pb.SystemSharedMemoryUnregisterRequest
        ),
        "CudaSharedMemoryStatus": make.unary(
            service.cuda_regions, pb.CudaSharedMemoryStatusRequest
        ),
        "CudaSharedMemoryUnregister": make.unary(
            service.cuda_unregister, pb.CudaSharedMemoryUnregisterRequest
        ),
    }
    add_service(server, SERVICE_NAME, handlers)
    return SERVICE_NAME


async def _stream_infer(catalog: Catalog, context: Context, traceparent: str | None) -> None:
    stream = model_infer.InferStream(catalog, context, traceparent)
    stream.ends_on_failure = headers_of(context).get("triton_grpc_error") == "true"
    await stream.serve()
