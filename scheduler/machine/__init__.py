"""The request state machine."""
