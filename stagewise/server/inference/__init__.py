"""The Open Inference Protocol, served from the same catalog as the native service."""
