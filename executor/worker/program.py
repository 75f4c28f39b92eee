"""A stage, compiled for one choice of outputs: where each step reads and writes."""

from collections import Counter
from dataclasses import dataclass

from ...scheduler.graph import Device, Module, takes_from
from ...scheduler.plan import Stage, Step
from ...scheduler.signature import JSON, TensorType
from ..backends.base import Instance


@dataclass(frozen=True, slots=True, eq=False)
class Result:
    port: str
    type: TensorType
    label: str
    cell: int
    # A model's own annotations may be wrong where its results are right.
    is_trusted: bool
    feeds_a_step: bool
    takes_any: bool
    # The `tensor_device` of each step that reads it, and None if it leaves the stage.
    readers: tuple[Device | None, ...]


@dataclass(frozen=True, slots=True)
class Instruction:
    position: int
    step: Step
    instance: Instance
    reads: tuple[tuple[str, int], ...]
    # The inputs that others may read too, and that this step could write to.
    guarded: tuple[str, ...]
    # The inputs that the instance gets as Python data, if they hold JSON.
    decoded: tuple[tuple[str, TensorType], ...]
    results: tuple[Result, ...]
    ports: tuple[str, ...]
    # The outputs that leave the stage: each port's position in the stage's `writes`.
    leaving: dict[str, int]
    # The cells that no later step reads.
    frees: tuple[int, ...]
    # Its `tensor_device`, the inputs that it would take there, and the outputs that may stay.
    device: Device | None
    device_reads: tuple[tuple[str, int], ...]
    device_outputs: tuple[str, ...]


@dataclass(frozen=True, slots=True)
class Program:
    """Cells hold the stage's slots, and after them its `writes`."""

    instructions: tuple[Instruction, ...]
    blank_writes: tuple[None, ...]
    kept: tuple[tuple[int, Result], ...]
    has_several_steps: bool
    uses_a_device: bool


def compile_stage(
    stage: Stage, instances: list[Instance], devices: list[Device | None], keep: tuple[int, ...]
) -> Program:
    slots, writes = stage.slots(), stage.writes
    cells = {slot.binding: cell for cell, slot in enumerate(slots)}
    cells |= {(source,): cell for cell, source in enumerate(writes, start=len(slots))}
    kept = {writes[position]: position for position in keep}
    running = {id(step) for step in stage.steps_for(set(kept))}
    private = _private_sources(stage, instances) - {(source,) for source in kept}
    read_later: set[int] = set()
    readers: dict[int, list[Device | None]] = {cells[source,]: [None] for source in kept}
    instructions: list[Instruction] = []
    results_by_source: dict[str, Result] = {}
    for position in reversed(range(len(stage.steps))):
        step = stage.steps[position]
        if id(step) not in running:
            continue
        module, device = step.module, devices[position]
        if len(stage.steps) == 1:
            reads = tuple((slot.port, cell) for cell, slot in enumerate(slots))
        else:
            reads = tuple((port, cells[binding]) for port, binding in module.inputs.items())
        guarded = tuple(
            port
            for port, _ in reads
            if not step.is_model and module.inputs.get(port) not in private
        )
        results = []
        for port, source in step.outputs.items():
            cell = cells[source,]
            if source in kept or cell in read_later:
                is_trusted = step.is_model and port not in module.spec.outputs
                port_type, label = module.signature.outputs[port], f"output {port!r}"
                if not module.spec.check_outputs and port_type.dtype != JSON:
                    port_type = TensorType(sequence=port_type.sequence, optional=port_type.optional)
                takes_any = not (port_type.dtype or port_type.sequence) and port_type.shape is None
                feeds, read_on = cell in read_later, tuple(readers[cell])
                result = Result(port, port_type, label, cell, is_trusted, feeds, takes_any, read_on)
                results.append(results_by_source.setdefault(source, result))
        device_reads = tuple(r for r in reads if device and _takes_a_tensor(module, r[0]))
        for port, cell in reads:
            readers.setdefault(cell, []).append(device if (port, cell) in device_reads else None)
        staying = (r for r in results if device and any(takes_from(d, device) for d in r.readers))
        last_read = {cell for _, cell in reads} - read_later
        read_later |= last_read
        instructions.append(
            Instruction(
                position=position,
                step=step,
                instance=instances[position],
                reads=reads,
                guarded=guarded,
                decoded=_decoded_inputs(module, instances[position]),
                results=tuple(results),
                ports=tuple(result.port for result in results),
                leaving={port: kept[s] for port, s in step.outputs.items() if s in kept},
                frees=tuple(last_read - {len(slots) + output for output in keep}),
                device=device,
                device_reads=device_reads,
                device_outputs=tuple(result.port for result in staying),
            )
        )
    outputs = tuple((position, results_by_source[source]) for source, position in kept.items())
    blank, has_several = (None,) * len(writes), len(stage.steps) > 1
    return Program(tuple(reversed(instructions)), blank, outputs, has_several, any(devices))


def _takes_a_tensor(module: Module, port: str) -> bool:
    kind = module.signature.inputs[port]
    return kind.dtype != JSON and not kind.sequence


def _decoded_inputs(module: Module, instance: Instance) -> tuple[tuple[str, TensorType], ...]:
    """An input with no dtype may hold JSON too, as one of several fallbacks."""
    ports = () if instance.takes_json_text else module.signature.inputs.items()
    return tuple((name, port) for name, port in ports if port.dtype in (JSON, None))


def _private_sources(stage: Stage, instances: list[Instance]) -> set[tuple[str, ...]]:
    """The bindings to values that the stage makes in memory of their own, for a single reader."""
    readers = Counter(binding for step in stage.steps for binding in step.module.inputs.values())
    return {
        (source,)
        for step, instance in zip(stage.steps, instances, strict=True)
        # What another kind gives up is not copied, and may be its input or its weights.
        if step.is_model or not instance.gives_up_outputs
        for source in step.outputs.values()
        if readers[source,] == 1
    }
