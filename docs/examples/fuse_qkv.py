"""Fuse the query, key and value projections of each attention layer, one after the other.

    regiontensor convert SRC DST --with fuse_qkv.py:convert

`{q,k,v}_proj.weight` become `qkv_proj.weight`, and their biases `qkv_proj.bias`. Cross-attention stays as it is,
since its queries have another input than its keys and values.
"""

import re

import torch

import regiontensor as rt

PROJECTION = re.compile(r"(.*\.|)([qkv])_proj\.(.+)")
CROSS_ATTENTION = re.compile(r"\b(encoder|cross)_?(attn|attention)\b")


def convert(tensors):
    converted, layers = {}, {}
    for name, tensor in tensors.items():
        if not (match := PROJECTION.fullmatch(name)) or CROSS_ATTENTION.search(name):
            converted[name] = tensor
        elif match[3] in ("weight", "bias"):
            layers.setdefault(match[1], {})[match[2], match[3]] = tensor
        else:
            raise rt.CheckpointError(f"Cannot fuse {name}: it is no plain weight or bias. Dequantise it first.")
    if not layers:
        raise rt.CheckpointError("Found nothing to fuse: no self-attention has a `q_proj`.")

    for prefix, parts in layers.items():
        weights = {role: parts.get((role, "weight")) for role in "qkv"}
        if any(weight is None or weight.shape[1:] != weights["q"].shape[1:] for weight in weights.values()):
            raise rt.CheckpointError(f"Cannot fuse {prefix}q_proj: it needs a k_proj and a v_proj of the same input.")
        converted[f"{prefix}qkv_proj.weight"] = torch.cat(list(weights.values()))
        if biases := {role: bias for (role, kind), bias in parts.items() if kind == "bias"}:
            # Some models, such as Whisper, leave out one bias, which is the same as one of zeros.
            dtype = next(iter(biases.values())).dtype
            converted[f"{prefix}qkv_proj.bias"] = torch.cat(
                [biases.get(role, torch.zeros(len(weight), dtype=dtype)) for role, weight in weights.items()]
            )
    return converted
