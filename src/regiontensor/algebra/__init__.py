"""Loop nests and their algebra. Nothing here knows about torch."""
