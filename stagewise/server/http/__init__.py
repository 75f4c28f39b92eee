"""What both HTTP ports have: the listener, health probes, metrics and the status page."""
