"""Writes pipeline files from other systems' configurations."""
