"""Checks that a module's calls can be joined, and padded, as its `batch` asks."""

from collections.abc import Collection, Iterator
from math import isfinite
from typing import Any

from ..graph import Module, source_of
from ..signature import ITEM_SIZES, TEXT_DTYPES, Signature, TensorType
from .report import KeyPath, Report, did_you_mean, listing
from .tensor_types import FREE, is_fixed

# Exporters give this name to any axis, so two of them have nothing to do with each other.
_ANY_AXIS = "?"
_LARGEST = {"float16": 65504.0, "bfloat16": 3.3895313892515355e38, "float32": 3.4028235e38}


def obstacle_to_batching(module: Module, read: Collection[str]) -> str | None:
    """Why calls cannot be joined on axis 0 and their results cut apart, if that is so."""
    if module.batch is None or module.batch.max_size == 1:
        return None
    inputs = {port: module.signature.inputs[port] for port in module.inputs}
    outputs = module.signature.outputs
    read_outputs = {port: outputs[port] for port in outputs if source_of(module.name, port) in read}
    for what, ports in (("input", inputs), ("output", read_outputs)):
        for name, port in ports.items():
            if port.sequence:
                return f"{what} {name!r} is a sequence"
            if port.shape and is_fixed(port.shape[0]):
                return f"{what} {name!r} ({port}) has a fixed size on axis 0"
            if port.shape == () and what == "output":
                return f"output {name!r} is a scalar, which cannot be shared out"
    # Models call unrelated axes "?".
    rows = {port.shape[0] for port in inputs.values() if port.shape} - {-1, "?"}
    for name, port in read_outputs.items():
        if rows.intersection((port.shape or ())[1:]):
            return f"output {name!r} ({port}) has the rows on another axis than 0"
    if all(port.shape == () for port in inputs.values()):
        return "it has no input with an axis 0"
    return None


def check_pad_names(
    pad: Collection[str], bound: Collection[str], name: str, key_path: KeyPath, report: Report
) -> None:
    for port in pad:
        if port not in bound:
            report.error(
                (*key_path, port),
                f"module {name!r} pads {port!r}, which is not one of its bound inputs",
                f"it binds: {listing(bound)}",
                did_you_mean(report.guess(port, bound)),
                key=True,
            )


def padding_mistakes(module: Module) -> Iterator[tuple[str | None, str, str]]:
    """Each as the padded input it is about, if any; what is wrong; and what to do."""
    if module.batch is None or not module.batch.pad:
        return
    signature = module.signature
    for name, filler in module.batch.pad.items():
        port = signature.inputs[name]
        if port.shape is not None and len(port.shape) < 2:
            yield name, f"pads {name!r} ({port}), which has no axis after axis 0", ""
        elif not _fits(filler, port.dtype):
            hint = "put the filler in quotes" if port.dtype in TEXT_DTYPES else ""
            yield name, f"pads {name!r} with a filler that {port.dtype} cannot hold", hint
    for name, port in signature.outputs.items():
        if name not in module.spec.outputs and (axis := _unmatched_axis(port, signature)):
            yield (
                None,
                f"pads its inputs, but axis {axis} of output {name!r} ({port}) matches no input "
                "axis, so it cannot be trimmed back",
                f"if padding leaves its values right, declare {name!r} in the module's `outputs`",
            )


def _unmatched_axis(output: TensorType, signature: Signature) -> int | None:
    names = {axis for port in signature.inputs.values() for axis in port.shape or ()}
    names -= {FREE, _ANY_AXIS}
    for index, axis in enumerate(output.shape or ()):
        if index > 0 and not is_fixed(axis) and axis not in names:
            return index
    return None


def _fits(filler: Any, dtype: str | None) -> bool:
    if dtype is None:
        return True
    if dtype in TEXT_DTYPES or isinstance(filler, str):
        return dtype in TEXT_DTYPES and isinstance(filler, str)
    if dtype == "bool":
        return filler in (0, 1)
    if "int" not in dtype:
        return not isfinite(filler) or abs(filler) <= _LARGEST.get(dtype, abs(filler))
    span: int = 2 ** (8 * ITEM_SIZES[dtype])
    lowest = 0 if dtype.startswith("u") else -span // 2
    return bool(lowest <= filler < lowest + span and filler == int(filler))
