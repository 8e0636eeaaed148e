"""A tensor's elements at one moment: a layout over contents."""

from collections.abc import Sequence
from functools import lru_cache, partial
from math import prod
from typing import NamedTuple

import torch

from regiontensor.algebra.nest import CACHE_SIZE, Loop, Nest, coalesce, from_fields, strided
from regiontensor.algebra.split import TooFragmented
from regiontensor.errors import user_line
from regiontensor.regions.blocks import Block, Contents, run, then
from regiontensor.regions.deferred import Argument, Call
from regiontensor.regions.expressions import apply
from regiontensor.regions.layout import Layout, Shape, covering, footprint, is_writable, reach, row_major
from regiontensor.regions.ledger import note_kept
from regiontensor.regions.operations import Operation, cast, conjugate, negate
from regiontensor.regions.retype import narrow, retype, spread_out
from regiontensor.regions.sources import InMemory, Source

REAL = "<tensor>"
ASSEMBLY = "too many blocks"
_ALIGNMENT = 64


class Value(NamedTuple):
    layout: Layout
    contents: Contents

    @property
    def shape(self) -> Shape:
        return self.layout.shape

    @property
    def dtype(self) -> torch.dtype:
        return self.layout.dtype

    @property
    def nbytes(self) -> int:
        return prod(self.layout.shape) * self.layout.dtype.itemsize

    @property
    def blocks(self) -> list[Block]:
        """The blocks that write the elements to row-major addresses."""
        return self.blocks_at(row_major(self.layout.shape, self.layout.dtype).strides)

    def blocks_at(self, strides: Shape, offset: int = 0) -> list[Block]:
        """The blocks that write the elements to the ordered view with these `strides` and `offset`."""
        view = transfer(self.layout, strides, offset)
        return [] if view is None else self.read((view,))

    def read(self, views: Sequence[Nest]) -> list[Block]:
        """The blocks that put, at column 0 of `views`, the element at the storage address in their column 1."""
        layout, contents = self
        try:
            if contents.dtype is not layout.dtype:
                contents = retype(contents, layout.dtype)
            blocks = contents.read(views[0]) if len(views) == 1 else [b for view in views for b in contents.read(view)]
        except TooFragmented:
            return Value(layout, assembled(self.contents, layout.dtype)).read(views)
        return through_flags(blocks, layout) if layout.conjugate or layout.negative else blocks

    def laid_out(self, layout: Layout) -> "Value":
        """A copy in a new storage with the dense `layout`, cast to its dtype."""
        blocks = self.blocks_at(layout.strides)
        if layout.dtype != self.layout.dtype:
            blocks = then(blocks, cast(layout.dtype))
        return dense(layout, blocks)

    def to(self, dtype: torch.dtype) -> "Value":
        return self if dtype == self.layout.dtype else self.laid_out(row_major(self.layout.shape, dtype))

    def flat_range(self, start: int, stop: int) -> "Value":
        """The elements between two row-major addresses, in one dimension."""
        flat = self.laid_out(row_major(self.shape, self.dtype))
        return Value(Layout((stop - start,), (1,), start, self.dtype), flat.contents)

    def box(self, offsets: Sequence[int], lengths: Sequence[int]) -> "Value":
        offset = self.layout.offset + sum([index * stride for index, stride in zip(offsets, self.layout.strides)])
        return Value(self.layout._replace(shape=torch.Size(lengths), offset=offset), self.contents)

    def as_argument(self) -> Argument:
        """Kernels choose their order of summation by strides and alignment, so a deferred call gets eager's."""
        layout = self.layout._replace(offset=self.layout.offset % _ALIGNMENT)
        filled = covering(layout)
        stored = Value(filled._replace(offset=self.layout.offset), self.contents)
        return Argument(layout, filled, stored.blocks_at(filled.strides, filled.offset))

    def written(self, region: Nest, blocks: list[Block]) -> Contents:
        """The contents after `blocks` of this dtype are stored through this view's flags into the ordered `region`."""
        layout, contents = self
        blocks = through_flags(blocks, layout)
        if layout.dtype.itemsize < contents.dtype.itemsize:
            contents = retype(contents, layout.dtype)
        elif contents.dtype is torch.bool and layout.dtype is not torch.bool:
            contents = retype(contents, torch.uint8)  # copying booleans turns each byte into 0 or 1
        if (ratio := layout.dtype.itemsize // contents.dtype.itemsize) > 1:
            starts, loops = spread_out(region, ratio)
            region = coalesce(Nest(starts, (*loops, Loop(ratio, (1,)))))
        return contents.write(region, narrow(blocks, layout.dtype, contents.dtype))

    def assigned(self, value: "Value") -> Contents:
        """The contents after this writable view is set to `value`, which has its shape and dtype."""
        if 0 in self.shape:
            return self.contents
        try:
            return self.written(footprint(self.layout), value.blocks_at(self.layout.strides, self.layout.offset))
        except TooFragmented:
            # Any view can be cut out of one block.
            dtype = min(self.dtype, self.contents.dtype, key=lambda dtype: dtype.itemsize)
            return Value(self.layout, assembled(self.contents, dtype)).assigned(value)


def dense(layout: Layout, blocks: list[Block]) -> Value:
    """The value whose `blocks` fill a storage of its own."""
    return Value(layout, Contents(blocks, prod(layout.shape), layout.dtype))


def of_real(tensor: torch.Tensor, copy: bool) -> Value:
    """The value of a real tensor: as it is now, or without `copy` as it will be when a plan runs."""
    if tensor.is_conj() or tensor.is_neg():
        tensor, copy = tensor.resolve_conj().resolve_neg(), False
    layout = Layout(tensor.shape, tensor.stride(), 0, tensor.dtype)
    size = tensor.numel() if tensor.is_contiguous() else reach(layout)
    flat = tensor.as_strided((size,), (1,))
    if copy and size > 4 * tensor.numel() and is_writable(layout):
        # Only the elements are copied. The strides stay, since they decide the layouts and the rounding of results.
        packed = of_real(note_kept(tensor.clone()), copy=False)
        return Value(layout, Contents(packed.blocks_at(layout.strides), size, layout.dtype))
    flat = note_kept(flat.clone()) if copy else flat
    return Value(layout, whole(Source(REAL, (size,), layout.dtype, InMemory(flat))))


def whole(source: Source) -> Contents:
    size = prod(source.shape)
    return Contents([from_fields(Block, (run(size, 2), (source,), None))] if size else [], size, source.dtype)


def filled(layout: Layout, constant: Operation) -> Value:
    size = prod(layout.shape)
    return dense(layout, [Block(run(size, 1), (), apply(constant, ()))] if size else [])


@lru_cache(CACHE_SIZE)
def transfer(layout: Layout, strides: Shape, offset: int) -> Nest | None:
    """The view that takes the elements of `layout`, if it has any, to these `strides` and `offset`."""
    if 0 in layout.shape:
        return None
    return coalesce(strided(layout.shape, (offset, strides), (layout.offset, layout.strides)))


def through_flags(blocks: list[Block], layout: Layout) -> list[Block]:
    blocks = then(blocks, conjugate(layout.dtype)) if layout.conjugate else blocks
    return then(blocks, negate(layout.dtype)) if layout.negative else blocks


def assembled(contents: Contents, dtype: torch.dtype, name: str = ASSEMBLY, line: str | None = None) -> Contents:
    """The same contents as one block, at the price of holding all of them in memory at load time."""
    layout = row_major((contents.size,), contents.dtype)
    result = row_major((contents.size * contents.dtype.itemsize // dtype.itemsize,), dtype)
    arguments = [Argument(layout, layout, contents.blocks)]
    return Call(name, partial(_as_result, result), arguments, [result], line or user_line()).contents(0)


def _as_result(result: Layout, flat: torch.Tensor) -> list[torch.Tensor]:
    return [flat.view(torch.uint8)[: result.shape[0] * result.dtype.itemsize].view(result.dtype)]
