"""OpenVINO: the `openvino` kind, and the engine of that name for ONNX models."""
