"""Opens a model on the engine, and in the precision, that its module asks for."""

from collections.abc import Collection, Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

from ....scheduler.errors import ConfigError
from ....scheduler.signature import Signature
from ...tensors.arrays import Array
from ..models import reading
from ..openvino import runtime as openvino
from . import runtime
from .runtime import OnnxSession
from .settings import BFLOAT16, FLOAT32, INT8, OPENVINO, Settings

if TYPE_CHECKING:
    from onnx import ModelProto

_PROPERTIES = {
    FLOAT32: {},
    BFLOAT16: {"INFERENCE_PRECISION_HINT": "bf16"},
    # How many values of a row share a scale.
    INT8: {"DYNAMIC_QUANTIZATION_GROUP_SIZE": "128"},
}

_ARITHMETIC = {"Add", "Subtract", "Multiply", "Divide", "Mod", "FloorMod", "Power", "MatMul"}
_ARITHMETIC |= {"CumSum", "ReduceSum", "ReduceProd", "ReduceMean", "BitwiseLeftShift"}
# How many of an operator's first inputs give it values. The others are sizes and positions.
_VALUE_INPUTS = dict.fromkeys(("ShapeOf", "NonZero", "NonMaxSuppression"), 0) | dict.fromkeys(
    ("Reshape", "Broadcast", "Gather", "Slice", "StridedSlice", "Tile", "TopK"), 1
)


class OpenVinoSession:
    """A model compiled by OpenVINO, with the methods of an ONNX session that a call needs."""

    def __init__(self, runner: openvino.Runner) -> None:
        self.signature, self._runner = runner.signature, runner

    def run(self, names: Sequence[str], feed: Mapping[str, Any]) -> list[Array]:
        try:
            outputs = self._runner.run(feed, names)
        except RuntimeError as error:
            raise RuntimeError(openvino.reason_of(error)) from None
        return [outputs[name] for name in names]

    def get_inputs(self) -> list[Any]:
        """None of its ports needs what ONNX Runtime's do: IO binding, or bfloat16 as raw bits."""
        return []

    get_outputs = get_overridable_initializers = get_inputs


def version_of(settings: Settings) -> str:
    """What a cached model depends on, beside ONNX Runtime's build."""
    return openvino.library().__version__ if settings.engine == OPENVINO else ""


def convert(
    model: "ModelProto", folder: Path, settings: Settings, threads: int, save_to: Path | None
) -> OnnxSession:
    """Changes `model`, and writes it in `folder`. `save_to` is for `open_saved`."""
    from . import hazards, int8, protos

    if settings.precision == INT8:
        int8.quantize(model, settings.engine)
    path = protos.write(model, folder)
    if settings.engine != OPENVINO:
        return runtime.open_session(path, settings, threads, save_to=save_to)
    if any(map(hazards.is_random, protos.nodes_in(model.graph))):
        raise ConfigError("it has a random operator, whose numbers OpenVINO could repeat")
    with reading("it in OpenVINO", openvino.reason_of):
        _check_integers(converted := openvino.core().read_model(path))
        runner = openvino.Runner(openvino.compiling(converted, properties_for(settings, threads)))
        if save_to:
            save_to.write_bytes(runner.export())
        return OpenVinoSession(runner)


def _check_integers(model: openvino.Model) -> None:
    """Indexes and sizes are exact in OpenVINO, but sums and quotients of values may not be."""
    unvisited, seen = [port.get_node() for port in model.outputs], set()
    while unvisited:
        node = unvisited.pop()
        if (kind := node.get_type_name()) in _ARITHMETIC:
            raise ConfigError(
                f"an output comes from {kind} on integers, which OpenVINO may round or cut short"
            )
        for source in node.input_values()[: _VALUE_INPUTS.get(kind)]:
            element, before = source.get_element_type(), source.get_node()
            is_integer = element.is_integral() and element.bitwidth >= 32
            if is_integer and node.get_output_element_type(0).is_integral() and before not in seen:
                seen.add(before)
                unvisited.append(before)


def open_saved(path: Path, settings: Settings, threads: int) -> OnnxSession:
    if settings.engine != OPENVINO:
        return runtime.open_session(path, settings, threads, optimized=True)
    with reading(str(path), openvino.reason_of):
        mapped = openvino.library().tensor_from_file(path)
        properties = properties_for(settings, threads)
        importing = partial(openvino.core().import_model, mapped, "CPU", properties)
        return OpenVinoSession(openvino.Runner(importing))


def check_ports(session: OnnxSession, signature: Signature, bound: Collection[str]) -> None:
    """Raises ConfigError unless the engine has each port just as ONNX Runtime has it."""
    if not isinstance(session, OpenVinoSession):
        return
    inputs = {n: kind for n, kind in signature.inputs.items() if n in bound or not kind.optional}
    found = session.signature
    for wanted, ports in ((inputs, found.inputs), (signature.outputs, found.outputs)):
        for name, kind in wanted.items():
            if kind.dtype == "float64":
                raise ConfigError(f"{name!r} is float64, and OpenVINO would compute it in float32")
            if kind.optional or kind.sequence or name not in ports or name in found.refused:
                shown = f"{'optional ' * kind.optional}{kind}"
                raise ConfigError(f"`engine: openvino` cannot carry {name!r} ({shown})")


def properties_for(settings: Settings, threads: int) -> dict[str, str]:
    # Its fused kernels are compiled again for each shape, which costs more than they save.
    changes = {"SNIPPETS_MODE": "DISABLE", **_PROPERTIES[settings.precision]}
    return openvino.properties_for(threads, changes)
