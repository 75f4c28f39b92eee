"""Runs the model that `stagewise tune` chose, as a peer's step: the same graph and engine."""

import json
import sys
from collections.abc import Callable
from pathlib import Path

from .workload import Array

GRAPH, PROPERTIES, PACKAGES = "converted.onnx", "properties.json", "packages"


def open_with_openvino(folder: Path, threads: int) -> Callable[[dict[str, Array]], Array]:
    # Keeps OpenVINO from sending telemetry.
    sys.modules["openvino_telemetry"] = None
    sys.path.append(str(folder / PACKAGES))
    import openvino

    properties = json.loads((folder / PROPERTIES).read_text())
    properties["INFERENCE_NUM_THREADS"] = str(threads)
    compiled = openvino.Core().compile_model(folder / GRAPH, "CPU", properties)
    request = compiled.create_infer_request()
    return lambda feeds: request.infer(feeds, share_inputs=True)[0]
