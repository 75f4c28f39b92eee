"""The programs that are measured. Each runs as `python -m peers.NAME` in its own environment."""
