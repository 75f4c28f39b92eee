"""The Open Inference Protocol, as its gRPC and REST forms share it."""
