"""Casting a checkpoint, and keeping what its config says of dtypes and quantisation true."""

import re
from collections import Counter
from collections.abc import Iterator, Mapping
from math import prod
from typing import Any

import torch

from regiontensor.cli.failures import UsageError
from regiontensor.cli.tables import dtype_name

_PLAIN = {dtype_name(dtype): dtype for dtype in (torch.bfloat16, torch.float16, torch.float32, torch.float64)}
_NEVER_PACKED = (*_PLAIN.values(), torch.int64, torch.bool)
# As integers, these are quantised weights. Bitsandbytes can pack its own into floats, and then only its state tells.
_WEIGHT = re.compile(r"(^|[._])(q?weight|blocks|proj|qzeros|weight_packed|W_q|[_q]data|codes|trellis|quant_state\..+)$")
_QUANTISATION = ("quantization_config", "compression_config")


def cast(tensors: Mapping[str, torch.Tensor], dtype: str, config: dict[str, Any]) -> dict[str, torch.Tensor]:
    """Quantised weights mean nothing without their scales, and scales that are cast no longer fit them."""
    causes = [f"{name!r} is {dtype_name(tensors[name].dtype)}" for name in quantised(tensors)]
    causes += [f"config.json has a {key}" for part in _sections(config) for key in _QUANTISATION if part.get(key)]
    if causes:
        raise UsageError(
            f"--dtype cannot cast quantised weights: {causes[0]}. Dequantise them with --with, or leave --dtype out."
        )
    return {name: t.to(_PLAIN[dtype]) if t.dtype.is_floating_point else t for name, t in tensors.items()}


def main_dtype(tensors: Mapping[str, torch.Tensor]) -> str | None:
    """Of the dtypes that a config can name, the one with the most elements."""
    sizes: Counter[torch.dtype] = Counter()
    for (shape, dtype), count in Counter([(tensor.shape, tensor.dtype) for tensor in tensors.values()]).items():
        if dtype in _PLAIN.values():
            sizes[dtype] += prod(shape) * count
    return dtype_name(max(sizes, key=sizes.__getitem__)) if sizes else None


def quantised(tensors: Mapping[str, torch.Tensor]) -> list[str]:
    return [name for name, tensor in tensors.items() if _is_quantised(name, tensor.dtype)]


def are_plain(tensors: Mapping[str, torch.Tensor]) -> bool:
    """Whether no weight can be quantised, under whatever name, and none still waits for its scale."""
    return all(tensor.dtype in _NEVER_PACKED and "weight_scale" not in name for name, tensor in tensors.items())


def set_dtype(config: dict[str, Any], dtype: str) -> None:
    """Wherever the config or one of its sub-configs names the dtype of the weights."""
    for section in _sections(config):
        section.update({key: dtype for key in ("dtype", "torch_dtype") if str(section.get(key)) in _PLAIN})


def drop_quantisation(config: dict[str, Any]) -> None:
    for section in _sections(config):
        for key in _QUANTISATION:
            section.pop(key, None)


def _sections(config: dict[str, Any]) -> Iterator[dict[str, Any]]:
    yield config
    for key, value in config.items():
        if isinstance(value, dict) and key not in _QUANTISATION:
            yield from _sections(value)


def _is_quantised(name: str, dtype: torch.dtype) -> bool:
    if dtype.is_floating_point:
        return dtype.itemsize == 1
    return not dtype.is_complex and bool(_WEIGHT.search(name))
