"""Views need no rule of their own: torch works out their strides, and their errors, on a meta tensor."""

from functools import lru_cache
from typing import Any

import torch

from regiontensor.algebra.nest import CACHE_SIZE
from regiontensor.compat import OpOverload, operator_path, without_out
from regiontensor.errors import unsupported
from regiontensor.regions.blocks import Contents
from regiontensor.regions.layout import Layout, layout_of, reach
from regiontensor.trace.strides import copied
from regiontensor.trace.tensor import RegionTensor, Storage, operator_rule, rebind, wrap
from regiontensor.trace.wrapping import meta_tensor

aten = torch.ops.aten


@operator_rule(aten._unsafe_view.default, aten.unsafe_split.Tensor, aten.unsafe_split_with_sizes.default)
def view(operator: OpOverload, tensor: RegionTensor, *arguments: Any, **keywords: Any) -> Any:
    if torch.is_inference_mode_enabled() != tensor.is_inference():
        with torch.inference_mode(tensor.is_inference()):  # a view is an inference tensor only if its base is
            return view(operator, tensor, *arguments, **keywords)
    layouts = viewed(operator, tensor._layout, *_hashable(arguments), **keywords)
    if isinstance(layouts, Layout):
        return wrap(layouts, tensor._storage)
    return [wrap(layout, tensor._storage) for layout in layouts]


def view_in_place(operator: OpOverload, tensor: RegionTensor, *arguments: Any, **keywords: Any) -> RegionTensor:
    pure = without_out(operator, operator_path(operator)[1].removesuffix("_")) or operator
    return rebind(tensor, viewed(pure, tensor._layout, *_hashable(arguments), **keywords), tensor._storage)


@lru_cache(CACHE_SIZE)
def viewed(operator: OpOverload, layout: Layout, *arguments: Any, **keywords: Any) -> Any:
    result = operator(meta_tensor(layout), *arguments, **keywords)
    return layout_of(result) if isinstance(result, torch.Tensor) else tuple(map(layout_of, result))


def _hashable(arguments: tuple[Any, ...]) -> list[Any]:
    return [tuple(argument) if type(argument) is list else argument for argument in arguments]


@operator_rule(aten.as_strided.default, aten.as_strided_.default)
def _as_strided(
    operator: OpOverload, tensor: RegionTensor, size: list[int], stride: list[int], offset: int | None = None
) -> Any:
    layout = tensor._layout
    offset = layout.offset if offset is None else offset
    if len(size) != len(stride) or min([offset, *size, *stride]) < 0:
        raise RuntimeError(f"as_strided: invalid sizes {size}, strides {stride} or storage offset {offset}")
    layout = layout._replace(shape=torch.Size(size), strides=tuple(stride), offset=offset)
    if _bytes_past_end(layout, tensor._storage.contents) > 0:
        raise RuntimeError(f"setStorage: sizes {size}, strides {stride} and storage offset {offset} are out of bounds")
    if operator is aten.as_strided_.default:
        return rebind(tensor, layout, tensor._storage)
    with torch.inference_mode(tensor.is_inference()):
        return wrap(layout, tensor._storage)


def _bytes_past_end(layout: Layout, contents: Contents) -> int:
    return (
        reach(layout)
        and (layout.offset + reach(layout)) * layout.dtype.itemsize - contents.size * contents.dtype.itemsize
    )


@operator_rule(aten.resize_.default, aten.resize_as_.default)
def _resize(
    operator: OpOverload, tensor: RegionTensor, size: Any, memory_format: torch.memory_format | None = None
) -> RegionTensor:
    shape = size.shape if operator is aten.resize_as_.default else torch.Size(size)
    if tensor.shape == shape and memory_format is None:
        return tensor
    layout = copied(tensor._layout._replace(shape=shape), tensor.dtype, memory_format or torch.contiguous_format)
    return _grown(tensor, layout)


def fit_output(tensor: RegionTensor, result: Layout) -> None:
    """An `out=` tensor of another shape takes the shape and strides of the result."""
    if tensor.shape != result.shape:
        _grown(tensor, result)


def _grown(tensor: RegionTensor, like: Layout) -> RegionTensor:
    """Give `tensor` the shape and strides of `like`, and its storage the unwritten elements that this needs."""
    layout, contents = tensor._layout._replace(shape=like.shape, strides=like.strides), tensor._storage.contents
    if (missing := _bytes_past_end(layout, contents)) > 0:
        tensor._storage.grow(contents.size - (-missing // contents.dtype.itemsize))
    return rebind(tensor, layout, tensor._storage)


@operator_rule(aten.set_.source_Tensor)
def set_to(operator: OpOverload, tensor: torch.Tensor, other: torch.Tensor) -> torch.Tensor:
    if not isinstance(tensor, RegionTensor):
        assert isinstance(other, RegionTensor)
        return operator(tensor, other._storage.share(other._layout))  # type: ignore[no-any-return]
    if other.dtype != tensor.dtype or not other.is_cpu:
        raise unsupported(operator, "a symbolic tensor can only share the storage of a CPU tensor of its dtype.")
    return become(tensor, other)


def become(tensor: RegionTensor, other: torch.Tensor) -> RegionTensor:
    """Make `tensor` an alias of `other`."""
    return rebind(tensor, layout_of(other), other._storage if isinstance(other, RegionTensor) else Storage.of(other))
