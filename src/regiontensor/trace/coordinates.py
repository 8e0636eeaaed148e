"""Blocks as users see them: in tensor coordinates, where the rest of the package has flat addresses."""

from collections.abc import Iterator
from functools import lru_cache
from itertools import accumulate, pairwise
from typing import Any, NamedTuple

from regiontensor.algebra.nest import CACHE_SIZE, Loop, Nest, coalesce, select
from regiontensor.algebra.split import unravel, without_limit
from regiontensor.regions.blocks import Block
from regiontensor.regions.expressions import flatten
from regiontensor.regions.layout import Shape
from regiontensor.regions.rows import without_tables


class RegionRead(NamedTuple):
    """At loop index `i`, a block reads `source` at `base + sum(i[k] * steps[k])`."""

    source: str
    base: Shape
    steps: tuple[Shape, ...]


class RegionBlock(NamedTuple):
    """For each index `i` below `lengths`, the element at `offsets + sum(i[k] * destination_steps[k])` is made by
    the operations `post` from what `reads` give at `i`.

    For a plain box, there is one loop for each dimension, and `destination_steps` is the identity matrix.
    `source`, `base` and `steps` are those of the first read. A constant has none.

    Example:
        >>> w = rt.RegionTensor.leaf("w", (2, 3), torch.float32)
        >>> [block] = (w[:, 1:] * 2).blocks
        >>> block.source, block.base, block.lengths, block.post
        ('w', (0, 1), (2, 2), ('mul(2)',))
    """

    offsets: Shape
    lengths: Shape
    destination_steps: tuple[Shape, ...]
    reads: tuple[RegionRead, ...]
    post: tuple[str, ...]

    @property
    def source(self) -> str | None:
        return self.reads[0].source if self.reads else None

    @property
    def base(self) -> Shape:
        return self.reads[0].base if self.reads else ()

    @property
    def steps(self) -> tuple[Shape, ...]:
        return self.reads[0].steps if self.reads else ()


def region_blocks(blocks: list[Block], shape: Shape) -> Iterator[RegionBlock]:
    """`blocks`, whose destinations are row-major addresses of `shape`."""
    for nest, sources, expression in (plain for block in blocks for plain in without_tables(block)):
        post = tuple([repr(instruction.operation) for instruction in flatten(expression, len(sources))])
        for (offsets, destination_steps), *columns, lengths in _boxes(nest, (shape, *[s.shape for s in sources])):
            reads = tuple([RegionRead(source.name, *column) for source, column in zip(sources, columns)])
            yield RegionBlock(offsets, lengths, destination_steps, reads, post)


@lru_cache(CACHE_SIZE)
def _boxes(nest: Nest, shapes: tuple[Shape, ...]) -> list[tuple[Any, ...]]:
    """For each piece of `nest`: the start and steps of each column in its shape, and then the lengths."""
    pieces = [nest]
    for column, shape in enumerate(shapes):
        pieces = [part for piece in pieces for part in without_limit(unravel, piece, column, tuple(shape))]
    rank, bounds = len(shapes[0]), list(pairwise(accumulate(map(len, shapes), initial=0)))
    units = [tuple([int(row == column) for column in range(rank)]) for row in range(rank)]
    boxes = []
    for piece in sorted(map(coalesce, pieces)):
        starts, loops = select(piece, range(len(shapes), len(piece.starts)))
        along = {loop.steps[:rank]: loop for loop in loops}
        if along.keys() <= set(units):
            loops = tuple([along.get(unit, Loop(1, unit + (0,) * (len(starts) - rank))) for unit in units])
        columns = [(starts[a:b], tuple([loop.steps[a:b] for loop in loops])) for a, b in bounds]
        boxes.append((*columns, tuple([loop.length for loop in loops])))
    return boxes
