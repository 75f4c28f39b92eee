"""The `remote` kind: a model on an Open Inference Protocol server."""

from .backend import RemoteBackend

__all__ = ["RemoteBackend"]
