"""Blocks, and the list of them that makes up a storage."""

from collections.abc import Iterable, Sequence
from functools import lru_cache
from typing import NamedTuple

import msgspec
import numpy as np
import torch
from numpy.typing import NDArray

from regiontensor.algebra.join import compose, join, subtract
from regiontensor.algebra.nest import CACHE_SIZE, Loop, Nest, coalesce, comb, select, span
from regiontensor.algebra.split import TooFragmented, check_size
from regiontensor.regions.expressions import Expression, Operand, apply
from regiontensor.regions.operations import Operation
from regiontensor.regions.sources import Source

BLOCK_LIMIT = 1 << 16
READ_LIMIT = 256
_WORTH_INDEXING = 8


class Block(NamedTuple):
    """At each point of the ordered `nest`, address column 0 holds `expression` of the elements read.

    Column `1 + k` is where `sources[k]` is read. With no expression, the one element read is copied.
    """

    nest: Nest
    sources: tuple[Source, ...]
    expression: Expression | None = None


@lru_cache(CACHE_SIZE)
def run(length: int, columns: int) -> Nest:
    """The nest whose columns all count from 0 up to `length`."""
    return coalesce(Nest((0,) * columns, (Loop(length, (1,) * columns),)))


class Contents(msgspec.Struct, eq=False, gc=False):
    """The blocks of a storage at one moment. They never overlap, and an address in none of them was never written."""

    blocks: list[Block]
    size: int
    dtype: torch.dtype
    _outlines: NDArray[np.int64] | None = None

    @property
    def nbytes(self) -> int:
        return self.size * self.dtype.itemsize

    def near(self, addresses: range) -> Sequence[Block]:
        """A part of the blocks that has all those with an address in the range."""
        if len(self.blocks) <= _WORTH_INDEXING or len(addresses) == self.size:
            return self.blocks
        return [self.blocks[index] for index in self._meeting(addresses.start, addresses.stop, 0, len(addresses))]

    def meeting(self, nest: Nest, column: int) -> Sequence[Block]:
        """A part of the blocks that has all those with an address in `column` of `nest`."""
        if len(self.blocks) <= _WORTH_INDEXING or (outline := _outline(nest, column)) == (0, self.size, 0, self.size):
            return self.blocks
        return [self.blocks[index] for index in self._meeting(*outline)]

    def read(self, view: Nest) -> list[Block]:
        """The blocks that put, at column 0 of `view`, the element at its column 1."""
        blocks, identity = self.blocks, run(self.size, 2)
        if view == identity:
            return blocks
        if len(blocks) == 1 and blocks[0].nest == identity:
            return [Block(view, blocks[0].sources, blocks[0].expression)]
        found = []
        for nest, sources, expression in self.meeting(view, 1):
            for piece in compose(view, 1, nest):
                found.append(Block(piece, sources, expression))
            if len(found) > BLOCK_LIMIT:
                raise TooFragmented
        return found

    def write(self, region: Nest, blocks: list[Block]) -> "Contents":
        """These contents with `blocks`, which lie within the ordered `region`, in the place of all that it held."""
        if region == run(self.size, 1):
            return Contents(blocks, self.size, self.dtype)
        kept, replaced, added = self.blocks.copy(), [], []
        for index in reversed(self._meeting(*_outline(region, 0))):
            nest, sources, expression = kept[index]
            if (pieces := subtract(nest, region)) != (nest,):
                added += [Block(piece, sources, expression) for piece in pieces]
                check_size(len(added), BLOCK_LIMIT)
                replaced.append(index)
                del kept[index]
        added += blocks
        contents, outlines = Contents(kept + added, self.size, self.dtype), self._outlines
        assert outlines is not None
        contents._outlines = np.hstack([np.delete(outlines, replaced, 1) if replaced else outlines, _outlines(added)])
        return contents

    def _meeting(self, start: int, stop: int, pitch: int, width: int) -> list[int]:
        if self._outlines is None:
            self._outlines = _outlines(self.blocks)
        starts, stops, pitches, widths = self._outlines
        near = ((starts < stop) & (stops > start)).nonzero()[0]
        if len(near) > _WORTH_INDEXING:
            common = np.gcd(pitches[near], pitch).clip(1)
            lead = (start - starts[near]) % common
            near = near[(lead < widths[near]) | (lead + width > common)]
        indices: list[int] = near.tolist()
        return indices


def _outlines(blocks: Iterable[Block]) -> NDArray[np.int64]:
    return np.array([_outline(block.nest, 0) for block in blocks], np.int64).reshape(-1, 4).T.copy()


@lru_cache(CACHE_SIZE)
def _outline(nest: Nest, column: int) -> tuple[int, int, int, int]:
    addresses = span(nest, column)
    return addresses.start, addresses.stop, *comb(nest, column)


def then(blocks: Iterable[Block], operation: Operation) -> list[Block]:
    """The blocks of `operation(x)`, given those of `x`."""
    return [Block(nest, sources, _after(expression, len(sources), operation)) for nest, sources, expression in blocks]


@lru_cache(CACHE_SIZE)
def _after(expression: Expression | None, read_count: int, operation: Operation) -> Expression:
    return apply(operation, (Operand(expression, tuple(range(read_count))),))


def elementwise(operation: Operation, operands: Sequence[list[Block]], size: int) -> list[Block]:
    """The blocks of `operation(*operands)`, where all have the same `size` addresses."""
    first, *others = operands
    if not others:
        return then(first, operation)
    paired: list[tuple[Nest, tuple[Source, ...], tuple[Operand, ...]]]
    paired = [
        (nest, sources, (Operand(expression, tuple(range(len(sources)))),)) for nest, sources, expression in first
    ]
    for blocks in others:
        contents, earlier, paired = Contents(blocks, size, operation.dtype), paired, []
        for nest, sources, bound in earlier:
            for block in contents.meeting(nest, 0):
                for piece in join(nest, 0, block.nest):
                    piece, distinct, reads = share_reads(piece, sources, block.sources)
                    paired.append((piece, distinct, (*bound, Operand(block.expression, reads))))
            check_size(len(paired), BLOCK_LIMIT)
    return [Block(nest, sources, apply(operation, bound)) for nest, sources, bound in paired]


def share_reads(
    nest: Nest, old: tuple[Source, ...], new: tuple[Source, ...]
) -> tuple[Nest, tuple[Source, ...], tuple[int, ...]]:
    """Drop each new read that repeats an old one. Gives the nest, its sources, and where each new read now is."""
    sources = old + new
    check_size(len(sources), READ_LIMIT)
    if old and set(old).isdisjoint(new):
        return nest, sources, tuple(range(len(old), len(sources)))
    columns = list(zip(sources, nest.starts[1:], *[loop.steps[1:] for loop in nest.loops]))
    kept = list(range(len(old))) + [
        read for read in range(len(old), len(sources)) if columns.index(columns[read]) == read
    ]
    reads = tuple([kept.index(columns.index(column)) for column in columns[len(old) :]])
    return select(nest, [0, *[1 + read for read in kept]]), tuple([sources[read] for read in kept]), reads
