"""Casting a checkpoint, and keeping what its config says of dtypes true."""

import re
from collections import Counter
from collections.abc import Collection, Iterator, Mapping
from contextlib import contextmanager
from functools import cache, partial
from typing import Any

import torch

from regiontensor.cli.listings import dtype_name
from regiontensor.cli.pieces import pieces
from regiontensor.cli.quantisation import sections
from regiontensor.errors import CheckpointError
from regiontensor.regions.blocks import then
from regiontensor.regions.layout import row_major
from regiontensor.regions.operations import Kind, Operation
from regiontensor.regions.values import dense
from regiontensor.trace.tensor import new
from regiontensor.trace.wrapping import value_of

PLAIN = {dtype_name(dtype): dtype for dtype in (torch.float64, torch.float32, torch.bfloat16, torch.float16)}
_OPTIMIZER_STATE = re.compile(r"(^|\.)(optim\w*|exp_avg\w*|momentum_buffer)(\.|$)")


class Overflow(CheckpointError, RuntimeError):
    """As a `RuntimeError`, it keeps a lookup table from being made of values that the tensor may not hold."""

    def __str__(self) -> str:
        lost, dtype, tensor = self.args
        return (
            f"--dtype {dtype_name(dtype)} would turn {lost:g} in {tensor} into infinity. "
            "Choose a dtype with a wider range, or cast in a function of your own."
        )


def narrows(old: torch.dtype, new: torch.dtype) -> bool:
    return torch.finfo(old).max > torch.finfo(new).max


def checked_cast(tensor: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
    """`tensor.to(dtype)`, which raises `Overflow` as it is read if a finite value becomes infinite."""
    value = value_of(tensor)
    return new(dense(row_major(value.shape, value.dtype), then(value.blocks, _check(value.dtype, dtype))).to(dtype))


@contextmanager
def naming_overflow(uncast: Mapping[str, torch.Tensor]) -> Iterator[None]:
    """All tensors share one check, which is much faster for many small ones. So a failure must look for its name."""
    try:
        yield
    except Overflow as error:
        lost, dtype, _ = error.args
        for name, piece in pieces(uncast, sorted(uncast, key=lambda name: uncast[name].shape.numel())):
            if (piece.double() == lost).any():
                raise Overflow(lost, dtype, repr(name)) from None
        raise


@cache
def _check(old: torch.dtype, new: torch.dtype) -> Operation:
    return Operation("check", partial(_check_range, new, torch.finfo(new).max), old, Kind.CHECK)


def _check_range(dtype: torch.dtype, limit: float, tile: torch.Tensor) -> torch.Tensor:
    in_order = tile.permute(sorted(range(tile.ndim), key=tile.stride, reverse=True)) if tile.ndim > 1 else tile
    lowest, highest = torch.aminmax(in_order)
    if not -limit <= lowest.item() <= highest.item() <= limit:  # a NaN hides the others, so it ends up here too
        if len(lost := tile[tile.isfinite() & tile.to(dtype).isinf()]):
            raise Overflow(lost[0].item(), dtype, "a tensor")
    return tile


def wider_than_the_bulk(kinds: Mapping[str, tuple[int, torch.dtype]], codes: Collection[str] = ()) -> list[str]:
    """Those that were given more bits than most weights, as routers and norms are when rounding changes the model.

    `kinds` has the elements and dtype of each tensor. Beside quantised `codes`, 16 bits are the rule for all else.
    """
    sizes: Counter[int] = Counter()
    for name, (size, dtype) in kinds.items():
        if name in codes:
            sizes[2] += size * dtype.itemsize
        elif dtype.is_floating_point and not _OPTIMIZER_STATE.search(name):
            sizes[dtype.itemsize] += size
    bulk = max(sizes, key=lambda width: (sizes[width], width), default=8)
    return [name for name, (_, dtype) in kinds.items() if dtype.is_floating_point and dtype.itemsize > bulk]


def kinds_of(tensors: Mapping[str, torch.Tensor]) -> dict[str, tuple[int, torch.dtype]]:
    return {name: (tensor.shape.numel(), tensor.dtype) for name, tensor in tensors.items()}


def main_dtype(tensors: Mapping[str, torch.Tensor]) -> str | None:
    """Of the dtypes that a config can name, the one with the most elements."""
    sizes: Counter[torch.dtype] = Counter()
    for (size, dtype), count in Counter(kinds_of(tensors).values()).items():
        if dtype in PLAIN.values():
            sizes[dtype] += size * count
    return dtype_name(max(sizes, key=sizes.__getitem__)) if sizes else None


def set_dtype(config: dict[str, Any], dtype: str) -> None:
    """Wherever the config or one of its sub-configs names the dtype of the weights."""
    for section in sections(config):
        section.update({key: dtype for key in ("dtype", "torch_dtype") if str(section.get(key)) in PLAIN})
