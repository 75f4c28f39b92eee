"""Tensors in memory: checked arrays, their packed form, and the shared memory they lie in."""
