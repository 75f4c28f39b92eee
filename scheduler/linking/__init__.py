"""Turns declared modules and bindings into a checked dependency map."""
