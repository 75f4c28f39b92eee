"""Reads a pipeline file into a dependency map."""
