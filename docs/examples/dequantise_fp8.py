"""Multiply FP8 weights by their scales, which may be one for each tensor, each row, or each block.

    regiontensor convert SRC DST --with dequantise_fp8.py:convert [--set dtype=float16]

The scale of `X` is `X_scale_inv` (DeepSeek, Qwen) or `X_scale` (compressed-tensors, FBGEMM). Both are factors.
"""

import re

import torch

import regiontensor as rt

FP8 = (torch.float8_e4m3fn, torch.float8_e4m3fnuz, torch.float8_e5m2, torch.float8_e5m2fnuz)
FOR_ACTIVATIONS = re.compile(r".*\.(input_scale|input_scale_ub|activation_scale)")
OTHER_SCHEMES = re.compile(
    r".*(weight_scale(_inv|_2)?|weight_packed|qweight|_zero_point|_g_idx|_blocks|pre_quant_scale)"
)


def convert(tensors, config, dtype="bfloat16"):
    if dtype not in ("bfloat16", "float16", "float32"):
        raise rt.CheckpointError(f"Cannot dequantise to {dtype}. Set dtype to bfloat16, float16 or float32.")
    sections = config, config.get("text_config") or {}
    schemes = [section.pop(key, None) for section in sections for key in ("quantization_config", "compression_config")]
    block = block_size(next(filter(None, schemes), {}))
    weights = [name for name, tensor in tensors.items() if tensor.dtype in FP8]
    if not weights:
        raise rt.CheckpointError("Found no FP8 weights to dequantise.")
    converted = {name: tensor for name, tensor in tensors.items() if not FOR_ACTIVATIONS.fullmatch(name)}
    for name in weights:
        scale = converted.pop(f"{name}_scale_inv" if f"{name}_scale_inv" in converted else f"{name}_scale", None)
        if scale is None or not scale.dtype.is_floating_point:
            raise rt.CheckpointError(f"{name} is FP8, but has no floating-point {name}_scale_inv or {name}_scale.")
        weight = tensors[name]
        converted[name] = (weight.float() * spread(name, scale.float(), weight.shape, block)).to(getattr(torch, dtype))
    if leftover := next(filter(OTHER_SCHEMES.fullmatch, converted), None):
        raise rt.CheckpointError(f"{leftover} belongs to another kind of quantisation than scaled FP8.")
    return converted


def block_size(quantisation):
    """It cannot be told from shapes: 576 rows with 5 scales are blocks of 128, not of 116."""
    if quantisation.get("transform_config"):
        raise rt.CheckpointError("These weights were rotated before they were quantised, which this does not undo.")
    groups = [group.get("weights") or {} for group in quantisation.get("config_groups", {}).values()]
    sizes = [quantisation.get("weight_block_size"), *(group.get("block_structure") for group in groups)]
    sizes = {tuple(size) for size in sizes if size}
    return sizes.pop() if len(sizes) == 1 else None


def spread(name, scale, shape, block):
    """A scale that broadcasts to `shape`. The last blocks may be cut short."""
    if scale.numel() == 1:
        return scale.reshape(())
    if block and scale.shape == (*shape[:-2], *(-(-size // step) for size, step in zip(shape[-2:], block))):
        return scale.repeat_interleave(block[0], -2).repeat_interleave(block[1], -1)[..., : shape[-2], : shape[-1]]
    if scale.shape == (*shape[:-1], 1) or (len(shape) == 2 and scale.shape == shape[:1]):
        return scale.reshape(*shape[:-1], 1)
    raise rt.CheckpointError(
        f"{name} {list(shape)} does not fit its scale {list(scale.shape)}. "
        f"The block size in the quantization_config of config.json is {block or 'missing'}."
    )
