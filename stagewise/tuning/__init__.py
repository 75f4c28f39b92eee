"""Measures running pipelines, for `stagewise bench` and `stagewise tune`."""
