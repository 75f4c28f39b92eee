"""The checks that chaos.py runs. Each prints its figures, and returns its faults."""
