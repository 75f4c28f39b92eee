"""Cuts one ONNX model into a pipeline."""
