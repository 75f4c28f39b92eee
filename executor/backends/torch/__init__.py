"""The `torch` kind."""
