"""The read-only HTTP port: health probes, metrics and the status page."""
