"""Quantised checkpoints: transformers' own operations dequantise FP8 and MXFP4, and the rest are refused."""

from collections.abc import Mapping
from typing import Any

import torch
from transformers import PreTrainedConfig

from regiontensor.errors import CheckpointError
from regiontensor.trace.tensor import RegionTensor, current

_METHODS = ("fp8", "mxfp8", "mxfp4")
_SCALE_NAMES = ("weight_scale_inv", "scale", "qscale_weight")


def ask_to_dequantize(config: PreTrainedConfig, name: str) -> dict[str, Any]:
    """Make `config` ask for dequantised weights. Gives its quantisation settings, if it has any."""
    for holder in config, config.get_text_config(decoder=True):
        if settings := getattr(holder, "quantization_config", None):
            settings = dict(settings)
            if settings.get("quant_method") not in _METHODS:
                raise CheckpointError(
                    f"{name} is quantised with {settings.get('quant_method') or 'an unnamed method'}, and only "
                    f"{', '.join(_METHODS)} can be dequantised. Load it with transformers' own from_pretrained."
                )
            config.quantization_config = {**settings, "dequantize": True}
            return settings
    return {}


def spread_ragged_scales(tensors: dict[str, Any], settings: Mapping[str, Any]) -> None:
    """Give each row or column its own scale where the last block is short.

    Transformers divides a weight evenly among its scales. With 576 rows in blocks of 128 that fails, and with 192 it
    silently scales by blocks of 96.
    """
    if settings.get("quant_method") != "fp8" or not (block := settings.get("weight_block_size", (128, 128))):
        return
    for name, weight in tensors.items():
        if not (
            name.endswith(".weight") and weight.ndim > 1 and weight.dtype.is_floating_point and _is_code(weight.dtype)
        ):
            continue
        sizes = weight.shape[-2:]
        grid = tuple([-(-size // length) for size, length in zip(sizes, block)])
        for key in [name.removesuffix("weight") + suffix for suffix in _SCALE_NAMES]:
            if key in tensors and tensors[key].shape[-2:] == grid:
                for dimension, size, length in zip((-2, -1), sizes, block):
                    if size % length and size > length:
                        tensors[key] = tensors[key].repeat_interleave(length, dimension).narrow(dimension, 0, size)


def check_scaled(parameters: Mapping[str, torch.Tensor]) -> None:
    """Refuse a float parameter made of codes alone: transformers casts or keeps a weight whose scale it cannot find."""
    for name, parameter in parameters.items():
        # An FP8 embedding stays as it is stored, and scales the rows that it looks up.
        if isinstance(parameter, RegionTensor) and parameter.is_floating_point() and f"{name}_scale" not in parameters:
            for block in current(parameter).contents.blocks:
                if len(block.sources) == 1 and _is_code((source := block.sources[0]).dtype) and source.origin.named:
                    raise CheckpointError(
                        f"{source.name!r} is stored as {source.dtype}, and transformers finds no scale for it, so "
                        f"{name!r} would be unscaled. Check that config.json has its quantization_config, or "
                        "dequantise the tensors of `open_checkpoint` yourself."
                    )


def _is_code(dtype: torch.dtype) -> bool:
    return dtype.itemsize == 1 or not (dtype.is_floating_point or dtype.is_complex)
