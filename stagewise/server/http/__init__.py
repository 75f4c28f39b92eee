"""The HTTP port: probes, metrics and the status page. Nothing here changes anything."""
