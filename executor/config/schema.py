"""The form of a pipeline file. It drives both the reader and the JSON Schema for editors."""

from typing import Annotated, Any, Literal

from msgspec import Meta, Struct, field

from ...scheduler.signature import MAX_RANK

# Other kinds come from plug-ins.
KINDS = ("onnx", "python", "pipeline", "remote")
# These are read as a plug-in's key is, since a plug-in can take their place.
EXTRA_KINDS = {
    "generate": "A folder with an ONNX decoder, its config and its tokenizer.",
    "openvino": "An OpenVINO IR model (`.xml`).",
    "torch": "A `torch.export` file (`.pt2`), or TorchScript.",
    "tvm": "A library that TVM has compiled.",
}
_MAX_MS = 10**9


def _about(text: str) -> Meta:
    return Meta(description=text)


Source = Annotated[str, Meta(min_length=1, description="`inputs.NAME` or `MODULE.OUTPUT`.")]
Binding = Source | Annotated[list[Source], Meta(min_length=1)]
Axis = Annotated[int, Meta(ge=-1, le=2**63 - 1)] | Annotated[str, Meta(min_length=1)]
Name = Annotated[str, Meta(min_length=1)]


class Entry(Struct, forbid_unknown_fields=True, kw_only=True):
    """A mapping in the file, whose unknown keys are mistakes."""


class Tensor(Entry, kw_only=True):
    """The type of a value. Whatever is left out is open, or comes from a signature."""

    dtype: (
        Annotated[Name, _about("A NumPy name, `bfloat16`, `string`, `bytes` or `json`.")] | None
    ) = None
    shape: (
        Annotated[
            list[Axis],
            Meta(max_length=MAX_RANK),
            _about("An integer is fixed, a name is variable and -1 is free. `[]` is a scalar."),
        ]
        | None
    ) = None
    sequence: Annotated[bool, _about("A list of tensors that may differ in shape.")] | None = None
    optional: Annotated[bool, _about("The value may be absent.")] = False


class Input(Tensor, kw_only=True):
    """An input of the pipeline."""

    default: Annotated[Any, _about("The value when a request gives none.")] = None


class Output(Tensor, kw_only=True):
    """An output of a module. For a generator, the type is that of one element."""

    final: Annotated[bool, _about("A generator gives it once, at its end.")] = False


class State(Entry, kw_only=True):
    """An input that is an output of the session's previous call."""

    output: Annotated[Name, _about("The output that gives the next value.")] = field(name="from")
    initial: Annotated[Any, _about("The first value: a literal or `{file: PATH}`.")] = None
    axis: Annotated[int, Meta(ge=0, le=MAX_RANK), _about("Along which sessions are batched.")] = 0


class Worker(Entry, kw_only=True):
    """A group of identical processes."""

    replicas: Annotated[int, Meta(ge=1, le=1024), _about("How many processes.")] = 1
    threads: Annotated[int, Meta(ge=1, le=4096), _about("Threads in each replica.")] | None = None
    cpu_affinity: Annotated[
        str | Annotated[int, Meta(ge=0)] | list[Annotated[int, Meta(ge=0)] | str] | None,
        _about('The CPUs to run on: "0-3,8", or a list.'),
    ] = None
    device: Annotated[Name, _about("`cpu` or `cuda:N`.")] = "cpu"
    env: Annotated[dict[str, str], _about("Environment variables of the processes.")] = {}
    resources: Annotated[
        dict[str, Annotated[float, Meta(ge=0)]], _about("What a replica needs on a Ray cluster.")
    ] = {}


class Batch(Entry, kw_only=True):
    """Joins calls on axis 0, across requests."""

    max_size: Annotated[int, Meta(ge=1, le=2**31), _about("The most rows in one batch.")]
    max_wait_ms: Annotated[
        float, Meta(ge=0, le=_MAX_MS), _about("How long a call may wait for others.")
    ] = 0.0
    pad: Annotated[dict[str, Any], _about("The filler for each input that may be padded.")] = {}
    shared: Annotated[
        Name | list[Name], _about("Inputs that are passed whole, and equal in joined calls.")
    ] = []
    mask: Annotated[Name, _about("The input that is 0 where no output is read.")] | None = None


class Module(Entry, kw_only=True):
    """A step of the pipeline. It has exactly one kind, such as `onnx` or `python`."""

    onnx: Annotated[Name, _about("A model file.")] | None = None
    python: Annotated[Name, _about("`file.py:name` or `package.module:name`.")] | None = None
    pipeline: Annotated[Name, _about("Another pipeline file.")] | None = None
    remote: (
        Annotated[
            dict[str, Any],
            _about("`{target: HOST:PORT, model: NAME}` on an Open Inference Protocol server."),
        ]
        | None
    ) = None
    inputs: Annotated[
        dict[str, Binding], _about("The source of each input. A list takes the first present.")
    ] = {}
    outputs: Annotated[
        list[Name] | dict[str, Output], _about("The module's outputs, in order, or their types.")
    ] = []
    check_outputs: Annotated[
        bool, _about("`false` lets a call leave out outputs, or stray from their declared types.")
    ] = True
    device_tensors: Annotated[
        bool, _about("A Python module takes and gives tensors on a device, through DLPack.")
    ] = False
    args: Annotated[dict[str, Any], _about("Keyword arguments for a Python module.")] = {}
    files: Annotated[dict[str, Name], _about("Files or folders, passed as local paths.")] = {}
    options: Annotated[
        dict[str, Any], _about("Settings of the kind: for `onnx`, `providers` and `session`.")
    ] = {}
    engine: (
        Annotated[Literal["onnxruntime", "openvino"], _about("What runs an ONNX model.")] | None
    ) = None
    precision: (
        Annotated[Literal["float32", "bfloat16", "int8"], _about("How an ONNX model computes.")]
        | None
    ) = None
    worker: Annotated[
        Name | Worker | None, _about("A name from `workers`, or a worker of the module's own.")
    ] = None
    timeout_ms: (
        Annotated[float, Meta(gt=0, le=_MAX_MS), _about("A call that takes longer fails.")] | None
    ) = None
    side_effects: Annotated[bool, _about("Never pruned, retried or warmed up.")] = False
    stateful: Annotated[
        bool | Literal["session"],
        _about("As `side_effects`, called in order: on one replica, or on one for each `session`."),
    ] = False
    state: Annotated[
        dict[str, Name | State], _about("For each input, the output that a session carries to it.")
    ] = {}
    concurrency: (
        Annotated[int, Meta(ge=1, le=4096), _about("How many calls a replica takes at once.")]
        | None
    ) = None
    iterate: Annotated[Name | list[Name], _about("Inputs that are given as iterators.")] = []
    batch: Annotated[Batch | None, _about("Joins calls on axis 0, across requests.")] = None
    for_each: Annotated[
        Name | list[Name], _about("Inputs whose elements or rows each get a call.")
    ] = []
    when: Annotated[Name, _about("A bool scalar source, or `not SOURCE`.")] | None = None


class Limits(Entry, kw_only=True):
    """Bounds on what the pipeline holds."""

    max_requests: Annotated[
        int, Meta(ge=1, le=2**31), _about("Requests accepted and not yet fetched.")
    ] = 1024
    max_memory_mb: (
        Annotated[float, Meta(gt=0, le=2**40), _about("Memory that requests may hold.")] | None
    ) = None
    result_ttl_s: Annotated[float, Meta(gt=0, le=10**9), _about("How long a result is kept.")] = 300
    stream_window: Annotated[
        int, Meta(ge=1, le=65536), _about("How many elements a source may run ahead of a reader.")
    ] = 16
    max_sessions: Annotated[int, Meta(ge=1, le=2**31), _about("Live sessions.")] = 10_000
    session_ttl_s: Annotated[
        float, Meta(gt=0, le=10**9), _about("How long a session may be idle.")
    ] = 600


class Cluster(Entry, kw_only=True):
    """Where workers run, if not on this machine."""

    ray: Annotated[Name, _about("The address of a Ray cluster.")]


class Pipeline(Entry, kw_only=True):
    """A Stagewise pipeline."""

    version: Annotated[Literal[1], _about("The version of the file format.")] = 1
    name: (
        Annotated[Name, _about("By default the file's stem, or the folder of `pipeline.yaml`.")]
        | None
    ) = None
    model_version: Annotated[
        int, Meta(ge=0, lt=2**63 - 1), _about("The version that Open Inference clients ask for.")
    ] = 1
    mode: Annotated[
        Literal["parallel", "serial"], _about("`serial` runs everything in the calling process.")
    ] = "parallel"
    inputs: Annotated[
        list[Name] | dict[str, Input] | None,
        _about("What a request gives. Types that are left out come from the consumers."),
    ] = None
    modules: Annotated[dict[str, Module], _about("The steps, by name, in any order.")] = {}
    outputs: Annotated[
        dict[str, Binding] | list[Binding],
        _about('The source of each result. Those of a list are named "0", "1" and so on.'),
    ] = {}
    api: Annotated[
        list[Name] | dict[str, dict[str, Name]],
        _about("Well-known APIs to serve it under: `[embeddings]`, or `{API: {ROLE: PORT}}`."),
    ] = []
    workers: Annotated[dict[str, Worker], _about("Workers that modules can share, by name.")] = {}
    params: Annotated[dict[str, Name], _about("The module behind each parameter group.")] = {}
    warmup: Annotated[
        list[dict[str, Any]], _about("Sample requests: `{INPUT: literal or {file: PATH}}`.")
    ] = []
    limits: Annotated[Limits | None, _about("Bounds on what the pipeline holds.")] = None
    cluster: Annotated[Cluster | None, _about("Puts workers on a cluster.")] = None
