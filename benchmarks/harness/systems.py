"""Everything that is compared, and how each is started."""

import os
import sys
import tempfile
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

from peers.setups import Setup
from peers.workload import Workload

from . import infinity, protocols, triton
from .connections import GrpcioUnary, GrpcUnary
from .load import Client, SessionClient, StreamClient
from .processes import Family, free_port
from .protocols import Script, Wire
from .regions import RegionClient, RegionServer
from .rewritten import write_converted
from .running import Library, Running, Server
from .streaming import GrpcioStreams, GrpcStreams
from .workloads import PAGES, ROOT, pipeline_file

KEEP_HEAP = {"MALLOC_MMAP_THRESHOLD_": str(32 << 20), "MALLOC_TRIM_THRESHOLD_": str(256 << 20)}
STOCK = {GrpcUnary: GrpcioUnary, GrpcStreams: GrpcioStreams}
GRPC_ONLY = ("--grpc-", "--allow-http")
CLIENTS = {"streams": StreamClient, "sessions": SessionClient}


@dataclass(frozen=True)
class Site:
    """What all the systems of one run share."""

    peers: Path
    scratch: Path
    stock_client: bool


class Launch:
    """One start of one system, with a folder and a port of its own."""

    def __init__(self, site: Site, system: "System", workload: Workload, setup: Setup) -> None:
        self.site, self.workload, self.setup = site, workload, setup
        self.folder = Path(tempfile.mkdtemp(prefix="", dir=site.scratch))
        self.port = free_port()
        # Whose examples are run.
        self.checkout = ROOT
        peer = system.environment
        self.python = site.peers / peer / "bin/python" if peer else Path(sys.executable)
        # Settings in the caller's shell would make this something other than the defaults.
        foreign = ("STAGEWISE_", "RAY_", "MOSEC_", "MALLOC_", "OTEL_")
        self.variables = {
            name: value for name, value in os.environ.items() if not name.startswith(foreign)
        } | {
            "PYTHONPATH": str(ROOT / "benchmarks"),
            "BENCH_WORKLOAD": str(workload.folder),
            "BENCH_SETUP": setup.to_json(),
            "STAGEWISE_CACHE_DIR": str(self.folder / "cache"),
            "OCR_MODELS": workload.files.get("models", ""),
            "HF_HUB_OFFLINE": "1",
        }
        if peer:
            self.variables["OPENBLAS_NUM_THREADS"] = "1"
        if setup.keep_heap:
            self.variables |= KEEP_HEAP

    def module(self, name: str, *arguments: object) -> list[object]:
        return [self.python, "-m", name, *arguments]

    def server(self, command: list[object], wire: Wire, *, shared: bool = False) -> Server:
        """With `shared`, the tensors travel in the client's shared memory."""
        wire = protocols.wire_for(self.workload, wire)
        start = partial(Family, command, self.variables, self.folder / "output.log")
        if shared:
            regions = RegionClient(self.port, wire, self.workload)
            return RegionServer(start(), regions)
        if self.site.stock_client and wire.connection in STOCK:
            wire = replace(wire, connection=STOCK[wire.connection])
        client = CLIENTS.get(self.workload.kind, Client)(
            self.port, wire, Script(self.workload, wire)
        )
        return Server(start(), client)

    def library(self, command: list[object], copies: int = 1) -> Library:
        least = PAGES if self.workload.kind == "ocr" else 1
        return Library(command, self.variables, self.folder, copies=copies, least=least)


@dataclass(frozen=True)
class System:
    title: str
    start: Callable[[Launch], Running]
    # The name of its virtual environment, if it needs one of its own.
    environment: str | None = None

    @property
    def is_ray(self) -> bool:
        return self.environment == "ray"


def start_stagewise(launch: Launch, *, wire: Wire, split: bool = False) -> Running:
    path = pipeline_file(launch.workload.folder, launch.checkout, split=split)
    address = ["--host", "127.0.0.1", "--port", launch.port]
    return launch.server(launch.module("stagewise", "serve", path, *address), wire)


def start_rest(launch: Launch, *, shared: bool = False) -> Running:
    path = pipeline_file(launch.workload.folder, launch.checkout)
    flags = ["--host", "127.0.0.1", "--port", 0, "--rest-port", launch.port]
    flags += ["--allow-shared-memory"] if shared else []
    command = launch.module("stagewise", "serve", path, *flags)
    return launch.server(command, protocols.REST, shared=shared)


def start_api(launch: Launch, *, split: bool = False) -> Running:
    path = pipeline_file(launch.workload.folder, launch.checkout, split=split)
    return launch.library(launch.module("peers.stagewise_api", path))


def start_triton(launch: Launch, *, rest: bool = False, shared: bool = False) -> Running:
    from support.triton_command import triton_command

    triton.write_repository(launch.workload, launch.setup, models := launch.folder / "models")
    command, variables = triton_command(
        launch.python.parents[1], models, launch.folder, launch.port
    )
    launch.variables |= variables
    if rest:
        command = [part for part in command if not str(part).startswith(GRPC_ONLY)]
        command += ["--allow-grpc=false", "--http-address=127.0.0.1", f"--http-port={launch.port}"]
        return launch.server(command, protocols.REST, shared=shared)
    return launch.server(command, protocols.OPEN_INFERENCE_BATCHED)


def start_mosec(launch: Launch) -> Running:
    flags = ["--address", "127.0.0.1", "--port", launch.port, "--path", launch.folder / "sockets"]
    flags += ["--timeout", 60_000, "--log-level", "error"]
    return launch.server(launch.module("peers.mosec_server", *flags), protocols.HTTP)


def start_litserve(launch: Launch) -> Running:
    return launch.server(launch.module("peers.litserve_server", launch.port), protocols.HTTP)


def start_infinity(launch: Launch) -> Running:
    homes = dict.fromkeys(("INFINITY_HOME", "HF_HUB_CACHE"), str(launch.folder))
    launch.variables |= infinity.VARIABLES | homes
    folder = launch.folder / "model"
    command = infinity.command(launch.python, launch.workload, launch.setup, folder, launch.port)
    return launch.server(command, infinity.WIRE)


def confine_ray(launch: Launch) -> None:
    """With the network namespace, this keeps Ray from calling or listening to anyone else."""
    (launch.folder / "ray_bootstrap_config.yaml").write_text("{}\n")
    launch.variables |= {
        "HOME": str(launch.folder),
        "RAY_USAGE_STATS_ENABLED": "0",
        "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",
        # It is paused between its turns, and must not take that for a death.
        "RAY_health_check_timeout_ms": "3600000",
        "RAY_SERVE_PROXY_HEALTH_CHECK_TIMEOUT_S": "3600",
    }


def start_ray_serve(launch: Launch) -> Running:
    confine_ray(launch)
    launch.variables |= {
        "RAY_SERVE_THROUGHPUT_OPTIMIZED": "1",
        "RAY_SERVE_USE_GRPC_BY_DEFAULT": str(int(not launch.setup.by_reference)),
        "RAY_SERVE_REPLICA_GRPC_MAX_MESSAGE_LENGTH": str(64 << 20),
        "RAY_SERVE_ENABLE_DIRECT_INGRESS": str(int(launch.setup.direct)),
        "RAY_SERVE_DIRECT_INGRESS_MIN_HTTP_PORT": str(launch.port),
        "RAY_SERVE_DIRECT_INGRESS_MAX_HTTP_PORT": str(launch.port + 1),
    }
    proxy_port = free_port() if launch.setup.direct else launch.port
    return launch.server(launch.module("peers.ray_serve", proxy_port), protocols.HTTP)


def start_ray_graph(launch: Launch) -> Running:
    confine_ray(launch)
    return launch.library(launch.module("peers.ray_graph"))


def start_rapidocr(launch: Launch) -> Running:
    return launch.library(launch.module("peers.rapidocr_loop"))


def start_echo(launch: Launch) -> Running:
    wire = replace(protocols.OPEN_INFERENCE, decode=None)
    return launch.server(launch.module("peers.grpc_echo", launch.port), wire)


def start_http_echo(launch: Launch) -> Running:
    wire = replace(protocols.HTTP, decode=None)
    return launch.server(launch.module("peers.http_echo", launch.port), wire)


def start_http_plain(launch: Launch, *, shared: bool = False) -> Running:
    wire = protocols.REST if shared else protocols.HTTP
    return launch.server(launch.module("peers.http_plain", launch.port), wire, shared=shared)


def start_http_batches(launch: Launch, pipeline: Path | None = None) -> Running:
    write_converted(pipeline or pipeline_file(launch.workload.folder), launch.folder)
    launch.variables |= {"BENCH_CONVERTED": str(launch.folder), "OPENBLAS_NUM_THREADS": "1"}
    return launch.server(launch.module("peers.http_batches", launch.port), protocols.HTTP)


def start_plain(launch: Launch) -> Running:
    return launch.library(launch.module("peers.plain_calls"), launch.setup.instances)


SYSTEMS = {
    "stagewise": System("Stagewise", partial(start_stagewise, wire=protocols.OPEN_INFERENCE)),
    "split": System(
        "Stagewise, a process per module",
        partial(start_stagewise, wire=protocols.OPEN_INFERENCE, split=True),
    ),
    "stream": System(
        "Stagewise, InferStream", partial(start_stagewise, wire=protocols.INFER_STREAM)
    ),
    "chunks": System(
        "Stagewise, InferChunks", partial(start_stagewise, wire=protocols.INFER_STREAM)
    ),
    "stream-split": System(
        "Stagewise, InferStream, a process per module",
        partial(start_stagewise, wire=protocols.INFER_STREAM, split=True),
    ),
    "rest": System("Stagewise, REST", start_rest),
    "rest-shm": System("Stagewise, REST, shared memory", partial(start_rest, shared=True)),
    "triton": System("Triton (Python backend)", start_triton, "triton"),
    "triton-rest": System("Triton, REST", partial(start_triton, rest=True), "triton"),
    "triton-shm": System(
        "Triton, REST, shared memory", partial(start_triton, rest=True, shared=True), "triton"
    ),
    "litserve": System("LitServe", start_litserve, "litserve"),
    "mosec": System("mosec", start_mosec, "mosec"),
    "infinity": System("Infinity", start_infinity, "infinity"),
    "ray-serve": System("Ray Serve", start_ray_serve, "ray"),
    "echo": System("Floor: gRPC echo", start_echo),
    "http-echo": System("Floor: uvicorn echo", start_http_echo),
    "http-plain": System("Floor: uvicorn and the models, no worker", start_http_plain),
    "http-plain-shm": System(
        "Floor: uvicorn and the models, no worker, shared memory",
        partial(start_http_plain, shared=True),
    ),
    "api": System("Stagewise, Python API", start_api),
    "api-split": System(
        "Stagewise, Python API, a process per module", partial(start_api, split=True)
    ),
    "ray-graph": System("Ray Compiled Graph", start_ray_graph, "ray"),
    "rapidocr": System("RapidOCR in a loop", start_rapidocr),
    "plain": System("Floor: plain calls", start_plain),
    "http-batches": System(
        "Floor: uvicorn, and the rewritten model in workers", start_http_batches
    ),
    "http-batches-direct": System("Floor: the same with no worker", start_http_batches),
    "batches": System("Floor: two processes, sorted batches", start_plain),
}
