"""The strides that eager gives a new tensor. They decide which later views exist, and what aliases what.

Meta kernels would answer too, but they cost half a second of imports, and some disagree with the CPU's.
"""

from collections.abc import Sequence
from functools import lru_cache

import torch

from regiontensor.algebra.nest import CACHE_SIZE
from regiontensor.regions.layout import Layout, Shape, broadcast, in_order, is_dense, row_major

_CHANNELS_LAST = {4: (1, 3, 2, 0), 5: (1, 4, 3, 2, 0)}


def broadcast_shape(shapes: Sequence[Shape]) -> Shape:
    sizes = [1] * max(map(len, shapes))
    for shape in shapes:
        for dimension, size in enumerate(shape, len(sizes) - len(shape)):
            if sizes[dimension] == 1:
                sizes[dimension] = size
            elif size not in (1, sizes[dimension]):
                raise RuntimeError(
                    f"The size of tensor a ({sizes[dimension]}) must match the size of tensor b ({size}) "
                    f"at non-singleton dimension {dimension}"
                )
    return torch.Size(sizes)


def iterated(operands: Sequence[Layout], dtype: torch.dtype) -> Layout:
    """The result of an elementwise kernel: its dimensions lie in the order of its operands'."""
    shape = broadcast_shape([operand.shape for operand in operands])
    if all(operand.shape == shape for operand in operands):
        for order in [tuple(reversed(range(len(shape))))] + [_CHANNELS_LAST[4]] * (len(shape) == 4):
            if all(_lies_in(operand, order) for operand in operands):
                return in_order(shape, dtype, order)
        if all(is_dense(operand) and operand.strides == operands[0].strides for operand in operands):
            return Layout(shape, operands[0].strides, 0, dtype)
    return in_order(shape, dtype, _order(shape, [broadcast(operand, shape).strides for operand in operands]))


@lru_cache(CACHE_SIZE)
def copied(layout: Layout, dtype: torch.dtype, memory_format: torch.memory_format | None = None) -> Layout:
    """The result of `clone`, or of `to`."""
    shape = layout.shape
    if memory_format == torch.contiguous_format:
        return row_major(shape, dtype)
    if memory_format in (torch.channels_last, torch.channels_last_3d):
        return Layout(shape, torch.empty(shape, device="meta", memory_format=memory_format).stride(), 0, dtype)
    if is_dense(layout):
        return Layout(shape, layout.strides, 0, dtype)
    return in_order(shape, dtype, _order(shape, [layout.strides]))


def like_all(operands: Sequence[Layout], shape: Shape, dtype: torch.dtype) -> Layout:
    """The result of `cat`: channels last if all operands look so."""
    if len(shape) in _CHANNELS_LAST and all(map(_suggests_channels_last, operands)):
        return in_order(shape, dtype, _CHANNELS_LAST[len(shape)])
    return row_major(shape, dtype)


def _lies_in(layout: Layout, order: Sequence[int]) -> bool:
    expected = in_order(layout.shape, layout.dtype, order).strides
    return 0 in layout.shape or all(size == 1 or a == b for size, a, b in zip(layout.shape, layout.strides, expected))


def _order(shape: Shape, operands: Sequence[Shape]) -> list[int]:
    """Dimensions, innermost first. The comparison is not transitive, so the way of sorting is part of the rule."""

    def is_outside(first: int, second: int) -> bool | None:
        for strides in operands:
            if strides[first] and strides[second]:
                if strides[first] != strides[second]:
                    return strides[first] > strides[second]
                if shape[first] > shape[second]:
                    return True
        return None

    order = list(reversed(range(len(shape))))
    for start in range(1, len(order)):
        moving = start
        for other in reversed(range(start)):
            outside = is_outside(order[other], order[moving])
            if outside:
                order[other], order[moving], moving = order[moving], order[other], other
            elif outside is not None:
                break
    return order


def _suggests_channels_last(layout: Layout) -> bool:
    shape, strides = layout.shape, layout.strides
    if len(shape) not in _CHANNELS_LAST or 0 in shape or not strides[1]:
        return False
    least = 0
    for dimension in _CHANNELS_LAST[len(shape)]:
        if strides[dimension] < least or (dimension == 0 and least == strides[1]):
            return False
        least = strides[dimension] * shape[dimension]
    return True
