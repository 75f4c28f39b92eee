"""The HTTP front: inference as plain JSON, and under well-known protocols."""
