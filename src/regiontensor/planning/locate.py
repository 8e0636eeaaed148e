"""From the sources that blocks name to places that can be read: a range of a file, or memory."""

from collections.abc import Mapping
from math import prod
from typing import NoReturn

import torch

from regiontensor.algebra.join import compose
from regiontensor.algebra.nest import coalesce, span, strided
from regiontensor.algebra.split import without_limit
from regiontensor.errors import CheckpointError, unsupported
from regiontensor.io.file import File
from regiontensor.regions.blocks import Block, Contents
from regiontensor.regions.deferred import Result
from regiontensor.regions.layout import row_major
from regiontensor.regions.sources import Extent, InMemory, Source, Unbound


class Absent(File):
    """Stands in for the file of a leaf made by hand, so that its reads can be planned and counted."""

    gap = 0

    def __init__(self, source: Source) -> None:
        self.name, self.size = source.name, prod(source.shape) * source.dtype.itemsize

    def open(self) -> NoReturn:
        reason = f"the leaf {self.name!r} has no file behind it. Pass its tensor to `materialize` by name."
        raise unsupported("Reading values", reason)


class Locator:
    """Rewrites blocks until no source's origin has chunks."""

    def __init__(self, leaves: Mapping[str, Source]) -> None:
        self._leaves = leaves
        self._parts: dict[Source, Source | Contents] = {}
        self.absent: list[Absent] = []
        self.devices: set[torch.device] = set()
        """Of the real tensors that are read."""
        self.met_calls = False

    def locate(self, blocks: list[Block]) -> list[Block]:
        for block in blocks:
            for source in block.sources:
                if type(source.origin) is not Extent:
                    return [piece for block in blocks for piece in self._locate(block)]
        return blocks

    def _locate(self, block: Block) -> list[Block]:
        blocks = [block]
        for read, source in enumerate(block.sources):
            if source not in self._parts:
                self._parts[source] = self._resolve(source)
            parts = self._parts[source]
            if parts is not source:
                blocks = [piece for block in blocks for piece in _redirect(block, read, parts)]
        return blocks

    def _resolve(self, source: Source) -> Source | Contents:
        name, shape, dtype, origin = source.name, source.shape, source.dtype, source.origin
        if (chunks := origin.chunks()) is not None:
            strides, blocks = row_major(shape, dtype).strides, []
            for chunk in chunks:
                start = sum([offset * stride for offset, stride in zip(chunk.offsets, strides)])
                nest = coalesce(strided(chunk.shape, (start, strides), (0, chunk.strides)))
                blocks.append(Block(nest, (Source(name, chunk.shape, dtype, chunk.origin),)))
            return Contents(self.locate(blocks), prod(shape), dtype)
        if type(origin) is not Unbound:
            self.met_calls |= type(origin) is Result
            if type(origin) is InMemory:
                self.devices.add(origin.flat.device)
            return source
        if (supplied := self._leaves.get(name)) is None:
            self.absent.append(Absent(source))
            return Source(name, shape, dtype, Extent(self.absent[-1], 0))
        if (tuple(supplied.shape), supplied.dtype) != (tuple(shape), dtype):
            raise CheckpointError(
                f"The leaf {name!r} was declared as {dtype} {list(shape)}, "
                f"but its tensor is {supplied.dtype} {list(supplied.shape)}."
            )
        return self._resolve(supplied)


def _redirect(block: Block, read: int, parts: Source | Contents) -> list[Block]:
    """`block`, with one of its reads going to `parts`."""
    nest, sources, expression = block
    if isinstance(parts, Source):
        return [Block(nest, (*sources[:read], parts, *sources[read + 1 :]), expression)]
    return [
        Block(piece, (*sources[:read], *part.sources, *sources[read + 1 :]), expression)
        for part in parts.near(span(nest, 1 + read))
        for piece in without_limit(compose, nest, 1 + read, part.nest)
    ]
