"""How a tensor views its storage."""

from functools import lru_cache
from typing import NamedTuple

import torch

Shape = tuple[int, ...]


class Layout(NamedTuple):
    """Torch's own description of a view. Strides and offset count elements of `dtype`."""

    shape: Shape
    strides: Shape
    offset: int
    dtype: torch.dtype
    conjugate: bool = False
    negative: bool = False


@lru_cache(maxsize=4096)
def row_major(shape: Shape, dtype: torch.dtype) -> Layout:
    """The layout of `torch.empty(shape, dtype=dtype)`."""
    strides, stride = [], 1
    for size in reversed(shape):
        strides.append(stride)
        stride *= max(size, 1)
    return Layout(torch.Size(shape), tuple(reversed(strides)), 0, dtype)
