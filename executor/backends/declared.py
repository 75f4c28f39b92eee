"""Refines a model's signature with what the pipeline file declares."""

from collections.abc import Collection, Mapping

from msgspec.structs import replace

from ...scheduler.errors import ConfigError
from ...scheduler.linking.tensor_types import disagreement, is_fixed
from ...scheduler.signature import Signature, TensorType, suggestion


def refine(signature: Signature, declared: Mapping[str, TensorType]) -> Signature:
    outputs = dict(signature.outputs)
    problems = []
    for name, wanted in declared.items():
        if name in signature.refused:
            problems.append(f"output {name!r} cannot be used: {signature.refused[name]}")
        elif name not in outputs:
            problems.append(no_such_output(name, outputs))
        elif _contradicts(wanted, outputs[name]):
            problems.append(
                f"output {name!r} is declared {wanted}, but the model gives {outputs[name]}"
            )
        else:
            outputs[name] = _merge(wanted, outputs[name])
    if problems:
        raise ConfigError("\n".join(problems))
    return replace(signature, outputs=outputs)


def no_such_output(name: str, known: Collection[str]) -> str:
    return f"the model has no output {name!r}; it has: {', '.join(known)}{suggestion(name, known)}"


def _contradicts(declared: TensorType, found: TensorType) -> bool:
    return declared.sequence not in (None, found.sequence) or bool(disagreement(found, declared))


def _merge(declared: TensorType, found: TensorType) -> TensorType:
    shape = found.shape if declared.shape is None else declared.shape
    if declared.shape and found.shape:
        shape = tuple(
            axis if is_fixed(axis) or said == -1 else said
            for said, axis in zip(declared.shape, found.shape, strict=True)
        )
    optional = found.optional or declared.optional
    return replace(found, dtype=found.dtype or declared.dtype, shape=shape, optional=optional)
