"""Fusing the projections of attention."""

import re

import torch

from regiontensor.errors import CheckpointError
from regiontensor.recipes.common import Tensors

PROJECTION = re.compile(r"(.*\.|)([qkv])_proj\.(.+)")
CROSS_ATTENTION = re.compile(r"\b(encoder|cross)_?(attn|attention)\b")


def fuse_qkv(tensors: Tensors) -> dict[str, torch.Tensor]:
    """Join `q_proj`, `k_proj` and `v_proj` into `qkv_proj`, one after the other, and their biases too.

    Cross-attention stays as it is, since its queries have another input than its keys and values.
    """
    converted = {}
    layers: dict[str, dict[tuple[str, str], torch.Tensor]] = {}
    for name, tensor in tensors.items():
        if not (match := PROJECTION.fullmatch(name)) or CROSS_ATTENTION.search(name):
            converted[name] = tensor
        elif match[3] in ("weight", "bias"):
            layers.setdefault(match[1], {})[match[2], match[3]] = tensor
        else:
            raise CheckpointError(f"Cannot fuse {name}: it is no plain weight or bias. Dequantise it first.")
    if not layers:
        raise CheckpointError("Found nothing to fuse: no self-attention has a `q_proj`.")

    for prefix, parts in layers.items():
        weights = {role: parts[role, "weight"] for role in "qkv" if (role, "weight") in parts}
        if len(weights) < 3 or len({weight.shape[1:] for weight in weights.values()}) > 1:
            raise CheckpointError(f"Cannot fuse {prefix}q_proj: it needs a k_proj and a v_proj of the same input.")
        converted[f"{prefix}qkv_proj.weight"] = torch.cat(list(weights.values()))
        if biases := {role: bias for (role, kind), bias in parts.items() if kind == "bias"}:
            # Some models, such as Whisper, leave out one bias, which is the same as one of zeros.
            dtype = next(iter(biases.values())).dtype
            converted[f"{prefix}qkv_proj.bias"] = torch.cat(
                [biases.get(role, torch.zeros(len(weight), dtype=dtype)) for role, weight in weights.items()]
            )
    return converted
