"""Measures and fuses modules for the planner, in a short-lived process: the probe."""
