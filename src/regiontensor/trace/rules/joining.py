"""Operations that put tensors side by side, or reorder one along a dimension."""

from collections.abc import Sequence
from functools import lru_cache, reduce
from math import prod
from operator import attrgetter
from typing import Any

import torch

from regiontensor.algebra.nest import Nest, coalesce, strided
from regiontensor.compat import OpOverload
from regiontensor.regions.blocks import Block, then
from regiontensor.regions.layout import Layout, Shape
from regiontensor.regions.operations import cast
from regiontensor.regions.sources import Source
from regiontensor.regions.values import dense, transfer
from regiontensor.trace.eager_types import EagerType
from regiontensor.trace.factories import compose
from regiontensor.trace.rules.views import viewed
from regiontensor.trace.rules.writes import check_cast
from regiontensor.trace.strides import copied, like_all
from regiontensor.trace.tensor import RegionTensor, current, function_rule, in_torch, new, operator_rule
from regiontensor.trace.wrapping import captured

aten = torch.ops.aten


@operator_rule(aten.cat.default, aten.stack.default)
def join(operator: OpOverload, tensors: Sequence[torch.Tensor], dim: int = 0) -> RegionTensor:
    operands = [tensor if isinstance(tensor, RegionTensor) else new(captured(tensor)) for tensor in tensors]
    result, views = _placed(operator, tuple([tensor._layout for tensor in operands]), dim)
    blocks: list[Block] = []
    dtype = result.dtype
    for tensor, view in zip(operands, views):
        if view is not None:
            layout, held = tensor._layout, tensor._storage.held
            if type(held) is Source and layout[3:] == (dtype, False, False) and held.dtype is dtype:
                blocks.append(Block(view, (held,)))  # tens of thousands of experts come this way
            else:
                placed = current(tensor).read([view])
                blocks += placed if layout.dtype is dtype else then(placed, cast(dtype))
    return new(dense(result, blocks))


@function_rule(torch.cat, torch.concat, torch.stack)
def _join_directly(function: Any, *arguments: Any, **keywords: Any) -> Any:
    """A fast path: through the dispatcher, torch asks each of hundreds of experts for its device."""
    tensors, *dimension = *arguments, *keywords.values()
    if not arguments or keywords.keys() - {"dim"} or [type(value) for value in dimension] not in ([], [int]):
        return NotImplemented
    if type(tensors) not in (list, tuple) or set(map(type, map(type, tensors))) != {EagerType}:
        return NotImplemented
    if any(map(attrgetter("requires_grad"), tensors)) or torch.is_autocast_enabled("cpu"):
        return NotImplemented
    if tensors[0]._storage.is_real:
        return NotImplemented
    return join(aten.stack.default if function is torch.stack else aten.cat.default, tensors, *dimension)


@lru_cache(256)
def _placed(operator: OpOverload, layouts: tuple[Layout, ...], dimension: int) -> tuple[Layout, list[Nest | None]]:
    """The result, and the views from the storage of each operand into its own."""
    result, strides, offsets = (_stacked if operator is aten.stack.default else _concatenated)(layouts, dimension)
    return result, [transfer(layout, strides, offset) for layout, offset in zip(layouts, offsets)]


def _concatenated(layouts: tuple[Layout, ...], dimension: int) -> tuple[Layout, Shape, Shape]:
    """The result, the strides of the operands in its storage, and the offset of each."""
    for position, layout in enumerate(layouts):
        if not layout.shape:
            raise RuntimeError(f"zero-dimensional tensor (at position {position}) cannot be concatenated")
    dtypes = dict.fromkeys([layout.dtype for layout in layouts])
    dtype = reduce(torch.promote_types, dtypes)
    for own in dtypes:
        check_cast(own, dtype)
    # Torch lets a tensor of shape (0,) join any others.
    first = next((layout.shape for layout in layouts if layout.shape != (0,)), None)
    if first is None:
        return like_all(layouts, (0,), dtype), (1,), (0,) * len(layouts)
    dimension = wrapped(dimension, len(first))
    before, after = first[:dimension], first[dimension + 1 :]
    starts, length = [], 0
    for position, (shape, *_) in enumerate(layouts):
        starts.append(length)
        if shape != (0,):
            if len(shape) != len(first) or shape[:dimension] != before or shape[dimension + 1 :] != after:
                raise RuntimeError(
                    f"Sizes of tensors must match except in dimension {dimension}. "
                    f"Expected {list(first)} but got {list(shape)} for tensor number {position} in the list."
                )
            length += shape[dimension]
    result = like_all(layouts, (*before, length, *after), dtype)
    return result, result.strides, tuple([start * result.strides[dimension] for start in starts])


def _stacked(layouts: tuple[Layout, ...], dimension: int) -> tuple[Layout, Shape, Shape]:
    shape = layouts[0].shape
    dimension = wrapped(dimension, len(shape) + 1)
    for position, layout in enumerate(layouts):
        if layout.shape != shape:
            raise RuntimeError(
                f"stack expects each tensor to be equal size, but got {list(shape)} at entry 0 "
                f"and {list(layout.shape)} at entry {position}"
            )
    if dimension == len(shape):
        result, strides, offsets = _concatenated(
            tuple([viewed(aten.unsqueeze.default, own, -1) for own in layouts]), -1
        )
        return result, strides[:-1], offsets
    result, strides, offsets = _concatenated(layouts, dimension)
    stacked_shape = (*shape[:dimension], len(layouts), *shape[dimension:])
    return viewed(aten.view.default, result, stacked_shape), strides, offsets


def wrapped(dimension: int, rank: int) -> int:
    """`dimension`, counted from the front. A 0-d tensor accepts 0 and -1."""
    rank = max(rank, 1)
    if not -rank <= dimension < rank:
        raise IndexError(
            f"Dimension out of range (expected to be in range of [{-rank}, {rank - 1}], but got {dimension})"
        )
    return dimension % rank


@operator_rule(aten.flip.default)
def _flip(operator: OpOverload, tensor: RegionTensor, dimensions: list[int]) -> RegionTensor:
    value = current(tensor)
    shape, strides, offset, dtype, _, _ = value.layout
    flipped = {wrapped(dimension, len(shape)) for dimension in dimensions}
    if len(flipped) < len(dimensions):
        raise RuntimeError(f"a dim appears multiple times in the list of dims {dimensions}")
    result = copied(value.layout, dtype)
    offset += sum([(size - 1) * stride for index, (size, stride) in enumerate(zip(shape, strides)) if index in flipped])
    steps = [-stride if index in flipped else stride for index, stride in enumerate(strides)]
    views = [coalesce(strided(shape, (0, result.strides), (offset, steps)))] if prod(shape) else []
    return new(dense(result, value.read(views)))


@operator_rule(aten.roll.default)
@in_torch
def _roll(
    operator: OpOverload, tensor: torch.Tensor, shifts: list[int], dimensions: Sequence[int] = ()
) -> torch.Tensor:
    if len(shifts) == 1 and not dimensions:
        return tensor.contiguous().view(-1).roll(shifts, 0).view(tensor.shape)
    if not shifts or len(shifts) != len(dimensions):
        raise RuntimeError(f"shifts and dimensions must align. shifts: {len(shifts)}, dims:{len(dimensions)}")
    if not tensor.numel():
        return tensor.clone()
    for shift, dimension in zip(shifts, dimensions):
        size = tensor.size(dimension)
        tensor = torch.cat(tensor.split([-shift % size, size - -shift % size], dimension)[::-1], dimension)
    return tensor


@operator_rule(aten.channel_shuffle.default)
@in_torch
def _channel_shuffle(operator: OpOverload, tensor: torch.Tensor, groups: int) -> torch.Tensor:
    if tensor.ndim < 3 or groups <= 0 or tensor.shape[1] % groups:
        raise RuntimeError(f"channel_shuffle cannot divide the channels of {list(tensor.shape)} into {groups} groups")
    shuffled = tensor.unflatten(1, (groups, tensor.shape[1] // groups)).transpose(1, 2).flatten(1, 2)
    layout = captured(tensor).layout
    return new(captured(shuffled).laid_out(like_all([layout], layout.shape, layout.dtype)))


@operator_rule(aten.pixel_shuffle.default, aten.pixel_unshuffle.default)
def _pixel_shuffle(operator: OpOverload, tensor: torch.Tensor, factor: int) -> torch.Tensor:
    """The CPU's kernels keep channels last, which the portable ones do not always."""
    shuffled = captured(compose(operator, tensor, factor))
    return new(shuffled.laid_out(like_all([captured(tensor).layout], shuffled.shape, shuffled.dtype)))
