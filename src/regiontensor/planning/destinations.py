"""Where a plan puts its results."""

import ctypes
from collections.abc import Callable, Collection
from functools import lru_cache
from typing import NamedTuple

import torch

from regiontensor.algebra.nest import CACHE_SIZE, Nest
from regiontensor.compat import empty_on_cpu
from regiontensor.io.output import OutputFile
from regiontensor.io.system import advise_huge_pages, back_with_huge_pages
from regiontensor.regions.layout import Layout, footprint, is_writable, layout_of, reach, without_repeats

_CPU = torch.device("cpu")
_WORTH_ADVICE = 64 << 10
_WRITABLE = 0x200
_memory_view: Callable[[int, int, int], memoryview]
_memory_view = ctypes.PYFUNCTYPE(ctypes.py_object, ctypes.c_void_p, ctypes.c_ssize_t, ctypes.c_int)(
    ("PyMemoryView_FromMemory", ctypes.pythonapi)
)


class FileRange(NamedTuple):
    """Row-major bytes of a file, from `position` on."""

    output: OutputFile
    position: int


class Fresh(NamedTuple):
    """A new contiguous tensor."""

    device: torch.device = _CPU


Destination = torch.Tensor | FileRange | Fresh


class Room(NamedTuple):
    """What a layout offers as a destination. Models repeat a few layouts, so this is worked out once for each."""

    layout: Layout
    end: int
    """Bytes from the start of the storage to the end of the last element."""

    footprint: Nest | None
    """None if it is empty."""

    expanded: bool
    addressable: bool
    """Whether bytes can be read straight into it, if it is on the CPU."""


@lru_cache(CACHE_SIZE)
def room_of(layout: Layout) -> Room:
    size = reach(layout) and layout.offset + reach(layout)
    expanded = size > 0 and without_repeats(layout).shape != layout.shape
    addressable = not layout.conjugate and not layout.negative and is_writable(layout)
    return Room(layout, size * layout.dtype.itemsize, footprint(layout) if size else None, expanded, addressable)


class Memory:
    """A tensor that tasks write to. One that the plan must allocate exists only while the plan runs."""

    __slots__ = ("address", "device", "given", "room", "tensor")
    tensor: torch.Tensor
    address: int
    """Of the storage."""

    def __init__(self, layout: Layout, device: torch.device, given: torch.Tensor | None = None) -> None:
        self.room, self.device, self.given = room_of(layout), device, given

    @property
    def bytes(self) -> memoryview:
        """The storage of a CPU tensor. `numpy()` would pin the storage's size for good, which FSDP changes."""
        return _memory_view(self.address, self.room.end, _WRITABLE)

    def prepare(self, checked: bool = False) -> None:
        tensor, (layout, end, _, _, _) = self.given, self.room
        shape, strides, offset, dtype, _, _ = layout
        if tensor is not None:
            if not checked and layout_of(tensor) != layout:
                raise RuntimeError("A destination changed its shape, strides or dtype after it was planned for.")
            if tensor.untyped_storage().nbytes() < end:
                raise RuntimeError("A destination has no memory behind it: its storage was freed or resized.")
        elif offset:
            tensor = torch.empty(end // dtype.itemsize, dtype=dtype, device=self.device).as_strided(*layout[:3])
        elif self.device == _CPU:
            tensor = empty_on_cpu(tuple(shape), strides, dtype)
        else:
            tensor = torch.empty_strided(shape, strides, dtype=dtype, device=self.device)
        self.tensor, self.address = tensor, tensor.data_ptr() - offset * dtype.itemsize

    def release(self) -> torch.Tensor:
        tensor = self.tensor
        del self.tensor, self.address
        return tensor


class Window(NamedTuple):
    """Rows of the row-major elements of a file range or a device's tensor, in bytes."""

    destination: FileRange | Memory
    start: int
    width: int
    rows: int = 1
    pitch: int = 0


def prepare(memories: Collection[Memory], checked: bool = False) -> None:
    """Check those that were given, unless their layouts have just been `checked`, and allocate the others."""
    for memory in memories:
        memory.prepare(checked)
    new = []
    for memory in memories:
        if memory.room.end >= _WORTH_ADVICE and memory.device.type == "cpu":
            start = memory.tensor.data_ptr()
            if memory.given is None:
                new.append((start, memory.address + memory.room.end - start))
            else:
                advise_huge_pages(start, memory.address + memory.room.end - start)
    back_with_huge_pages(new)


def writable_bytes(tensor: torch.Tensor) -> memoryview:
    """The bytes of a contiguous CPU tensor, which must outlive them."""
    return _memory_view(tensor.data_ptr(), tensor.nbytes, _WRITABLE)
