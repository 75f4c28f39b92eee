"""`stagewise split`: cuts one ONNX model into a pipeline of balanced parts."""
