"""Checkpoint formats: from names to where their bytes lie."""
