"""Casting a checkpoint, and keeping the dtype in its config true."""

import re
from collections import Counter
from collections.abc import Mapping
from math import prod
from typing import Any

import torch

from regiontensor.cli.failures import UsageError
from regiontensor.cli.tables import dtype_name

_PLAIN = {dtype_name(dtype): dtype for dtype in (torch.bfloat16, torch.float16, torch.float32, torch.float64)}
_QUANTISED = re.compile(r"(^|\.)(qweight|qzeros|weight_packed|W_q)$")
_WEIGHT = re.compile(r"(^|[._])(weight|blocks|proj)$")


def cast(tensors: Mapping[str, torch.Tensor], dtype: str, config: Mapping[str, Any]) -> dict[str, torch.Tensor]:
    """Quantised weights mean nothing without their scales, and scales that are cast no longer fit them."""
    causes = (
        f"{name!r} is {dtype_name(tensor.dtype)}" for name, tensor in tensors.items() if _is_quantised(name, tensor)
    )
    if cause := next(causes, "config.json has a quantization_config" if config.get("quantization_config") else None):
        raise UsageError(
            f"--dtype cannot cast quantised weights: {cause}. Dequantise them with --with, or leave --dtype out."
        )
    return {name: t.to(_PLAIN[dtype]) if t.dtype.is_floating_point else t for name, t in tensors.items()}


def main_dtype(tensors: Mapping[str, torch.Tensor]) -> str | None:
    """Of the dtypes that a config can name, the one with the most elements."""
    sizes: Counter[torch.dtype] = Counter()
    for (shape, dtype), count in Counter([(tensor.shape, tensor.dtype) for tensor in tensors.values()]).items():
        if dtype in _PLAIN.values():
            sizes[dtype] += prod(shape) * count
    return dtype_name(max(sizes, key=sizes.__getitem__)) if sizes else None


def set_dtype(config: dict[str, Any], dtype: str) -> None:
    """Wherever the config or one of its sub-configs names the dtype of the weights."""
    for key, value in config.items():
        if key in ("dtype", "torch_dtype") and isinstance(value, str) and value in _PLAIN:
            config[key] = dtype
        elif isinstance(value, dict) and key != "quantization_config":
            set_dtype(value, dtype)


def _is_quantised(name: str, tensor: torch.Tensor) -> bool:
    if tensor.dtype.is_floating_point:
        return tensor.dtype.itemsize == 1
    return not tensor.dtype.is_complex and bool(_QUANTISED.search(name) or _WEIGHT.search(name))
