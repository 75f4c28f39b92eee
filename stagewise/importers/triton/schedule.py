"""An ensemble's steps: read, checked as Triton checks them, and put in an order that can run."""

from collections.abc import Iterator
from dataclasses import dataclass

from ...scheduler.errors import ConfigError
from ...scheduler.signature import TensorType
from .pbtxt import Message
from .ports import Port, can_match
from .repository import Model, Repository


@dataclass(frozen=True)
class Step:
    """One use of a model."""

    model: Model
    version: int
    # The ensemble's tensor for each of the model's ports.
    inputs: dict[str, str]
    outputs: dict[str, str]
    location: str


def ordered_steps(ensemble: Model, repository: Repository) -> list[Step]:
    waiting = [
        Step(
            repository.find(step.get("model_name", ""), step.location),
            step.get("model_version", -1),
            step.pairs("input_map"),
            step.pairs("output_map"),
            step.location,
        )
        for step in ensemble.config.child("ensemble_scheduling").all("step", Message)
    ]
    if problems := [*_unmapped_ports(waiting), *_clashing_types(ensemble, waiting)]:
        raise ConfigError("\n".join(problems))
    ordered, written = [], set(ensemble.inputs)
    while waiting:
        step = next((each for each in waiting if written.issuperset(each.inputs.values())), None)
        if step is None:
            raise ConfigError(_explain_unready(waiting, written))
        for tensor in step.outputs.values():
            if tensor in written:
                raise ConfigError(f"{step.location}: {tensor!r} is written twice")
            written.add(tensor)
        waiting.remove(step)
        ordered.append(step)
    for name in ensemble.outputs:
        if name not in written:
            raise ConfigError(f"{ensemble.config.location}: no step writes the output {name!r}")
    return ordered


def _unmapped_ports(steps: list[Step]) -> Iterator[str]:
    for step in steps:
        model, subject = step.model, f"{step.location}: {step.model.name!r}"
        for side, mapped, ports in (
            ("input", step.inputs, model.inputs),
            ("output", step.outputs, model.outputs),
        ):
            # A configuration that lists none leaves them to the backend.
            for name in mapped if ports else ():
                if name not in ports:
                    yield f"{subject} has no {side} {name!r}; it has: {', '.join(ports)}"
        for name, port in model.inputs.items():
            if name not in step.inputs and not port.optional:
                yield f"{subject} needs its input {name!r} in input_map"


def _clashing_types(ensemble: Model, steps: list[Step]) -> Iterator[str]:
    """As in Triton, each use of a tensor is compared with the first, or with the ensemble's own."""
    own = ensemble.outputs | ensemble.inputs
    first = {name: (ensemble.name, port.inside) for name, port in own.items()}
    for step in steps:
        model = step.model
        for mapped, ports in ((step.inputs, model.inputs), (step.outputs, model.outputs)):
            for name, tensor in mapped.items():
                port = ports.get(name, Port())
                owner, other = first.setdefault(tensor, (model.name, port))
                # What goes to the caller may stray anyway.
                is_result = mapped is step.outputs and tensor in ensemble.outputs
                if not is_result and _clash(port, other):
                    yield (
                        f"{step.location}: {tensor!r} is {_describe(port)} in {model.name!r}, "
                        f"but {_describe(other)} in {owner!r}"
                    )


def _clash(one: Port, other: Port) -> bool:
    if one.dtype and other.dtype and one.dtype != other.dtype:
        return True
    return not can_match(one.dims, other.dims) and not can_match(one.shape, other.shape)


def _describe(port: Port) -> str:
    return str(TensorType(port.dtype, port.shape))


def _explain_unready(waiting: list[Step], ready: set[str]) -> str:
    written = {*ready, *(tensor for step in waiting for tensor in step.outputs.values())}
    return "\n".join(
        f"{step.location}: step {step.model.name!r} reads {tensor!r}, which nothing writes"
        for step in waiting
        for tensor in step.inputs.values()
        if tensor not in written
    ) or (
        f"{waiting[0].location}: these steps wait on a cycle: "
        + ", ".join(step.model.name for step in waiting)
    )
