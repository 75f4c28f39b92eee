"""Runs a step that takes or gives device tensors, and copies to the host those that must go there.

Device tensors last no longer than their task, so a retry starts again from inputs on the host.
"""

from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from ...scheduler.errors import InputError
from ...scheduler.graph import takes_from
from ...scheduler.machine.messages import Report
from ...scheduler.signature import JSON
from ..backends.devices import synchronize
from ..tensors.arrays import conform, is_numeric_array
from ..tensors.device import DeviceTensor, is_on_a_device
from .program import Instruction, Result


class DeviceCells:
    """One task's device tensors, by cell. Their copies on the host are in the ordinary cells."""

    def __init__(self, report: Report) -> None:
        self._tensors: dict[int, DeviceTensor] = {}
        self._count_copy = _counter(report)
        # What the running step reads.
        self._lent: list[DeviceTensor] = []

    def inputs_of(self, instruction: Instruction) -> dict[str, DeviceTensor]:
        inputs = {
            port: tensor
            for port, cell in instruction.device_reads
            if (tensor := self._tensors.get(cell)) and takes_from(instruction.device, tensor.device)
        }
        self._lent = list(inputs.values())
        if inputs and not instruction.step.is_model:
            # A write to a device's memory cannot be seen cheaply, so it is made harmless.
            inputs = {port: tensor.copy() for port, tensor in inputs.items()}
            self._lent += inputs.values()
            _wait_for(self._lent)
        return inputs

    def take_results(
        self, wanted: tuple[Result, ...], instruction: Instruction, results: Mapping[str, Any]
    ) -> tuple[tuple[Result, ...], dict[str, Any]]:
        """Keeps the results that are read on a device. Returns those for the host, as arrays."""
        on_host: dict[str, Any] = {}
        made: dict[Result, DeviceTensor] = {}
        for result in wanted:
            data = results.get(result.port)
            if instruction.device and is_on_a_device(data):
                made[result] = self._checked(data, result)
            elif instruction.device and result.type.dtype != JSON:
                on_host[result.port] = self._on_host(data, instruction.step.is_model)
            else:
                on_host[result.port] = data
        # Libraries queue work on streams of their own, and reuse memory as soon as it is freed.
        _wait_for([*self._lent, *made.values()])
        for result, tensor in made.items():
            stays = [tensor.is_contiguous and takes_from(r, tensor.device) for r in result.readers]
            if any(stays):
                self._tensors[result.cell] = tensor
            if not all(stays):
                on_host[result.port] = np.asarray(tensor)
        self._lent = []
        for cell in instruction.frees:
            self._tensors.pop(cell, None)
        return tuple(result for result in wanted if result.port in on_host), on_host

    def _checked(self, data: Any, result: Result) -> DeviceTensor:
        try:
            tensor = DeviceTensor(data, self._count_copy)
        except InputError as error:
            raise InputError(f"{result.label}: {error}") from None
        if not result.is_trusted:
            conform(tensor.outline(), result.type, result.label)
        return tensor

    def _on_host(self, data: Any, is_from_a_model: bool) -> Any:
        if isinstance(data, list | tuple) and any(hasattr(item, "__dlpack__") for item in data):
            return [self._on_host(item, is_from_a_model) for item in data]
        if is_on_a_device(data):
            tensor = DeviceTensor(data, self._count_copy)
            _wait_for([tensor])
            return np.asarray(tensor)
        if is_from_a_model and is_numeric_array(data):
            self._count_copy(data.nbytes)  # Its runtime has made the copy.
        return data


def _counter(report: Report) -> Callable[[int], None]:
    """Not a method, since a cycle through the tensors would keep their memory after a failure."""

    def count(size: int) -> None:
        report.device_to_host_copies += 1
        report.device_to_host_bytes += size

    return count


def _wait_for(tensors: list[DeviceTensor]) -> None:
    for device in {tensor.device for tensor in tensors}:
        synchronize(device)
