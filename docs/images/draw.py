"""Draws the pictures of the manual. Run it after a change to how tensors draw themselves."""

from pathlib import Path

import torch

from regiontensor import RegionTensor
from regiontensor.trace.picture import picture


def leaf(name, *shape):
    return RegionTensor.leaf(name, shape, torch.bfloat16)


def fuse_qkv(hidden=4096, groups=8):
    """Llama-3-8B's attention, fused by group of key-value heads."""
    parts = [leaf(f"{name}_proj.weight", rows, hidden) for name, rows in {"q": 4096, "k": 1024, "v": 1024}.items()]
    return torch.cat([part.view(groups, -1, hidden) for part in parts], dim=1).flatten(0, 1)


def blocks():
    """Two blocks: each takes every other row of the result."""
    return torch.stack([leaf("gate", 4, 6), leaf("up", 4, 6)], dim=1).flatten(0, 1)


def pictures():
    """An image does not inherit the colours of its page, so each file brings its own."""
    tensors = {"fuse-qkv.svg": fuse_qkv(), "blocks.svg": blocks()}
    colours = 'style="color:#1f2328;background:#fff;'
    return {name: picture(tensor).replace('style="', colours, 1) + "\n" for name, tensor in tensors.items()}


if __name__ == "__main__":
    for name, text in pictures().items():
        Path(__file__).with_name(name).write_text(text, encoding="utf-8")
