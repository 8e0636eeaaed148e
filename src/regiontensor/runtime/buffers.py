"""The memory that a run writes to: destinations, and buffers that a thread reuses, since a first touch is slow."""

import ctypes
from collections.abc import Callable, Collection, Hashable
from math import prod

import torch

from regiontensor.compat import empty_on_cpu
from regiontensor.io.system import HUGE_PAGE, advise_huge_pages, back_with_huge_pages, own_pages
from regiontensor.planning.destinations import Memory
from regiontensor.regions.layout import CPU, Layout, Shape, layout_of, reach, with_layout

_WORTH_ADVICE = 64 << 10
_WRITABLE = 0x200
_memory_view: Callable[[int, int, int], memoryview]
_memory_view = ctypes.PYFUNCTYPE(ctypes.py_object, ctypes.c_void_p, ctypes.c_ssize_t, ctypes.c_int)(
    ("PyMemoryView_FromMemory", ctypes.pythonapi)
)


def writable_bytes(tensor: torch.Tensor, offset: int, length: int) -> memoryview:
    """Bytes from `offset` past the first element of a CPU tensor, which must outlive them.

    `numpy()` would pin the storage's size for good, which FSDP changes.
    """
    return _memory_view(tensor.data_ptr() + offset, length, _WRITABLE)


def bind(memories: Collection[Memory], checked: bool = False) -> dict[Memory, torch.Tensor]:
    """Check those that were given, unless their layouts have just been `checked`, and allocate the others."""
    tensors, new = {}, []
    for memory in memories:
        tensor, (layout, end, _, _, _) = memory.given, memory.bounds
        shape, strides, offset, dtype, _, _ = layout
        if tensor is not None:
            if not checked and layout_of(tensor) != layout:
                raise RuntimeError("A destination changed its shape, strides or dtype after it was planned for.")
            if tensor.untyped_storage().nbytes() < end:
                raise RuntimeError("A destination has no memory behind it: its storage was freed or resized.")
            if end >= _WORTH_ADVICE and tensor.is_cpu:
                advise_huge_pages(tensor.data_ptr(), end - offset * dtype.itemsize)
        elif memory.device == CPU:
            tensor = empty_on_cpu(tuple(shape), strides, dtype)
            if end >= _WORTH_ADVICE:
                new.append((tensor.data_ptr(), end))
        else:
            tensor = torch.empty_strided(shape, strides, dtype=dtype, device=memory.device)
        tensors[memory] = tensor
    back_with_huge_pages(new)
    return tensors


def temporary(layout: Layout) -> torch.Tensor:
    """A new tensor for the use of a plan alone. The allocator would keep what each thread has freed."""
    size = (layout.offset + reach(layout)) * layout.dtype.itemsize
    return with_layout(new_bytes(size).view(layout.dtype), layout)


def new_bytes(size: int, device: torch.device = CPU, pinned: bool = False) -> torch.Tensor:
    if pinned or device != CPU or size < HUGE_PAGE * 3 // 4:
        return torch.empty(size, dtype=torch.uint8, device=device, pin_memory=pinned)
    return torch.from_numpy(own_pages(size))


class Buffers:
    """The buffers of one thread, by name. Unlike new tensors, they are in the cache already."""

    def __init__(self) -> None:
        self._held: dict[Hashable, torch.Tensor] = {}
        self.allocations = 0
        """When this rises, earlier views may be of memory that was replaced."""

    def reserve(self, name: Hashable, size: int, device: torch.device = CPU, pinned: bool = False) -> torch.Tensor:
        """At least `size` bytes."""
        buffer = self._held.get(key := (name, device))
        if buffer is None or buffer.nbytes < size:
            buffer = self._held[key] = new_bytes(-(-size // 64) * 64, device, pinned)
            self.allocations += 1
        return buffer

    def view(
        self, name: Hashable, dtype: torch.dtype, shape: Shape, strides: Shape, device: torch.device = CPU
    ) -> torch.Tensor:
        """`strides` leave no holes."""
        return self.reserve(name, prod(shape) * dtype.itemsize, device).view(dtype).as_strided(shape, strides)
