"""What the views of a symbolic tensor share, and the real memory that some of its elements may have moved into."""

import mmap
from math import prod

import msgspec
import torch

from regiontensor.algebra.nest import from_fields
from regiontensor.planning.destinations import Fresh
from regiontensor.regions.blocks import Contents
from regiontensor.regions.deferred import all_blocks
from regiontensor.regions.layout import Layout, covering, is_writable, row_major, with_layout
from regiontensor.regions.ledger import note_kept
from regiontensor.regions.patterns import Instance
from regiontensor.regions.sources import InMemory, Source
from regiontensor.regions.values import Value, of_real, whole
from regiontensor.runtime.plan import Plan
from regiontensor.trace.looks import look, note_dropped

_SHARED = "<shared>"


class Storage(msgspec.Struct, eq=False, gc=False):
    """A write replaces the contents, so that values taken earlier stay as they were.

    After `numpy()`, `real.data = symbolic` or its reverse, the elements concerned live in `memory`, at their addresses.
    Their blocks read it there. Taking their value copies them, and writing them changes `memory` eagerly.
    """

    held: Contents | Instance | Source
    """A source stands for all of itself, which saves making blocks for each tensor of a checkpoint."""

    memory: torch.UntypedStorage | None = None
    is_real: bool = False
    """Whether all the elements live in `memory`. Operations on it then run eagerly."""

    is_aliased: bool = False
    """Whether a real tensor of the user's views `memory`."""

    writes: int = -1
    """To parts of it, since it was last written whole. -1 if it has never been written."""

    unchecked: int = 0
    """How many more uses need not ask what its history costs. Asking takes time for each block."""

    version: int = 0
    """It rises when a plan that was made earlier may no longer give the values. Dropping a history leaves it."""

    looks: int = 0
    """How many times tracing has read from it since it was last written."""

    copy: torch.UntypedStorage | None = None
    """The values, if looks have become dearer than holding them. The history stays."""

    @staticmethod
    def of(real: torch.Tensor, is_aliased: bool = True) -> "Storage":
        """The storage that shares all its elements with the memory of `real`."""
        return Storage(_reading(_flat(real.untyped_storage(), real.dtype)), real.untyped_storage(), True, is_aliased)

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
        value, real = Value(part, self.contents), self.view(part)
        copy = Plan([(_SHARED, value, Fresh())]).execute()[_SHARED] if real is None else real.clone()
        return Value(layout, value.assigned(of_real(note_kept(copy), copy=False)))

    def view(self, layout: Layout) -> torch.Tensor | None:
        """The real tensor, if the storage is in memory."""
        return (
            with_layout(_flat(self.memory, layout.dtype), layout) if self.memory is not None and self.is_real else None
        )

    def seen(self, layout: Layout) -> torch.Tensor | None:
        """Like `view`, but it may be of the `copy`, so nobody may write to it."""
        return self.view(layout) if self.copy is None else with_layout(_flat(self.copy, layout.dtype), layout)

    def write(self, layout: Layout, contents: Contents) -> None:
        """Take `contents`, which differ from the present ones only within the view `layout`."""
        self.note_change()
        if self._is_shared(layout):
            self._move(covering(layout), contents)
        else:
            self.held, self.writes = contents, 0 if self.is_all(layout) else max(self.writes, 0) + 1

    def note_change(self) -> None:
        self.looks, self.copy = 0, None
        self.version += not (self.is_aliased and self.is_real)  # a plan reads such memory as it is then

    def grow(self, size: int) -> None:
        """Add unwritten elements, to make `size`."""
        contents, self.copy = self.contents, None
        if self.memory is not None and self.is_real:
            if self.memory.nbytes() < size * contents.dtype.itemsize:
                self.memory.resize_(size * contents.dtype.itemsize)
            self.held = _reading(_flat(self.memory, contents.dtype))
        else:
            self.held = Contents(contents.blocks, size, contents.dtype)

    def is_all(self, layout: Layout) -> bool:
        """Whether the view has every element."""
        return prod(layout.shape) * layout.dtype.itemsize == self.contents.nbytes and is_writable(layout)

    def _is_shared(self, layout: Layout) -> bool:
        """Whether any element of the view lives in `memory`."""
        if self.memory is None or self.is_real:
            return self.is_real
        blocks = all_blocks(Value(layout, self.contents).blocks)
        return any(source.name == _SHARED for block in blocks for source in block.sources)

    def share(self, layout: Layout) -> torch.Tensor:
        """The view as a real tensor. From now on, its elements live there."""
        self.note_change()
        self.is_aliased = True
        if (real := self.view(layout)) is not None:
            return real
        return with_layout(self._move(covering(layout), self.value(layout).contents), layout)

    def compute(self) -> None:
        """Move all the elements into memory."""
        contents = self.contents
        self._move(row_major((contents.size,), contents.dtype), contents)

    def freeze(self) -> None:
        """If no real tensor can change `memory`, make it a source like any other, which later writes leave as it is."""
        if self.memory is not None and not self.is_aliased:
            self.held = of_real(_flat(self.memory, self.contents.dtype), copy=False).contents
            self.memory, self.is_real = None, False

    def _move(self, part: Layout, contents: Contents) -> torch.Tensor:
        memory, size, self.copy = self.memory, contents.nbytes, None
        if memory is None:
            memory = _allocated(size, prod(part.shape) * part.dtype.itemsize)
        elif memory.nbytes() < size:
            memory.resize_(size)
        flat, value = _flat(memory, part.dtype), Value(part, contents)
        note_dropped(value.blocks)
        look([(_SHARED, value, with_layout(note_kept(flat), part))])
        self.memory, self.held = memory, value.assigned(Value(part, _reading(flat)))
        self.is_real |= self.is_all(part)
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
