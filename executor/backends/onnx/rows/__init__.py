"""Proves that a model keeps the rows of a batch apart, by following them through its graph."""
