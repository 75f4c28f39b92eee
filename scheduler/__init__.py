"""Decides. Nothing here touches a file, clock, thread, socket or model runtime."""
