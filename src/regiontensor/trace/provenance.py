"""Which element of which source lies behind chosen elements of a tensor, found from its blocks alone."""

import re
from math import prod
from typing import NamedTuple

import numpy as np

from regiontensor.algebra.compress import Addresses
from regiontensor.algebra.nest import span
from regiontensor.regions.blocks import Block
from regiontensor.regions.deferred import Result
from regiontensor.regions.layout import Shape, row_major
from regiontensor.regions.rows import Rows
from regiontensor.regions.sources import Source

CONSTANT, UNWRITTEN = -1, -2


class Origin(NamedTuple):
    """A source, as users think of it."""

    name: str
    shape: Shape


class Origins:
    """An element that is computed from several sources is traced to the largest: to a weight, not to its scale."""

    def __init__(self, blocks: list[Block]) -> None:
        self._blocks = blocks
        self._reads = [_largest_read(block) for block in blocks]
        traced = {_stored(block.sources[read]) for block, read in zip(blocks, self._reads) if block.sources}
        sources = sorted(
            {_stored(source): None for block in blocks for source in block.sources},
            key=lambda source: (source not in traced, _natural(source.name)),
        )
        self._numbers = {source: number for number, source in enumerate(sources)}
        self.sources = [_describe(source) for source in sources]
        """Those that elements are traced to come first. Names are in natural order, with 2 before 10."""

    def at(self, addresses: Addresses) -> tuple[Addresses, Addresses]:
        """For rising row-major `addresses`: numbers in `sources` (or CONSTANT or UNWRITTEN), and addresses there."""
        numbers, found = np.full(len(addresses), UNWRITTEN), np.zeros(len(addresses), np.int64)
        spans = [span(block.nest, 0) for block in self._blocks]
        bounds = np.searchsorted(addresses, [(extent.start, extent.stop) for extent in spans]).tolist()
        for (nest, sources, _), read, (first, stop) in zip(self._blocks, self._reads, bounds):
            if first == stop:
                continue
            column = 1 + read if sources else 0
            # The nest is ordered, so division by its steps, outermost first, gives the only index that could match.
            rest, inside = addresses[first:stop] - nest.starts[0], np.ones(stop - first, bool)
            there = np.full(stop - first, nest.starts[column])
            for length, steps in nest.loops:
                index, rest = np.divmod(rest, steps[0])
                inside, there = inside & (index < length), there + index * steps[column]
            (hits,) = np.nonzero(inside & (rest == 0))
            if not sources:
                numbers[first + hits] = CONSTANT
                continue
            source, within = sources[read], there[hits]
            if isinstance(rows := source.origin, Rows):
                source, within = rows.source, rows.stored(within)
            numbers[first + hits], found[first + hits] = self._numbers[source], within
        return numbers, found


def _stored(source: Source) -> Source:
    return source.origin.source if isinstance(source.origin, Rows) else source


def _largest_read(block: Block) -> int:
    """Of sources that are equally large, the first. A deferred result yields to a tensor that users know by name."""
    ranks = [(prod(_stored(source).shape), not isinstance(source.origin, Result)) for source in block.sources]
    return max(range(len(ranks)), key=ranks.__getitem__, default=0)


def _natural(name: str) -> list[tuple[int, str]]:
    return [(len(part) * (place % 2), part) for place, part in enumerate(re.split(r"([0-9]+)", name))]


def _describe(source: Source) -> Origin:
    """Some sources are flat storages. Where one tensor fills such a storage in order, it lends its shape."""
    if isinstance(source.origin, Result):
        layout = source.origin.call.results[source.origin.index]
    elif source.views:
        layout = source.views[source.name]
    else:
        return Origin(source.name, tuple(source.shape))
    if prod(layout.shape) == prod(source.shape) and layout.strides == row_major(layout.shape, layout.dtype).strides:
        return Origin(source.name, tuple(layout.shape))
    return Origin(f"storage of {source.name}", tuple(source.shape))
