"""The `python` module kind."""
