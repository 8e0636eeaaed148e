"""SmolLM2, or another Llama, for fused kernels: rotary pairs side by side, QKV fused by group, gate and up fused.

    regiontensor convert hf://HuggingFaceTB/SmolLM2-135M-Instruct DST --with smollm2.py:convert

A group is one key-value head and the query heads that share it, so a tensor-parallel rank holds whole groups.
"""

import torch

import regiontensor as rt


def convert(tensors, config):
    if config.get("model_type") != "llama" or config.get("quantization_config"):
        raise rt.CheckpointError("config.json is not that of an unquantised Llama.")
    heads = config["num_attention_heads"]
    groups = config.get("num_key_value_heads") or heads
    converted = dict(tensors)

    def take(*names):
        if missing := [name for name in names if name not in converted]:
            raise rt.CheckpointError(f"{missing[0]} is missing. Is this checkpoint converted already?")
        return [converted.pop(name) for name in names]

    for layer in range(config["num_hidden_layers"]):
        attention, mlp = f"model.layers.{layer}.self_attn", f"model.layers.{layer}.mlp"
        for kind in "weight", "bias":
            if kind == "weight" or f"{attention}.q_proj.bias" in converted:
                q, k, v = take(*(f"{attention}.{role}_proj.{kind}" for role in "qkv"))
                parts = [interleave_rotary(q, heads), interleave_rotary(k, groups), v]
                fused = torch.cat([part.unflatten(0, (groups, -1)) for part in parts], dim=1)
                converted[f"{attention}.qkv_proj.{kind}"] = fused.flatten(0, 1)
            if kind == "weight" or f"{mlp}.gate_proj.bias" in converted:
                gate, up = take(f"{mlp}.gate_proj.{kind}", f"{mlp}.up_proj.{kind}")
                converted[f"{mlp}.gate_up_proj.{kind}"] = torch.cat([gate, up])
    return converted


def interleave_rotary(tensor, heads):
    """Transformers rotates row `i` of a head with row `i + half`, and Meta's order has the two side by side."""
    return tensor.unflatten(0, (heads, 2, -1)).transpose(1, 2).flatten(0, 2)
