"""Casting a checkpoint, and keeping what its config says of dtypes true."""

from collections import Counter
from collections.abc import Iterable, Mapping
from functools import partial
from math import prod
from typing import Any

import torch

from regiontensor.cli.quantisation import sections
from regiontensor.cli.tables import dtype_name
from regiontensor.errors import CheckpointError
from regiontensor.regions.blocks import then
from regiontensor.regions.layout import row_major
from regiontensor.regions.operations import Operation
from regiontensor.regions.values import dense
from regiontensor.trace.tensor import new
from regiontensor.trace.values import value_of

PLAIN = {dtype_name(dtype): dtype for dtype in (torch.float64, torch.float32, torch.bfloat16, torch.float16)}


class Overflow(CheckpointError, RuntimeError):
    """As a `RuntimeError`, it keeps a lookup table from being made of values that the tensor may not hold."""


def cast(name: str, tensor: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
    """`tensor.to(dtype)`, which fails when it is read if a finite value becomes infinite."""
    if torch.finfo(tensor.dtype).max <= torch.finfo(dtype).max:
        return tensor.to(dtype)
    value = value_of(tensor, name)
    check = Operation("check", partial(_check_range, name, dtype), value.dtype)
    return new(dense(row_major(value.shape, value.dtype), then(value.blocks, check)).to(dtype))


def _check_range(name: str, dtype: torch.dtype, tile: torch.Tensor) -> torch.Tensor:
    limit = torch.finfo(dtype).max
    lowest, highest = torch.aminmax(tile.permute(sorted(range(tile.ndim), key=tile.stride, reverse=True)))
    if not -limit <= lowest.item() <= highest.item() <= limit:  # a NaN hides the others, so it ends up here too
        if len(lost := tile[tile.isfinite() & tile.to(dtype).isinf()]):
            raise Overflow(
                f"--dtype {dtype_name(dtype)} would turn {lost[0].item():g} in {name!r} into infinity. "
                "Choose a dtype with a wider range, or cast in a function of your own."
            )
    return tile


def wider_than_the_bulk(tensors: Mapping[str, torch.Tensor]) -> list[str]:
    """Those that were given more bits than most weights, as routers and norms are when rounding changes the model."""
    sizes = _sizes(tensors.values())
    floats = [dtype for dtype in sizes if dtype.is_floating_point]
    # Beside FP8 weights, 16 bits are the rule for all else.
    width = max(2, max(floats, key=lambda dtype: (sizes[dtype], dtype.itemsize), default=torch.float64).itemsize)
    return [name for name, tensor in tensors.items() if tensor.dtype in floats and tensor.dtype.itemsize > width]


def main_dtype(tensors: Mapping[str, torch.Tensor]) -> str | None:
    """Of the dtypes that a config can name, the one with the most elements."""
    sizes = _sizes(tensors.values())
    plain = [dtype for dtype in sizes if dtype in PLAIN.values()]
    return dtype_name(max(plain, key=sizes.__getitem__)) if plain else None


def _sizes(tensors: Iterable[torch.Tensor]) -> Counter[torch.dtype]:
    sizes: Counter[torch.dtype] = Counter()
    for (shape, dtype), count in Counter([(tensor.shape, tensor.dtype) for tensor in tensors]).items():
        sizes[dtype] += prod(shape) * count
    return sizes


def set_dtype(config: dict[str, Any], dtype: str) -> None:
    """Wherever the config or one of its sub-configs names the dtype of the weights."""
    for section in sections(config):
        section.update({key: dtype for key in ("dtype", "torch_dtype") if str(section.get(key)) in PLAIN})
