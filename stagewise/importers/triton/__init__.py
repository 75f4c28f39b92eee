"""Imports a Triton ensemble. Its files name `steps` and `edges`, so the names in those are kept."""
