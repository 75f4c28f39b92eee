"""Observers that turn a pipeline's records into metrics, timelines, spans and logs."""
