"""Imports a Triton ensemble. Imported pipelines name `steps`, so its names are kept."""
