"""Compiles and calls models. The only file that imports OpenVINO, and only when first needed."""

import re
from collections.abc import Callable, Iterable, Mapping
from functools import cache, partial
from io import BytesIO
from typing import Any

import numpy as np

from ....scheduler.errors import InputError
from ....scheduler.signature import Signature, TensorType
from ...system.telemetry import switch_off_telemetry
from ...tensors.arrays import NUMPY_DTYPES, Array
from ..models import checked_inputs, reading, require_extra
from . import indexes

# An openvino.Model, or an openvino.CompiledModel.
Model = Any
# Gives a new compiled model each time, from what is in memory.
Open = Callable[[], Model]

_DTYPES = {
    "boolean": "bool",
    "bf16": "bfloat16",
    **{f"f{bits}": f"float{bits}" for bits in (16, 32, 64)},
    **{f"i{bits}": f"int{bits}" for bits in (8, 16, 32, 64)},
    **{f"u{bits}": f"uint{bits}" for bits in (8, 16, 32, 64)},
}
# OpenVINO computes with these as int32, and says nothing when a value does not fit.
_NARROWED = ("int64", "uint32", "uint64")
_INT32 = np.iinfo(np.int32)
_PROPERTIES = {
    # Its own default is bfloat16, where the CPU has that.
    "INFERENCE_PRECISION_HINT": "f32",
    "DYNAMIC_QUANTIZATION_GROUP_SIZE": "0",
    # The planner shares out the cores. Pinned replicas would all take the first one.
    "NUM_STREAMS": "1",
    "ENABLE_CPU_PINNING": "NO",
    "ENABLE_HYPER_THREADING": "YES",
}


@cache
def library() -> Any:
    switch_off_telemetry()
    require_extra("openvino")
    with reading("OpenVINO"):
        import openvino
    return openvino


@cache
def core() -> Any:
    made = library().Core()
    # An edit of a mapped file would change a running model.
    made.set_property({"ENABLE_MMAP": False})
    return made


def compiling(model: Model, properties: Mapping[str, str]) -> Open:
    """Modifies `model`."""
    indexes.expose(model, library().opset13)
    return partial(core().compile_model, model, "CPU", properties)


def properties_for(threads: int, changes: Mapping[str, str]) -> dict[str, str]:
    return {**_PROPERTIES, "INFERENCE_NUM_THREADS": str(threads), **changes}


def read_signature(model: Model) -> Signature:
    """A port with no name is called by its position."""
    refused = {}

    def read(ports: Iterable[Any]) -> dict[str, TensorType]:
        types: dict[str, TensorType] = {}
        for index, port in enumerate(ports):
            # A tensor has several names where the converter removed a node that only copied it.
            own = port.get_node().get_friendly_name().removesuffix("/sink_port_0")
            names = sorted(port.get_names() - set(types), key=lambda name: (name != own, name))
            name = names[0] if names else str(index)
            element, axes = port.get_element_type().get_type_name(), port.get_partial_shape()
            if element not in _DTYPES:
                refused[name] = f"OpenVINO's {element} tensors are not supported"
            shape = None
            if axes.rank.is_static:
                shape = tuple(axis.get_length() if axis.is_static else -1 for axis in axes)
            types[name] = TensorType(_DTYPES.get(element), shape, sequence=False)
        return types

    outputs = (port for port in model.outputs if indexes.lookup_of(port) is None)
    return Signature(read(model.inputs), read(outputs), refused)


class Runner:
    """Runs one compiled model on arrays, a call at a time."""

    def __init__(self, open_model: Open) -> None:
        self._open, compiled = open_model, open_model()
        self.signature = signature = read_signature(compiled)
        self._request = compiled.create_infer_request()
        self._has_failed = False
        self._tensor = library().Tensor
        self._inputs = signature.inputs
        self._elements = [port.get_element_type() for port in compiled.inputs]
        lookups = enumerate(map(indexes.lookup_of, compiled.outputs))
        self._lookups = [(index, name) for index, name in lookups if name is not None]
        self._outputs = {
            name: (index, NUMPY_DTYPES.get(kind.dtype or ""))
            for index, (name, kind) in enumerate(signature.outputs.items())
        }

    def export(self) -> memoryview:
        """For `import_model`."""
        self._request.get_compiled_model().export_model(saved := BytesIO())
        return saved.getbuffer()

    def run(self, inputs: Mapping[str, Any], names: Iterable[str]) -> dict[str, Array]:
        if self._has_failed:
            # After an error, a compiled model may also fail on the shapes of its last good call.
            self._request, self._has_failed = self._open().create_infer_request(), False
        for index, (name, data) in enumerate(checked_inputs(inputs, self._inputs).items()):
            array = np.asarray(data)
            if self._inputs[name].dtype in _NARROWED and array.size:
                _check_fits(name, array)
            # OpenVINO does not borrow a read-only array.
            tensor = self._tensor(self._elements[index], array.shape)
            tensor.data.view(array.dtype)[...] = array
            self._request.set_input_tensor(index, tensor)
        self._has_failed = True
        # On one thread, `infer` swallows an error and gives the outputs of the call before.
        self._request.start_async()
        self._request.wait()
        self._has_failed = False
        for index, lookup in self._lookups:
            indexes.check(lookup, self._request.get_output_tensor(index).data)
        outputs = {}
        for name in names:
            index, dtype = self._outputs[name]
            # The next call writes to the same memory.
            outputs[name] = self._request.get_output_tensor(index).data.view(dtype).copy()
        return outputs


def reason_of(error: Exception) -> str:
    """OpenVINO's message, without its source locations."""
    text = re.sub(r"(Exception from|Check '.*' failed at) \S+:\d+:", "", str(error))
    return " ".join(text.split()) or type(error).__name__


def _check_fits(name: str, array: Array) -> None:
    for value in (int(array.min()), int(array.max())):
        if not _INT32.min <= value <= _INT32.max:
            raise InputError(f"input {name!r} holds {value}, and OpenVINO computes in int32")
