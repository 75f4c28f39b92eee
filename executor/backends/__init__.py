"""Module kinds."""
