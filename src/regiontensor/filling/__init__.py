"""Load tensors into a module or a state dict that exists already."""
