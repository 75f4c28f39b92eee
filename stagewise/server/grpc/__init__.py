"""The gRPC front: the native service, Open Inference, health and reflection."""
