"""Copying a tile to its place, by way of the layouts that torch copies fastest."""

import torch

from regiontensor.compat import transposer
from regiontensor.planning.buffers import Temporaries
from regiontensor.regions.layout import row_major

_CACHE_LINE = 64
_SHORTEST_TRANSPOSED = 16


def store(result: torch.Tensor, destination: torch.Tensor, temporaries: Temporaries) -> None:
    """The last dimension is the destination's innermost."""
    if result.ndim > 1 and result.stride(-1) * result.itemsize >= _CACHE_LINE:
        if result.shape[-1] >= _SHORTEST_TRANSPOSED:
            result = _transposed(result, temporaries)
    destination.copy_(result)


def _transposed(result: torch.Tensor, temporaries: Temporaries) -> torch.Tensor:
    """The same elements, with the last dimension close together in memory.

    Torch transposes in cache-sized blocks only a whole matrix, and is otherwise several times slower.
    """
    order = sorted(range(result.ndim), key=result.stride, reverse=True)
    stored = result.permute(order)
    if not stored.is_contiguous():
        stored = temporaries.view("packed", result.dtype, *row_major(stored.shape, result.dtype)[:2]).copy_(stored)
    split = order.index(result.ndim - 1) + 1
    outer, inner = stored.shape[:split], stored.shape[split:]
    rows, columns = outer.numel(), inner.numel()
    transposed = temporaries.view("transposed", result.dtype, (columns, rows), (rows, 1))
    if columns >= _SHORTEST_TRANSPOSED and (transpose := transposer(result.itemsize)):
        transpose(rows, columns, stored.data_ptr(), columns, transposed.data_ptr(), rows)
    else:
        transposed.copy_(stored.view(rows, columns).t())
    order = order[split:] + order[:split]
    return transposed.view(*inner, *outer).permute([order.index(dimension) for dimension in range(result.ndim)])
