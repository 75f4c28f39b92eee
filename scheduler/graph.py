"""The dependency map: a pipeline once it has been read and checked.

A *source* is the text `inputs.NAME` or `MODULE.OUTPUT`. A *binding* lists sources, and takes the
first that is present. Modules of a nested pipeline are named by their path, `outer/inner`.
"""

from collections.abc import Container, Iterable, Iterator, Mapping
from typing import Any, Literal

from msgspec import Struct

from .signature import Signature, TensorType
from .values import Value

Binding = tuple[str, ...]
Mode = Literal["parallel", "serial"]

# As DLPack names it: a device type, such as 2 for CUDA, and a number.
Device = tuple[int, int]

INPUTS = "inputs"
ANY_DEVICE: Device = (0, 0)


def source_of(module: str, port: str) -> str:
    return f"{module}.{port}"


def split_source(source: str) -> tuple[str, str]:
    """The module and the port. Ports may hold dots; module names may not."""
    module, _, port = source.partition(".")
    return module, port


class ModuleSpec(Struct, frozen=True):
    """What the pipeline file says of a module: all that a backend gets to see."""

    name: str
    kind: str
    # The value under the kind's key, such as a model's path.
    target: Any
    # The folder of the pipeline file, which relative paths start from.
    folder: str
    args: dict[str, Any] = {}
    # Local paths.
    files: dict[str, str] = {}
    options: dict[str, Any] = {}
    # The names of the inputs that the file binds, and the outputs that it declares.
    inputs: tuple[str, ...] = ()
    outputs: dict[str, TensorType] = {}
    # A call must not be made twice. Also true of every stateful module.
    side_effects: bool = False
    # False if the outputs' types only describe them: a call may give any tensor, or none.
    check_outputs: bool = True
    # How it computes inside, for a kind that `has_engines`. None is the kind's default.
    engine: str | None = None
    precision: str | None = None
    # The inputs that `batch` joins, unless they are scalars. Empty with no batching.
    joined: tuple[str, ...] = ()
    # Those of them that `batch` pads.
    padded: tuple[str, ...] = ()
    # The axis that holds a batch's rows, for the ports where that is not 0.
    input_axes: dict[str, int] = {}
    output_axes: dict[str, int] = {}
    # A Python module takes and gives tensors that are on a device.
    device_tensors: bool = False
    # The input that is 0 at padded positions, where nobody reads the outputs.
    mask: str | None = None


class Traits(Struct, frozen=True, omit_defaults=True):
    """What a module kind declares of itself. The scheduler knows kinds by nothing else."""

    # A fixed tensor computation with no user code: it may be run on made-up inputs, takes a
    # steady time, can use several threads, and may annotate its outputs wrongly.
    is_model: bool = False
    # Adjacent modules of the kind can become one.
    can_fuse: bool = False
    # It takes `engine` and `precision`.
    has_engines: bool = False
    # The pipeline file's `outputs` are all that it has, so they are known even if it fails to load.
    outputs_are_declared: bool = False
    # How to make a module of the kind accept parameters.
    params_advice: str = ""
    # A generator of the kind may give each of its streams in elements of their own.
    streams_may_come_apart: bool = False
    # A replica computes the steps of its open calls as one batch, so they need cores.
    batches_steps: bool = False


class Batch(Struct, frozen=True):
    max_size: int
    max_wait_s: float = 0.0
    # The filler for each input that may be padded.
    pad: dict[str, Any] = {}
    # Inputs that are passed whole. Calls are joined only where they are equal.
    shared: tuple[str, ...] = ()
    mask: str | None = None


class Condition(Struct, frozen=True):
    """The module runs if the binding is present and equals `expected`."""

    binding: Binding
    expected: bool = True


class State(Struct, frozen=True):
    """An input whose value is an output of the session's previous call."""

    output: str
    # None leaves the first call without it.
    initial: Value | None = None
    # The axis along which sessions are batched.
    axis: int = 0
    type: TensorType = TensorType()


class Module(Struct, frozen=True):
    spec: ModuleSpec
    # The types of one call: under `for_each`, of one item. Where the backend knows less about an
    # input than its source does, the source's type is filled in.
    signature: Signature
    inputs: dict[str, Binding]
    # A key of the root graph's `workers`. None leaves the choice to the planner.
    worker: str | None = None
    timeout_s: float | None = None
    # Also true of every stateful module.
    side_effects: bool = False
    stateful: bool = False
    batch: Batch | None = None
    for_each: tuple[str, ...] = ()
    when: Condition | None = None
    # A nested pipeline. Its `worker`, `timeout_ms`, `batch`, `side_effects` and `stateful` are
    # handed down to the modules inside, and it has the last two if any of them has.
    body: "Graph | None" = None
    # FILE:LINE:COLUMN, for errors found after loading.
    location: str = ""
    traits: Traits = Traits()
    # Its worker's device, for code that does not see the worker: serial mode, and the fuser.
    device: str | None = None
    # What readers want of each output, for when `for_each` has no items to give it a type.
    wanted: dict[str, TensorType] = {}
    # The inputs that it gets as iterators, and the outputs that are streams.
    iterate: tuple[str, ...] = ()
    streams: tuple[str, ...] = ()
    # By input. Each is also in `inputs`, with no source.
    state: dict[str, State] = {}
    # It, or a module inside it, has `state`; or has `stateful: session`.
    keeps_state: bool = False
    per_session: bool = False
    # As the file gives it, and as it is once its kind's default applies.
    concurrency: int | None = None
    calls_at_once: int = 1
    # Where it takes and gives tensors, if not only on the host. The planner asks its kind.
    tensor_device: Device | None = None

    @property
    def name(self) -> str:
        return self.spec.name

    @property
    def needs_session(self) -> bool:
        return self.keeps_state or self.per_session

    @property
    def always_runs(self) -> bool:
        """Whether it runs even if nothing reads its outputs."""
        return self.side_effects or self.keeps_state

    @property
    def reads(self) -> tuple[str, ...]:
        """Every source that the module waits for, once each."""
        bindings = [*self.inputs.values(), self.when.binding if self.when else ()]
        return tuple(dict.fromkeys(source for binding in bindings for source in binding))

    @property
    def writes(self) -> tuple[str, ...]:
        return tuple(source_of(self.name, port) for port in self.signature.outputs)

    def leaves(self) -> "list[Module]":
        """Itself, or the modules that backends run for a nested pipeline."""
        return list(self.body.leaves()) if self.body else [self]


class Worker(Struct, frozen=True):
    replicas: int = 1
    # None leaves the choice to the planner.
    threads: int | None = None
    cpu_affinity: tuple[int, ...] = ()
    device: str = "cpu"
    env: dict[str, str] = {}
    resources: dict[str, float] = {}


class Limits(Struct, frozen=True):
    max_requests: int = 1024
    # None is a share of the machine's memory.
    max_memory_bytes: int | None = None
    result_ttl_s: float = 300.0
    stream_window: int = 16
    max_sessions: int = 10_000
    session_ttl_s: float = 600.0


class Graph(Struct, frozen=True):
    name: str
    # An input with a default is optional. Only axis names that the YAML gives appear in a shape.
    inputs: dict[str, TensorType]
    # In dependency order.
    modules: dict[str, Module]
    outputs: dict[str, Binding]
    # The type of every global output; `optional` if it can be absent.
    output_types: dict[str, TensorType]
    # The value that a source has when the request gives it none.
    defaults: dict[str, Value] = {}

    # The rest is read on the root graph only, which also holds that of nested pipelines.
    workers: dict[str, Worker] = {}
    # The module behind each parameter group.
    params: dict[str, str] = {}
    mode: Mode = "parallel"
    # What Open Inference clients know it by, beside its name.
    model_version: int = 1
    # For each well-known API that it is offered under, the port of each role.
    apis: dict[str, dict[str, str]] = {}
    limits: Limits = Limits()
    warmup: tuple[dict[str, Value], ...] = ()
    ray_address: str | None = None
    warnings: tuple[str, ...] = ()
    # Those of them that a load shows even to someone who has set up no logging.
    serious_warnings: tuple[str, ...] = ()
    # What messages show in place of each variable's value.
    secrets: dict[str, str] = {}

    def leaves(self) -> Iterator[Module]:
        """Every module that a backend runs, at any depth, in dependency order."""
        return (module for module in self.walk() if not module.body)

    @property
    def needs_session(self) -> bool:
        return any(module.needs_session for module in self.modules.values())

    @property
    def has_stream_outputs(self) -> bool:
        return any(port.stream for port in self.output_types.values())

    def walk(self) -> Iterator[Module]:
        """Every module at any depth, nested pipelines too."""
        for module in self.modules.values():
            yield module
            if module.body:
                yield from module.body.walk()

    def sources_that_can_be_absent(self) -> dict[str, bool]:
        writers = (
            (module, {port: source_of(module.name, port) for port in module.signature.outputs})
            for module in self.modules.values()
        )
        return trace_absence(self.inputs, self.defaults, writers)


def takes_from(reader: Device | None, device: Device) -> bool:
    """Whether a module with the `tensor_device` of `reader` takes a tensor where it is."""
    return reader in (device, ANY_DEVICE)


def share_a_device(one: Module, other: Module) -> bool:
    first, second = one.tensor_device, other.tensor_device
    return bool(first and second and (takes_from(first, second) or takes_from(second, first)))


def trace_absence(
    inputs: Mapping[str, TensorType],
    defaults: Container[str],
    writers: Iterable[tuple[Module, Mapping[str, str]]],
) -> dict[str, bool]:
    """The sources that can be absent, each with whether it can be even though its module ran.

    `writers` has the modules in dependency order, each with the source that each port writes.
    """
    optional = (source_of(INPUTS, name) for name, port in inputs.items() if port.optional)
    absent = {source: False for source in optional if source not in defaults}
    for module, sources in writers:
        is_skippable = can_be_skipped(module, absent)
        for port, source in sources.items():
            if (is_optional := module.signature.outputs[port].optional) or is_skippable:
                absent[source] = is_optional
    return absent


def can_be_skipped(module: Module, absent: Container[str]) -> bool:
    return module.when is not None or any(
        all(source in absent for source in binding)
        for port, binding in module.inputs.items()
        if port in module.for_each or not module.signature.inputs[port].optional
    )
