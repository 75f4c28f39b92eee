"""The `remote` kind: a model on an Open Inference Protocol server."""
