"""The `onnx` module kind."""
