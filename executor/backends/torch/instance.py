"""Runs a loaded torch model."""

from collections.abc import Mapping
from typing import Any

import ml_dtypes
import numpy as np
import torch

from ....scheduler.signature import Signature
from ...tensors.arrays import Array, Data, conform
from ...tensors.device import DeviceTensor
from ..base import Call, Instance, Resources
from ..models import checked_inputs
from .ports import Forward


class TorchInstance(Instance):
    """A loaded torch model. It does not give up its outputs, which may be its own buffers."""

    def __init__(self, forward: Forward, signature: Signature, resources: Resources) -> None:
        self._forward = forward
        self._signature = signature
        self._resources = resources

    def run(self, inputs: Mapping[str, Data], call: Call) -> Mapping[str, Any]:
        # This and the gradient mode belong to the calling thread.
        if torch.get_num_threads() != self._resources.threads:
            torch.set_num_threads(self._resources.threads)
        ports, device = self._signature.outputs, self._resources.device
        checked = checked_inputs(inputs, self._signature.inputs)
        with torch.inference_mode():
            results = self._forward(
                [_to_torch(checked.get(name), device) for name in self._signature.inputs]
            )
        return {
            name: results[name]
            if name in call.device_outputs and isinstance(results[name], torch.Tensor)
            else conform(results[name], ports[name], f"output {name!r}")
            for name in call.outputs
            if results.get(name) is not None
        }

    def close(self) -> None:
        vars(self).pop("_forward", None)


def _to_torch(data: Data | DeviceTensor | None, device: str) -> Any:
    if isinstance(data, DeviceTensor):
        return torch.from_dlpack(data).clone()
    if isinstance(data, list):
        return [_to_torch(item, device) for item in data]
    if data is None or data.dtype.hasobject:
        return data
    # Copied, since a model may write to its input, and torch ignores NumPy's read-only flag.
    array: Array = data.copy()
    if array.dtype == ml_dtypes.bfloat16:
        return torch.from_numpy(array.view(np.int16)).view(torch.bfloat16).to(device)
    return torch.from_numpy(array).to(device)
