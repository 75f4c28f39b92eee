"""Passes: small functions from plan to plan."""
