"""Copying a tile to its place, by way of the layouts and dtypes that torch copies fastest."""

import threading

import torch

from regiontensor.plan.buffers import Buffer

HALVES = {torch.float16, torch.bfloat16}
_CACHE_LINE = 64
_SHORTEST_TRANSPOSED = 16


class Storer(threading.local):
    """Each thread has its own two buffers, and each step of a store copies from one to the other."""

    def __init__(self) -> None:
        self._buffers: list[Buffer | None] = [None, None]

    def store(self, result: torch.Tensor, destination: torch.Tensor) -> None:
        """The last dimension is the destination's innermost."""
        turn = 0
        if result.ndim > 1 and result.stride(-1) * result.itemsize >= _CACHE_LINE:
            if result.shape[-1] >= _SHORTEST_TRANSPOSED:
                result, turn = self._transposed(result), 1
        if {result.dtype, destination.dtype} == HALVES:
            result = self._copy(result, torch.float32, turn)  # the direct cast's two roundings, but in vector code
        destination.copy_(result)

    def _transposed(self, result: torch.Tensor) -> torch.Tensor:
        """The same elements in buffer 0, with the last dimension close together in memory.

        Torch transposes in cache-sized blocks only a whole matrix, and is otherwise several times slower.
        """
        order = sorted(range(result.ndim), key=result.stride, reverse=True)
        stored = result.permute(order)
        stored = stored if stored.is_contiguous() else self._copy(stored, result.dtype, 1)
        split = order.index(result.ndim - 1) + 1
        outer, inner = stored.shape[:split], stored.shape[split:]
        turned = self._copy(stored.view(outer.numel(), inner.numel()).t(), result.dtype, 0).view(*inner, *outer)
        order = order[split:] + order[:split]
        return turned.permute([order.index(dimension) for dimension in range(result.ndim)])

    def _copy(self, tensor: torch.Tensor, dtype: torch.dtype, index: int) -> torch.Tensor:
        buffer, size = self._buffers[index], tensor.numel()
        if buffer is None or buffer.size < size * dtype.itemsize:
            buffer = self._buffers[index] = Buffer(size * dtype.itemsize)
        return buffer.view(dtype)[:size].view(tensor.shape).copy_(tensor)
