"""Checks that a module's calls can be joined, and padded, as its `batch` asks."""

from collections.abc import Collection, Iterable, Iterator
from math import isfinite
from typing import Any

from msgspec.structs import replace

from ..graph import Module
from ..signature import ITEM_SIZES, TEXT_DTYPES, Signature, TensorType, format_shape, rows_first
from .draft import Draft, DraftModule
from .tensor_types import FREE, UNKNOWN, is_fixed

# Exporters give this name to any axis, so two of them have nothing to do with each other.
_ANY_AXIS = "?"
# As an output's axis 0 this means the inputs' rows, whatever those are called.
_BATCH_AXIS = "batch"
_SHARE_ADVICE = "\nan input that is the same for all rows belongs in `batch: {shared: [INPUT]}`"
_STATE_ADVICE = "\n`state: {INPUT: {from: OUTPUT, axis: N}}` joins sessions along axis N"
_LARGEST = {"float16": 65504.0, "bfloat16": 3.3895313892515355e38, "float32": 3.4028235e38}


def check(pipeline: Draft, draft: DraftModule, module: Module, read: Collection[str]) -> bool:
    """Reports what is wrong with the module's `batch`. False if it is to run without."""
    if module.batch is None:
        return True
    report, key_path = draft.batch_from or (pipeline.report, (*draft.key_path, "batch"))
    subject = f"module {module.name!r}"
    if module.batch.max_size > 1:
        file_names = _row_names(pipeline.inputs.values())
        if obstacle := _obstacle(module, read) or _unproved(module, read, file_names):
            message = f"{subject} cannot be batched: {obstacle}"
            if draft.batch_from:
                # A pipeline's `batch` is for those of its modules that can use it.
                report.warn(key_path, message.replace("\n", "; "))
            else:
                report.error(key_path, message, key=True)
            return False
        if doubt := _other_rows(draft, module, read, file_names) or _reads_padding(module, read):
            report.warn(key_path, f"{subject} is not batched: {doubt}", serious=True)
            return False
        mixed = module.signature.rows.mixed if module.signature.rows else {}
        for port in (port for port in read if port in mixed):
            report.warn(
                key_path,
                f"{subject} is batched, so its output {port!r} depends on the other requests in "
                f"the batch: {mixed[port]}",
                serious=True,
            )
        filled = module.signature.rows.filled if module.signature.rows else {}
        for port in (port for port in read if port in filled and port not in module.spec.outputs):
            report.warn(
                (*key_path, "pad"),
                f"{subject} is padded, so its output {port!r} may depend on the filler: "
                f"{filled[port]}; if the model ignores the filler, declare {port!r} in the "
                "module's `outputs`, and otherwise remove `pad`",
                serious=True,
            )
    for padded, message, advice in _padding_mistakes(module):
        at = (*key_path, "pad") if padded is None else (*key_path, "pad", padded)
        report.error(at, f"{subject} {message}", advice)
    return True


def _joined(module: Module) -> dict[str, TensorType]:
    """Each with its rows on axis 0."""
    inputs, axes = module.signature.inputs, module.spec.input_axes
    return {port: _rows_first(inputs[port], axes.get(port, 0)) for port in module.spec.joined}


def _output(module: Module, name: str) -> TensorType:
    return _rows_first(module.signature.outputs[name], module.spec.output_axes.get(name, 0))


def _rows_first(port: TensorType, axis: int) -> TensorType:
    return replace(port, shape=rows_first(port.shape, axis)) if port.shape else port


def _row_name(port: TensorType) -> str | None:
    axis = port.shape[0] if port.shape else None
    return axis if isinstance(axis, str) and axis != _ANY_AXIS else None


def _row_names(ports: Iterable[TensorType]) -> set[str]:
    return {name for port in ports if (name := _row_name(port))}


def _obstacle(module: Module, read: Collection[str]) -> str | None:
    """Why the ports' types keep calls from being joined and cut apart, if they do."""
    inputs = _joined(module)
    outputs = {port: _output(module, port) for port in read}
    signature, spec = module.signature, module.spec
    share = _SHARE_ADVICE if len(inputs) > 1 else ""
    for what, ports, shown, axes in (
        ("input", inputs, signature.inputs, spec.input_axes),
        ("output", outputs, signature.outputs, spec.output_axes),
    ):
        for name, port in ports.items():
            advice = (_STATE_ADVICE if name in module.state else share) if what == "input" else ""
            if port.sequence:
                return f"{what} {name!r} is a sequence{share if what == 'input' else ''}"
            if port.shape and is_fixed(port.shape[0]):
                axis = axes.get(name, 0)
                return f"{what} {name!r} ({shown[name]}) has a fixed size on axis {axis}{advice}"
            if port.shape == () and what == "output":
                return f"output {name!r} is a scalar, which cannot be shared out"
    rows = _row_names(inputs.values())
    for name, port in outputs.items():
        if rows.intersection((port.shape or ())[1:]):
            port, axis = signature.outputs[name], spec.output_axes.get(name, 0)
            is_state = any(state.output == name for state in module.state.values())
            advice = _STATE_ADVICE if is_state else share
            return f"output {name!r} ({port}) has the rows on another axis than {axis}{advice}"
    if all(port.shape == () for port in inputs.values()):
        return "it has no input with an axis 0 to join"
    return None


def _unproved(module: Module, read: Collection[str], file_names: set[str]) -> str | None:
    """The first output whose rows are neither proved nor declared to be those of the inputs."""
    proof, inputs = module.signature.rows, _joined(module)
    names = {_BATCH_AXIS, *file_names, *_row_names(inputs.values())}
    for name in read:
        axis = module.spec.output_axes.get(name, 0)
        declared = _row_name(_rows_first(module.spec.outputs.get(name, UNKNOWN), axis)) in names
        if proof and name in proof.unproved and not declared:
            others = [a if is_fixed(a) else FREE for a in (_output(module, name).shape or ())[1:]]
            shape = format_shape((*others[:axis], _BATCH_AXIS, *others[axis:]))
            return (
                f"axis {axis} of output {name!r} is not proved to be the batch: "
                f"{proof.unproved[name]}\n"
                "if each of its rows comes from that row of the inputs alone, declare that in the "
                f"module: `outputs: {{{name!r}: {{shape: {shape}}}}}`"
                f"{_SHARE_ADVICE if len(inputs) > 1 else ''}"
            )
    return None


def _other_rows(
    draft: DraftModule, module: Module, read: Collection[str], file_names: set[str]
) -> str | None:
    """The first output that is declared to have other rows than the inputs, where none is proved.

    A name that an input has from the model before it is another author's, and shows nothing.
    """
    assert draft.signature is not None
    axes, own = module.spec.input_axes, draft.signature.inputs.items()
    own_names = file_names | _row_names(_rows_first(t, axes.get(port, 0)) for port, t in own)
    rows = own_names & _row_names(_joined(module).values())
    for name in read if rows and module.signature.rows is None else ():
        axis = _row_name(_output(module, name))
        if axis not in (None, _BATCH_AXIS, *rows):
            return (
                f"axis {module.spec.output_axes.get(name, 0)} of output {name!r} is {axis!r}, "
                f"and that of its inputs is {min(rows)!r}; "
                "give them one name if the output has a row for each input row"
            )
    return None


def _reads_padding(module: Module, read: Collection[str]) -> str | None:
    padding = module.signature.padding
    for name in padding.affected if padding and module.batch and module.batch.pad else ():
        if name in read:
            return (
                f"padded positions affect its output {name!r}, in spite of `mask`; "
                "without `pad` and `mask`, calls of equal lengths are joined"
            )
    return None


def _padding_mistakes(module: Module) -> Iterator[tuple[str | None, str, str]]:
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
        axis = _unmatched_axis(port, module.spec.output_axes.get(name, 0), signature)
        if name not in module.spec.outputs and axis is not None:
            yield (
                None,
                f"pads its inputs, but axis {axis} of output {name!r} ({port}) matches no input "
                "axis, so it cannot be trimmed back",
                f"if padding leaves its values right, declare {name!r} in the module's `outputs`",
            )


def _unmatched_axis(output: TensorType, row_axis: int, signature: Signature) -> int | None:
    names = {axis for port in signature.inputs.values() for axis in port.shape or ()}
    names -= {FREE, _ANY_AXIS}
    for index, axis in enumerate(output.shape or ()):
        if index != row_axis and not is_fixed(axis) and axis not in names:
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
