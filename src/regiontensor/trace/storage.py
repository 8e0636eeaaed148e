"""What the views of a symbolic tensor share, and the real memory that some of its elements may have moved into."""

import mmap
from math import prod

import msgspec
import torch

from regiontensor.algebra.nest import from_fields
from regiontensor.planning.destinations import Fresh
from regiontensor.regions.blocks import Contents
from regiontensor.regions.deferred import all_blocks
from regiontensor.regions.layout import Layout, covering, with_layout
from regiontensor.regions.patterns import Instance
from regiontensor.regions.sources import InMemory, Source
from regiontensor.regions.values import Value, of_real, whole
from regiontensor.runtime.plan import Plan

_SHARED = "<shared>"


class Storage(msgspec.Struct, eq=False, gc=False):
    """A write replaces the contents, so that values taken earlier stay as they were.

    After `numpy()`, `real.data = symbolic` or its reverse, the elements concerned live in `memory`, at their addresses.
    Their blocks read it there. Taking their value copies them, and writing them changes `memory` eagerly.
    """

    held: Contents | Instance | Source
    """A source stands for all of itself, which saves making blocks for each tensor of a checkpoint."""

    memory: torch.UntypedStorage | None = None

    @staticmethod
    def of(real: torch.Tensor) -> "Storage":
        """The storage that shares all its elements with the memory of `real`."""
        return Storage(_reading(_flat(real.untyped_storage(), real.dtype)), real.untyped_storage())

    @property
    def contents(self) -> Contents:
        held = self.held
        if isinstance(held, Source):
            return whole(held)
        return held if isinstance(held, Contents) else held.contents()

    def value(self, layout: Layout) -> Value:
        """The elements of a view as they are now."""
        if self.memory is None or not self._is_shared(layout):
            return from_fields(Value, (layout, self.contents))
        part = covering(layout)
        value = Value(part, self.contents)
        copy = Plan([(_SHARED, value, Fresh())]).execute()[_SHARED]
        return Value(layout, value.assigned(of_real(copy, copy=False)))

    def write(self, layout: Layout, contents: Contents) -> None:
        """Take `contents`, which differ from the present ones only within the view `layout`."""
        if self._is_shared(layout):
            self._move(covering(layout), contents)
        else:
            self.held = contents

    def _is_shared(self, layout: Layout) -> bool:
        """Whether any element of the view lives in `memory`."""
        if self.memory is None:
            return False
        blocks = all_blocks(Value(layout, self.contents).blocks)
        return any(source.name == _SHARED for block in blocks for source in block.sources)

    def share(self, layout: Layout) -> torch.Tensor:
        """The view as a real tensor. From now on, its elements live there."""
        return with_layout(self._move(covering(layout), self.value(layout).contents), layout)

    def _move(self, part: Layout, contents: Contents) -> torch.Tensor:
        memory, size = self.memory, contents.size * contents.dtype.itemsize
        if memory is None:
            memory = _allocated(size, prod(part.shape) * part.dtype.itemsize)
        elif memory.nbytes() < size:
            memory.resize_(size)
        flat, value = _flat(memory, part.dtype), Value(part, contents)
        Plan([(_SHARED, value, with_layout(flat, part))]).execute()
        self.memory, self.held = memory, value.assigned(Value(part, _reading(flat)))
        return flat


def _allocated(size: int, used: int) -> torch.UntypedStorage:
    if used == size:
        return torch.UntypedStorage(size, device="cpu")
    # Untouched pages of a mapping cost nothing, and `torch.save` finds zeros in them rather than old data.
    return torch.frombuffer(mmap.mmap(-1, size, access=mmap.ACCESS_COPY), dtype=torch.uint8).untyped_storage()


def _flat(memory: torch.UntypedStorage, dtype: torch.dtype) -> torch.Tensor:
    return torch.empty(0, dtype=dtype, device="cpu").set_(memory)


def _reading(flat: torch.Tensor) -> Contents:
    return whole(Source(_SHARED, flat.shape, flat.dtype, InMemory(flat)))
