"""The plan: modules grouped into stages, and stages given to workers."""

from collections.abc import Callable, Iterator

from msgspec import Struct
from msgspec.structs import replace

from .graph import INPUTS, Binding, Module, Worker, source_of, trace_absence
from .signature import TensorType
from .values import Value


class Step(Struct, frozen=True):
    """A module as a stage runs it. A fused step stands for several."""

    module: Module
    # The source that each output port writes.
    outputs: dict[str, str]
    # The modules of the pipeline file that this step runs.
    parts: tuple[str, ...]

    @classmethod
    def of(cls, module: Module) -> "Step":
        outputs = {port: source_of(module.name, port) for port in module.signature.outputs}
        return cls(module, outputs, (module.name,))

    @property
    def is_model(self) -> bool:
        return self.module.traits.is_model

    @property
    def can_fuse(self) -> bool:
        return self.module.traits.can_fuse


class Slot(Struct, frozen=True):
    """A value that a task brings to its stage."""

    binding: Binding
    # The first port that reads it.
    port: str
    # Without it, the stage is skipped.
    required: bool
    each: bool


class Stage(Struct, frozen=True):
    """Steps that run as one task, all or none.

    Only a stage of one step may have `for_each`, `batch`, a timeout, streams, state or side
    effects, and only the first step may have `when`. A stage with a `body` has no worker: each of
    its calls runs the body's stages, wherever they are.
    """

    steps: tuple[Step, ...]
    worker: str | None = None
    body: "Block | None" = None

    @property
    def head(self) -> Module:
        return self.steps[0].module

    @property
    def modules(self) -> tuple[str, ...]:
        return tuple(part for step in self.steps for part in step.parts)

    @property
    def name(self) -> str:
        modules = self.modules
        return "+".join(modules) if len(modules) <= 4 else f"{modules[0]}+...+{modules[-1]}"

    @property
    def writes(self) -> tuple[str, ...]:
        return tuple(source for step in self.steps for source in step.outputs.values())

    @property
    def reads(self) -> tuple[str, ...]:
        """The sources that come from outside the stage."""
        own = set(self.writes)
        sources = (source for step in self.steps for source in step.module.reads)
        return tuple(source for source in dict.fromkeys(sources) if source not in own)

    def slots(self) -> tuple[Slot, ...]:
        """For one step, a slot for each bound port. For more, one for each outside binding."""
        own = set(self.writes)
        slots: dict[object, Slot] = {}
        for step in self.steps:
            module = step.module
            for port, binding in module.inputs.items():
                if own.isdisjoint(binding):
                    each = port in module.for_each
                    required = each or not module.signature.inputs[port].optional
                    key = port if len(self.steps) == 1 else binding
                    slots.setdefault(key, Slot(binding, port, required, each))
        return tuple(slots.values())

    def steps_for(self, wanted: set[str]) -> list[Step]:
        """The steps that must run to give the `wanted` sources."""
        wanted, steps = set(wanted), []
        for step in reversed(self.steps):
            if step.module.always_runs or not wanted.isdisjoint(step.outputs.values()):
                steps.append(step)
                wanted.update(step.module.reads)
        return steps[::-1]


class Block(Struct, frozen=True):
    """The stages of a pipeline, or of a nested one that runs under `when` or `for_each`."""

    inputs: dict[str, TensorType]
    # In dependency order.
    stages: tuple[Stage, ...]
    outputs: dict[str, Binding]
    defaults: dict[str, Value]

    def walk(self) -> Iterator[Stage]:
        """Every stage at any depth. A stage's position in this order is its number."""
        for stage in self.stages:
            yield stage
            if stage.body:
                yield from stage.body.walk()

    def sources_that_can_be_absent(self) -> dict[str, bool]:
        writers = ((step.module, step.outputs) for stage in self.stages for step in stage.steps)
        return trace_absence(self.inputs, self.defaults, writers)

    def streams(self) -> set[str]:
        """The sources that are streams."""
        steps = (step for stage in self.stages for step in stage.steps)
        found = {step.outputs[port] for step in steps for port in step.module.streams}
        return found | {source_of(INPUTS, name) for name, t in self.inputs.items() if t.stream}

    def rewrite(self, change: "Callable[[Block], Block]") -> "Block":
        """Applies `change` to every block, innermost first."""
        stages = tuple(
            replace(stage, body=stage.body.rewrite(change)) if stage.body else stage
            for stage in self.stages
        )
        return change(replace(self, stages=stages))


class Plan(Struct, frozen=True):
    root: Block
    workers: dict[str, Worker]
    # How many calls a replica takes at once, for the workers where that is more than one.
    concurrency: dict[str, int] = {}
    # How many threads a worker's models may use for a request that is alone in the pipeline.
    lone_threads: dict[str, int] = {}
    # The storage group of each source that leaves its stage.
    storage: dict[str, int] = {}
    # Why the plan is as it is, a sentence for each decision.
    reasons: tuple[str, ...] = ()

    def blocks(self) -> list[Block]:
        return [self.root, *(stage.body for stage in self.root.walk() if stage.body)]

    def depth(self) -> int:
        """About how many requests at once keep every replica busy, and its batches full."""
        calls = dict.fromkeys(self.workers, 4)
        for stage in self.root.walk():
            if stage.worker is not None and stage.head.batch:
                calls[stage.worker] = max(calls[stage.worker], 4 * stage.head.batch.max_size)
        return 4 + sum(
            worker.replicas * max(calls[name], self.concurrency.get(name, 1))
            for name, worker in self.workers.items()
        )

    def noting(self, *reasons: str) -> "Plan":
        return replace(self, reasons=(*self.reasons, *reasons))
