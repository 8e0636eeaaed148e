"""Contents apart from their sources. Layers and experts go through the same operations, and differ only in those."""

from dataclasses import dataclass

import msgspec
import torch

from regiontensor.algebra.nest import Nest
from regiontensor.regions.blocks import Block, Contents
from regiontensor.regions.expressions import Expression
from regiontensor.regions.sources import Source

_MOST_BLOCKS = 32
"""Patterns stay in a cache, and their blocks are made anew for each use."""


@dataclass(eq=False, slots=True)
class Pattern:
    """Blocks that have numbers in the place of sources."""

    blocks: list[tuple[Nest, list[int], Expression | None]]
    size: int
    dtype: torch.dtype


class Instance(msgspec.Struct, gc=False):
    """Stands for the contents that `pattern` makes of `sources`, which are distinct."""

    pattern: Pattern
    sources: tuple[Source, ...]

    def contents(self) -> Contents:
        pattern, source_at = self.pattern, self.sources.__getitem__
        blocks = [Block(nest, tuple(map(source_at, own)), expression) for nest, own, expression in pattern.blocks]
        return Contents(blocks, pattern.size, pattern.dtype)


def pattern_of(contents: Contents, sources: tuple[Source, ...]) -> Pattern | None:
    """What `contents` make of `sources`, if they are small and read no others."""
    if len(contents.blocks) > _MOST_BLOCKS or not all(s in sources for block in contents.blocks for s in block.sources):
        return None
    blocks = [(nest, list(map(sources.index, own)), expression) for nest, own, expression in contents.blocks]
    return Pattern(blocks, contents.size, contents.dtype)
