"""Drivers carry out the state machine's commands."""
