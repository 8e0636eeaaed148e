"""Byte ranges in and out of files. Nothing here knows about tensors."""
