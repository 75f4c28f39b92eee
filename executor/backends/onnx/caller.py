"""Calls an ONNX session: the usual fast way, and the ways that some tensors need."""

import ctypes
from collections.abc import Mapping
from math import prod
from typing import Any

import numpy as np

from ....scheduler.signature import ITEM_SIZES, Signature, TensorType
from ...tensors.arrays import NUMPY_DTYPES, Array, Data
from ...tensors.device import DeviceTensor, conform_input
from ..base import Call
from .device_values import DLPACK_DTYPES, DeviceValue, as_input
from .runtime import OnnxSession, library

# IO binding costs about as much as copying this many bytes.
BIND_BYTES = 64 * 1024
_REMEMBERED_SHAPES = 256
_ONNX_BFLOAT16 = 16
_BFLOAT16 = NUMPY_DTYPES["bfloat16"]

# The dtype and shape of each large output.
_Layout = dict[str, tuple[str, tuple[int, ...]]]


class Caller:
    """Runs one ONNX session on arrays."""

    def __init__(self, session: OnnxSession, signature: Signature) -> None:
        self._session = session
        self._run = session.run
        inputs = [*session.get_inputs(), *session.get_overridable_initializers()]
        self._inputs = {port.name: port.shape for port in inputs}
        self._signature = signature
        self._has_bfloat16 = any(
            "bfloat16" in port.type for port in (*inputs, *session.get_outputs())
        )
        # ONNX Runtime checks other inputs itself, but would read b"a" as the string "b'a'".
        self._unchecked = {
            name: TensorType(kind.dtype, sequence=kind.sequence)
            for name, kind in signature.inputs.items()
            if kind.dtype == "string" or kind.sequence
        }
        self._layouts: dict[object, _Layout] = {}
        self._may_bind = not self._has_bfloat16 and self._can_bind(inputs)
        self._binds = self._may_bind and any(
            kind.shape and -1 not in kind.shape for kind in signature.outputs.values()
        )

    def run(self, inputs: Mapping[str, Any], names: tuple[str, ...], call: Call) -> dict[str, Data]:
        if self._unchecked:
            check_inputs(inputs, self._unchecked)
        if call.device and (call.device_outputs or DeviceTensor in map(type, inputs.values())):
            return self._run_on_device(inputs, names, call.device_outputs, call.device[1])
        if self._binds:
            key = [*inputs]
            for array in inputs.values():
                key.append(array.shape)
            layout = self._layouts.get(shapes := tuple(key))
            if layout is None:
                layout = self._lay_out(shapes, inputs)
            if layout and (targets := _allocate(layout, names, call)):
                return self._run_into(targets, inputs, names)
        elif self._has_bfloat16:
            return self._run_with_bfloat16(inputs, names)
        feed = inputs if type(inputs) is dict else dict(inputs)
        return dict(zip(names, self._run(names, feed)))  # noqa: B905 - a keyword costs 0.2 µs

    def _can_bind(self, inputs: list[Any]) -> bool:
        outputs = self._signature.outputs
        return (
            bool(inputs)
            and all(port.type.startswith("tensor") and "string" not in port.type for port in inputs)
            # A bound input that is also an output would come back as a view of itself.
            and not any(port.name in outputs for port in inputs)
            and not any(kind.sequence or kind.optional for kind in outputs.values())
        )

    def _lay_out(self, key: object, inputs: Mapping[str, Array]) -> _Layout:
        sizes: dict[int | str, int] = {}
        for name, array in inputs.items():
            declared = self._signature.inputs[name].shape or ()
            for axes in (declared, self._inputs[name]):
                for axis, size in zip(axes, array.shape, strict=False):
                    # Real models give one name to axes of different sizes.
                    if isinstance(axis, str) and sizes.setdefault(axis, size) != size:
                        sizes[axis] = -1
        layout: _Layout = {}
        for name, kind in self._signature.outputs.items():
            if kind.shape and kind.dtype in ITEM_SIZES:
                shape = tuple(sizes.get(a, -1) if isinstance(a, str) else a for a in kind.shape)
                if min(shape) > 0 and prod(shape) * ITEM_SIZES[kind.dtype] >= BIND_BYTES:
                    layout[name] = kind.dtype, shape
        if len(self._layouts) >= _REMEMBERED_SHAPES:
            self._layouts.clear()
        self._layouts[key] = layout
        return layout

    def _run_into(
        self, targets: dict[str, Array], inputs: Mapping[str, Array], names: tuple[str, ...]
    ) -> dict[str, Data]:
        try:
            return self._run_bound(targets, inputs, names)
        except Exception:
            # If this fails too, the request is at fault. If not, the declared shape was wrong.
            outputs = dict(zip(names, self._run(names, dict(inputs)), strict=True))
            self._binds = False
            return outputs

    def _run_bound(
        self, targets: dict[str, Array], inputs: Mapping[str, Array], names: tuple[str, ...]
    ) -> dict[str, Data]:
        binding = self._session.io_binding()
        for name, array in inputs.items():
            binding.bind_cpu_input(name, np.asarray(array, order="C"))
        for name in names:
            if (target := targets.get(name)) is None:
                binding.bind_output(name)
            else:
                binding.bind_output(name, "cpu", 0, target.dtype, target.shape, target.ctypes.data)
        self._session.run_with_iobinding(binding)
        binding.synchronize_outputs()
        outputs: dict[str, Data] = {}
        for name, value in zip(names, binding.get_outputs(), strict=True):
            target = targets.get(name)
            written = target is not None and value.data_ptr() == target.ctypes.data
            outputs[name] = target if written and target is not None else value.numpy()
        return outputs

    def _run_on_device(
        self, inputs: Mapping[str, Any], names: tuple[str, ...], staying: tuple[str, ...], gpu: int
    ) -> dict[str, Any]:
        feed = {name: as_input(data) for name, data in inputs.items()}
        if self._has_bfloat16:
            return self._run_with_bfloat16(feed, names)
        types = self._signature.outputs
        staying = tuple(name for name in staying if types[name].dtype in DLPACK_DTYPES)
        if not (staying and self._may_bind):
            return dict(zip(names, self._run(names, feed), strict=True))
        binding = self._session.io_binding()
        for name, data in feed.items():
            if isinstance(data, np.ndarray):
                binding.bind_cpu_input(name, np.asarray(data, order="C"))
            else:
                binding.bind_ortvalue_input(name, data)
        for name in names:
            binding.bind_output(name, *(("cuda", gpu) if name in staying else ("cpu", 0)))
        binding.synchronize_inputs()
        self._session.run_with_iobinding(binding)
        binding.synchronize_outputs()
        # The outputs keep the binding alive, and it would keep the inputs.
        binding.clear_binding_inputs()
        values = zip(names, binding.get_outputs(), strict=True)
        return {name: DeviceValue(v) if name in staying else v.numpy() for name, v in values}

    def _run_with_bfloat16(
        self, inputs: Mapping[str, Any], names: tuple[str, ...]
    ) -> dict[str, Data]:
        """Passes bfloat16 as raw bits, since ONNX Runtime cannot convert it from or to NumPy."""
        outputs = self._signature.outputs
        if not any(name in outputs and outputs[name].dtype == "bfloat16" for name in names):
            feed = {
                name: _to_value(data) if getattr(data, "dtype", None) == _BFLOAT16 else data
                for name, data in inputs.items()
            }
            return dict(zip(names, self._run(names, feed), strict=True))
        feed = {name: _to_value(array) for name, array in inputs.items()}
        values = self._session.run_with_ort_values(names, feed)
        return {name: _from_value(value) for name, value in zip(names, values, strict=True)}


def check_inputs(inputs: Mapping[str, Data], ports: Mapping[str, TensorType]) -> None:
    for name, kind in ports.items():
        if name in inputs:
            conform_input(inputs[name], kind, name)


def _allocate(layout: _Layout, names: tuple[str, ...], call: Call) -> dict[str, Array]:
    targets = {}
    for name in names:
        if name in layout and (target := call.allocate(name, *layout[name])) is not None:
            targets[name] = target
    return targets


def _to_value(array: Any) -> Any:
    if isinstance(array, values := library().OrtValue):
        return array
    array = np.asarray(array, order="C")
    if array.dtype == _BFLOAT16:
        return values.ortvalue_from_numpy_with_onnx_type(array.view(np.uint16), _ONNX_BFLOAT16)
    return values.ortvalue_from_numpy(array)


def _from_value(value: Any) -> Any:
    """A copy, since the value may be a view of an input."""
    if not value.has_value():
        return None
    if value.element_type() != _ONNX_BFLOAT16:
        return value.numpy().copy()
    array = np.empty(value.shape(), _BFLOAT16)
    if array.size:
        ctypes.memmove(array.ctypes.data, value.data_ptr(), array.nbytes)
    return array
