"""OpenVINO for tests. A plain `import openvino` would send telemetry."""

from pathlib import Path

from stagewise.executor.backends.openvino.runtime import core, library


def to_ir(onnx_path, path=None):
    """Converts an ONNX model, and returns the path of the .xml file."""
    path = Path(path or Path(onnx_path).with_suffix(".xml"))
    library().save_model(core().read_model(onnx_path), path, compress_to_fp16=False)
    return path
