"""One step as a model of Triton's Python backend. The model's name ends in the step's index."""

from typing import Any

import numpy as np
import triton_python_backend_utils as pb_utils

from .steps import Tensors, steps_of
from .workload import assignment


class TritonPythonModel:
    def initialize(self, args: dict[str, str]) -> None:
        self._step = steps_of(*assignment())[int(args["model_name"].removeprefix("step"))]
        self._function = self._step.build()

    def execute(self, requests: list[Any]) -> list[Any]:
        return [
            pb_utils.InferenceResponse(
                [pb_utils.Tensor(name, result[name]) for name in self._step.outputs]
            )
            for result in self._function([read(request) for request in requests])
        ]


def read(request: Any) -> Tensors:
    tensors = {tensor.name(): tensor.as_numpy() for tensor in request.inputs()}
    if "text" in tensors:
        tensors["text"] = np.array([text.decode() for text in tensors["text"].flat], object)
    return tensors
