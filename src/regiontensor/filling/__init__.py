"""Load tensors into a module or a state dict that exists already."""

from regiontensor.filling.targets import load_into

__all__ = ["load_into"]
