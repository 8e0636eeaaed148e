"""Writing into a symbolic tensor, with eager's aliasing, and copying out of one."""

from functools import cache
from typing import Any

import torch

from regiontensor.algebra.join import join
from regiontensor.algebra.nest import Nest
from regiontensor.algebra.split import without_limit
from regiontensor.compat import OpOverload
from regiontensor.errors import unsupported
from regiontensor.regions.layout import (
    CPU,
    Layout,
    Shape,
    broadcast,
    footprint,
    is_dense,
    is_writable,
    layout_of,
    without_repeats,
)
from regiontensor.regions.operations import constant
from regiontensor.regions.values import Value, filled
from regiontensor.trace.looks import look
from regiontensor.trace.strides import broadcast_shape, copied
from regiontensor.trace.tensor import RegionTensor, current, new, operator_rule, wrap
from regiontensor.trace.wrapping import captured, sample

aten = torch.ops.aten

_TOLERATE_EXPANDED = ("index_put", "index_fill", "masked_fill")
"""Eager only warns when these write to an expanded tensor."""


def assign(operator: object, tensor: RegionTensor, value: Value) -> RegionTensor:
    """Store `value`, broadcast and cast, in `tensor`."""
    layout = tensor._layout
    if is_writable(layout) or not any(name in str(operator) for name in _TOLERATE_EXPANDED):
        value = _fitted(value, layout)
    if not is_writable(layout):
        raise unsupported(operator, "the strides of this view let its elements overlap, so a write has no one result.")
    tensor._storage.write(layout, current(tensor).assigned(value))
    return tensor


def _fitted(value: Value, layout: Layout) -> Value:
    if 0 not in layout.shape and without_repeats(layout).shape != layout.shape:
        raise RuntimeError(
            "unsupported operation: more than one element of the written-to tensor refers to a single memory location. "
            "Please clone() the tensor before performing the operation."
        )
    check_fits(value.shape, layout.shape)
    check_cast(value.dtype, layout.dtype)
    value = value.to(layout.dtype)
    return Value(broadcast(value.layout, layout.shape), value.contents)


def check_fits(shape: Shape, target: Shape) -> None:
    if shape != target and (full := broadcast_shape([target, shape])) != target:
        raise RuntimeError(f"output with shape {list(target)} doesn't match the broadcast shape {list(full)}")


@cache
def check_cast(old: torch.dtype, new: torch.dtype) -> None:
    if old != new:
        sample(old).to(new)


def check_overlap(operator: object, written: RegionTensor, operand: object) -> None:
    """Refuse a write whose result in eager depends on the order in which the kernel visits elements."""
    if not isinstance(operand, RegionTensor) or operand._storage is not written._storage:
        return
    target, source = written._layout, operand._layout
    if 0 in target.shape or 0 in source.shape or not is_writable(target):
        return
    both_dense = is_dense(target) and is_dense(source)
    if target.dtype.itemsize == source.dtype.itemsize and (target.strides == source.strides or not both_dense):
        moving = [dimension for dimension, size in enumerate(target.shape) if size > 1]
        aligned = broadcast(source, target.shape) if len(source.shape) <= len(target.shape) else source
        if aligned.offset == target.offset and all(aligned.strides[d] == target.strides[d] for d in moving):
            return
    if not without_limit(join, footprint(_in_bytes(source)), 0, footprint(_in_bytes(target))):
        return
    if both_dense:
        raise RuntimeError(
            "unsupported operation: some elements of the input tensor and the written-to tensor refer to a single "
            "memory location. Please clone() the tensor before performing the operation."
        )
    raise unsupported(operator, "an operand overlaps the tensor that is written, so the result is undefined. Clone it.")


def _in_bytes(layout: Layout) -> Layout:
    size = layout.dtype.itemsize
    strides = (*[stride * size for stride in layout.strides], 1)
    return Layout((*layout.shape, size), strides, layout.offset * size, torch.uint8)


def _is_spread_over(source: torch.Tensor, tensor: RegionTensor) -> bool:
    """As in `w[:] = w[3]`: each element of the expanded `source` is copied onto itself, so no order of loops shows."""
    if not isinstance(source, RegionTensor) or source._storage is not tensor._storage or is_dense(source._layout):
        return False
    target, own = tensor._layout, broadcast(source._layout, tensor.shape)
    dimensions = list(zip(target.shape, target.strides, own.strides))
    if 0 in target.shape or own[3:] != target[3:] or any(size > 1 and b not in (0, a) for size, a, b in dimensions):
        return False
    across = target._replace(shape=tuple([1 if stride else size for size, _, stride in dimensions]))
    return bool(join(footprint(across), 0, Nest((own.offset,), ())))


def copy(operator: OpOverload, tensor: torch.Tensor, source: torch.Tensor, non_blocking: bool = False) -> torch.Tensor:
    if isinstance(tensor, RegionTensor):
        check_fits(source.shape, tensor.shape)
        if isinstance(source, RegionTensor) and (source._storage, source._layout) == (tensor._storage, tensor._layout):
            return tensor
        if not _is_spread_over(source, tensor):
            check_overlap(operator, tensor, source)
        return assign(operator, tensor, captured(source))
    assert isinstance(source, RegionTensor)
    if (real := source._storage.view(source._layout)) is not None:
        operator(tensor, real)
    elif not tensor.is_meta:
        look([("the source of copy_", _fitted(captured(source), layout_of(tensor)), tensor.detach())])
    return tensor


@operator_rule(aten.fill_.Scalar, aten.fill_.Tensor, aten.zero_.default)
def _fill(operator: OpOverload, tensor: RegionTensor, *value: Any) -> RegionTensor:
    layout = tensor._layout if operator is aten.fill_.Tensor else without_repeats(tensor._layout)
    if value and isinstance(value[0], RegionTensor):
        if value[0].ndim:
            raise RuntimeError(
                f"fill_ only supports 0-dimension value tensor but got tensor with {value[0].ndim} dimensions."
            )
        element = current(value[0])
    else:
        element = filled(Layout((), (), 0, layout.dtype), constant(operator(sample(layout.dtype), *value)))
    assign(operator, wrap(layout, tensor._storage), element)
    return tensor


@operator_rule(aten.clone.default, aten._to_copy.default)
def _to_copy(
    operator: OpOverload,
    tensor: RegionTensor,
    *,
    dtype: torch.dtype | None = None,
    device: torch.device | None = None,
    memory_format: torch.memory_format | None = None,
    layout: torch.layout | None = None,
    pin_memory: bool | None = None,
    non_blocking: bool = False,
) -> Any:
    if layout not in (None, torch.strided) or pin_memory:
        return NotImplemented
    value = current(tensor)
    dtype = dtype or value.dtype
    check_cast(value.dtype, dtype)
    result = copied(value.layout, dtype, memory_format)
    if device is None or device.type == CPU.type:
        return new(value.laid_out(result))
    # Arithmetic on another device rounds in its own way, so from here on the tensor is real.
    real = torch.empty_strided(result.shape, result.strides, dtype=dtype, device=device)
    return copy(operator, real, tensor)
