"""Memory that a thread reuses, since its first touch costs more than a copy."""

from collections.abc import Hashable
from functools import lru_cache, partial
from math import prod
from queue import SimpleQueue

import torch

from regiontensor.io.system import HUGE_PAGE, own_pages
from regiontensor.planning.destinations import writable_bytes
from regiontensor.regions.layout import Layout, Shape, in_order, reach, with_layout

RAW = {1: torch.uint8, 2: torch.int16, 4: torch.int32, 8: torch.int64, 16: torch.complex128}
"""For each size, a dtype that every copying kernel accepts and leaves bit for bit."""

Geometry = tuple[Shape, Shape]
"""A shape and its strides."""


class Buffer:
    def __init__(self, size: int, pinned: bool = False) -> None:
        self.size, self.pinned = -(-size // 64) * 64, pinned
        self.tensor = _new_bytes(self.size, pinned)
        self.bytes = writable_bytes(self.tensor)
        # Tiles repeat their views. Each call of torch lets go of the interpreter lock, which threads then wait for.
        self.view = lru_cache(64)(partial(_view, self.tensor))


def temporary(layout: Layout) -> torch.Tensor:
    """A new tensor for the use of a plan alone."""
    size = reach(layout) * layout.dtype.itemsize
    return with_layout(_new_bytes(size).view(layout.dtype), layout)


def _new_bytes(size: int, pinned: bool = False) -> torch.Tensor:
    if pinned or size < HUGE_PAGE * 3 // 4:
        return torch.empty(size, dtype=torch.uint8, device="cpu", pin_memory=pinned)
    return torch.from_numpy(own_pages(size))


def _view(data: torch.Tensor, dtype: torch.dtype, shape: Shape, strides: Shape, offset: int = 0) -> torch.Tensor:
    return data.view(dtype).as_strided(shape, strides, offset)


class Temporaries:
    """Buffers for one thread at a time, by name. Unlike new tensors, they are in the cache already."""

    def __init__(self) -> None:
        self._buffers: dict[Hashable, Buffer] = {}

    def view(self, name: Hashable, dtype: torch.dtype, shape: Shape, strides: Shape) -> torch.Tensor:
        """`strides` leave no holes."""
        buffer, size = self._buffers.get(name), prod(shape) * dtype.itemsize
        if buffer is None or buffer.size < size:
            buffer = self._buffers[name] = Buffer(size)
        return buffer.view(dtype, shape, strides)


class TemporariesPool:
    """Temporaries for as many threads as there are cores. Any further threads are there to wait for reads."""

    def __init__(self, cores: int) -> None:
        self._free = [Temporaries() for _ in range(cores)]
        self._turns: SimpleQueue[None] = SimpleQueue()
        for _ in range(cores):
            self._turns.put(None)

    def take(self) -> Temporaries:
        """Those that were used last, so that no more of them get memory than are used at once."""
        self._turns.get()
        return self._free.pop()

    def give_back(self, temporaries: Temporaries) -> None:
        self._free.append(temporaries)
        self._turns.put(None)


def geometry_for(*operands: torch.Tensor) -> Geometry:
    """Of an elementwise result: without holes, and with its dimensions in the order of the largest operand."""
    return _geometry_for(*[(operand.shape, operand.stride()) for operand in operands])


@lru_cache(1024)
def _geometry_for(*operands: Geometry) -> Geometry:
    rank = max([len(shape) for shape, _ in operands])
    shape = tuple(map(max, zip(*[(1,) * (rank - len(own)) + own for own, _ in operands])))
    order = [*reversed(range(rank))]
    for own, strides in operands:
        if own == shape and all(strides):
            order.sort(key=strides.__getitem__)
            break
    return shape, in_order(shape, torch.uint8, order).strides
