"""Copying a tile to its place, by way of the layouts that torch copies fastest."""

import torch

from regiontensor.compat import transposer
from regiontensor.regions.layout import Shape, row_major
from regiontensor.runtime.buffers import Buffers

_CACHE_LINE = 64
_SHORTEST_TRANSPOSED = 16


def is_transposed(shape: Shape, strides: Shape, itemsize: int) -> bool:
    """Whether `store_transposed` is faster than `copy_`, when the last dimension is the destination's innermost."""
    return len(shape) > 1 and strides[-1] * itemsize >= _CACHE_LINE and shape[-1] >= _SHORTEST_TRANSPOSED


def store_transposed(destination: torch.Tensor, result: torch.Tensor, buffers: Buffers) -> None:
    """Torch transposes in cache-sized blocks only a whole matrix, and is otherwise several times slower."""
    order = sorted(range(result.ndim), key=result.stride, reverse=True)
    stored = result.permute(order)
    if not stored.is_contiguous():
        stored = buffers.view("packed", result.dtype, *row_major(stored.shape, result.dtype)[:2]).copy_(stored)
    split = order.index(result.ndim - 1) + 1
    outer, inner = stored.shape[:split], stored.shape[split:]
    rows, columns = outer.numel(), inner.numel()
    transposed = buffers.view("transposed", result.dtype, (columns, rows), (rows, 1))
    if columns >= _SHORTEST_TRANSPOSED and (transpose := transposer(result.itemsize)):
        transpose(rows, columns, stored.data_ptr(), columns, transposed.data_ptr(), rows)
    else:
        transposed.copy_(stored.view(rows, columns).t())
    order = order[split:] + order[:split]
    destination.copy_(transposed.view(*inner, *outer).permute([order.index(each) for each in range(result.ndim)]))
