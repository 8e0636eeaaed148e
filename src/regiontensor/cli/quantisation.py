"""Telling quantised weights from plain ones, and keeping what a config says of them true."""

import re
from collections.abc import Collection, Iterator, Mapping
from typing import Any

import torch

from regiontensor.cli.failures import UsageError
from regiontensor.cli.listings import dtype_name

QUANTISATION_FILES = ("hf_quant_config.json", "quant_config.json", "quantization_config.json", "quantize_config.json")
"""A loader that finds one of these takes the weights for quantised."""

_NEVER_PACKED = (torch.bfloat16, torch.float16, torch.float32, torch.float64, torch.int64, torch.bool)
# As integers, these are quantised weights. Bitsandbytes can pack its own into floats, and then only its state tells.
_WEIGHT = re.compile(r"(^|[._])(q?weight|blocks|proj|qzeros|weight_packed|W_q|[_q]data|codes|trellis|quant_state\..+)$")
_SCALE = re.compile(r"(?P<module>.*\.|)[^.]*(scales?|scale_inv|absmax|zeros|SCB)")
_BUFFER = re.compile(r"(^|[._])(ids|index|indices|mask|bias|steps?|tracked)$")
_KEYS = ("quantization_config", "compression_config")
_MLX_SETTINGS = {"bits", "group_size", "quant_algo"}


def quantised(tensors: Mapping[str, torch.Tensor]) -> list[str]:
    """Those whose dtype and name leave no doubt."""
    return [name for name, tensor in tensors.items() if _is_quantised(name, tensor.dtype)]


def are_plain(tensors: Mapping[str, torch.Tensor], from_quantised: Collection[str]) -> bool:
    """Whether no weight is quantised, and none still waits for its scale.

    An integer tensor under any name is a weight if it was made `from_quantised` ones or has a scale beside it.
    Buffers, such as positions, are not.
    """
    scaled = {match["module"] for match in map(_SCALE.fullmatch, tensors) if match}
    integers = [name for name, each in tensors.items() if each.dtype not in _NEVER_PACKED and not _BUFFER.search(name)]
    if any(name in from_quantised or name[: name.rfind(".") + 1] in scaled for name in integers):
        return False
    return not quantised(tensors) and not any("weight_scale" in name for name in tensors)


def refuse_quantised(tensors: Mapping[str, torch.Tensor], config: dict[str, Any]) -> None:
    """Quantised weights mean nothing without their scales, and scales that are cast no longer fit them."""
    causes = [f"{name!r} is {dtype_name(tensors[name].dtype)}" for name in quantised(tensors)]
    causes += [f"config.json has a {key}" for part in sections(config) for key in _keys_in(part) if part[key]]
    if causes:
        raise UsageError(
            f"--dtype cannot cast quantised weights: {causes[0]}. Add `--with dequantize`, or leave --dtype out."
        )


def drop_quantisation(config: dict[str, Any]) -> None:
    for section in sections(config):
        for key in _keys_in(section):
            del section[key]


def sections(config: dict[str, Any]) -> Iterator[dict[str, Any]]:
    """The config and its sub-configs."""
    yield config
    for key, value in config.items():
        if isinstance(value, dict) and key not in _keys_in(config):
            yield from sections(value)


def _keys_in(section: Mapping[str, Any]) -> list[str]:
    """Other models have a `quantization` too, where it describes a layer."""
    settings = section.get("quantization")
    of_mlx = isinstance(settings, dict) and not _MLX_SETTINGS.isdisjoint(settings)
    return [key for key in _KEYS if key in section] + ["quantization"] * of_mlx


def _is_quantised(name: str, dtype: torch.dtype) -> bool:
    if dtype.is_floating_point:
        return dtype.itemsize == 1
    return not dtype.is_complex and bool(_WEIGHT.search(name))
