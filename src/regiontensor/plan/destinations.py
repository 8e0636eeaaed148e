"""Where a plan puts its results."""

import ctypes
from typing import NamedTuple

import torch

from regiontensor.regions.layout import Layout, is_writable, layout_of, reach
from regiontensor.storage.output import OutputFile
from regiontensor.storage.system import advise_huge_pages

_HUGE_PAGE = 2 << 20
_WRITABLE = 0x200
_memory_view = ctypes.PYFUNCTYPE(ctypes.py_object, ctypes.c_void_p, ctypes.c_ssize_t, ctypes.c_int)(
    ("PyMemoryView_FromMemory", ctypes.pythonapi)
)


class FileRange(NamedTuple):
    """Row-major bytes of a file, from `position` on."""

    output: OutputFile
    position: int


class Fresh(NamedTuple):
    """A new contiguous tensor."""

    device: torch.device = torch.device("cpu")


Destination = torch.Tensor | FileRange | Fresh


class Memory:
    """A tensor that tasks write to. One that the plan must allocate exists only while the plan runs."""

    __slots__ = ("device", "given", "layout", "tensor")
    tensor: torch.Tensor

    def __init__(self, layout: Layout, device: torch.device, given: torch.Tensor | None = None) -> None:
        self.layout, self.device, self.given = layout, device, given

    @classmethod
    def of(cls, tensor: torch.Tensor) -> "Memory":
        return cls(layout_of(tensor), tensor.device, tensor)

    @property
    def addressable(self) -> bool:
        """Whether bytes can be read straight into it."""
        layout = self.layout
        return self.device.type == "cpu" and not layout.conjugate and not layout.negative and is_writable(layout)

    def prepare(self) -> None:
        layout, given = self.layout, self.given
        if given is not None and layout_of(given) != layout:
            raise RuntimeError("A destination changed its shape, strides or dtype after it was planned for.")
        size = reach(layout) and layout.offset + reach(layout)
        if given is not None and given.untyped_storage().nbytes() < size * layout.dtype.itemsize:
            raise RuntimeError("A destination has no memory behind it: its storage was freed or resized.")
        if given is not None:
            self.tensor = given
        elif layout.offset:
            self.tensor = torch.empty(size, dtype=layout.dtype, device=self.device).as_strided(*layout[:3])
        else:
            self.tensor = torch.empty_strided(layout.shape, layout.strides, dtype=layout.dtype, device=self.device)
        if size * layout.dtype.itemsize >= _HUGE_PAGE and self.device.type == "cpu":
            advise_huge_pages(self.tensor.data_ptr(), reach(layout) * layout.dtype.itemsize)

    def release(self) -> torch.Tensor:
        tensor = self.tensor
        del self.tensor
        return tensor


def bytes_of(tensor: torch.Tensor) -> memoryview:
    """The whole storage of a CPU tensor. `numpy()` would pin the storage's size for good, which FSDP changes."""
    storage = tensor.untyped_storage()
    view: memoryview = _memory_view(storage.data_ptr(), storage.nbytes(), _WRITABLE)
    return view
