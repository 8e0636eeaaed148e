"""How a tensor views its storage."""

from collections.abc import Iterable
from functools import lru_cache
from typing import NamedTuple

import torch

from regiontensor.algebra.nest import CACHE_SIZE, Nest, coalesce, is_ordered, strided
from regiontensor.compat import negative_view

Shape = tuple[int, ...]

CPU = torch.device("cpu")
RAW = {1: torch.uint8, 2: torch.int16, 4: torch.int32, 8: torch.int64, 16: torch.complex128}
"""For each size, a dtype that every copying kernel accepts and leaves bit for bit."""


class Layout(NamedTuple):
    """Torch's own description of a view. Strides and offset count elements of `dtype`."""

    shape: Shape
    strides: Shape
    offset: int
    dtype: torch.dtype
    conjugate: bool = False
    negative: bool = False


def layout_of(tensor: torch.Tensor) -> Layout:
    return Layout(
        tensor.shape, tensor.stride(), int(tensor.storage_offset()), tensor.dtype, tensor.is_conj(), tensor.is_neg()
    )


def with_layout(flat: torch.Tensor, layout: Layout) -> torch.Tensor:
    """The view of `flat`'s storage that `layout` describes."""
    view = flat.as_strided(layout.shape, layout.strides, layout.offset)
    view = view.conj() if layout.conjugate else view
    return negative_view(view) if layout.negative else view


def reach(layout: Layout) -> int:
    """How many elements of the storage lie from the first of the view to its last."""
    if 0 in layout.shape:
        return 0
    return 1 + sum([(size - 1) * stride for size, stride in zip(layout.shape, layout.strides)])


def in_order(shape: Shape, dtype: torch.dtype, order: Iterable[int]) -> Layout:
    """The layout without holes whose dimensions lie in `order`, innermost first."""
    strides, stride = [0] * len(shape), 1
    for dimension in order:
        strides[dimension] = stride
        stride *= max(shape[dimension], 1)
    return Layout(torch.Size(shape), tuple(strides), 0, dtype)


@lru_cache(CACHE_SIZE)
def row_major(shape: Shape, dtype: torch.dtype) -> Layout:
    """The layout of `torch.empty(shape, dtype=dtype)`."""
    return in_order(shape, dtype, reversed(range(len(shape))))


@lru_cache(CACHE_SIZE)
def footprint(layout: Layout) -> Nest:
    """The addresses of a view that is not empty."""
    return coalesce(strided(layout.shape, (layout.offset, layout.strides)))


def is_dense(layout: Layout) -> bool:
    """Whether the view takes each address of a range once."""
    return 0 in layout.shape or [loop.steps for loop in footprint(layout).loops] in ([], [(1,)])


def is_writable(layout: Layout) -> bool:
    """Whether the view is ordered, and so takes no address twice."""
    return 0 in layout.shape or is_ordered(footprint(layout))


def without_repeats(layout: Layout) -> Layout:
    """The view with each expanded dimension shrunk to one element."""
    shape = [size if stride else min(size, 1) for size, stride in zip(layout.shape, layout.strides)]
    return layout._replace(shape=torch.Size(shape))


def covering(layout: Layout) -> Layout:
    """A writable view, without flags, that has all the addresses of this one."""
    once = without_repeats(Layout(*layout[:4]))
    return once if is_writable(once) else Layout((reach(layout),), (1,), layout.offset, layout.dtype)


def broadcast(layout: Layout, shape: Shape) -> Layout:
    """The view expanded to `shape`, which it must fit."""
    if layout.shape == shape:
        return layout
    added = len(shape) - len(layout.shape)
    strides = [stride if size == full else 0 for size, stride, full in zip(layout.shape, layout.strides, shape[added:])]
    return layout._replace(shape=shape, strides=(0,) * added + tuple(strides))
