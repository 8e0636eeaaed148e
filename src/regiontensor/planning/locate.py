"""From the sources that blocks name to places that can be read: a range of a file, or a tensor."""

from collections.abc import Mapping
from math import prod
from typing import NoReturn

from regiontensor.algebra.join import compose
from regiontensor.algebra.nest import coalesce, span, strided
from regiontensor.algebra.split import without_limit
from regiontensor.errors import CheckpointError, unsupported
from regiontensor.io.file import File
from regiontensor.regions.blocks import Block, Contents
from regiontensor.regions.deferred import Result
from regiontensor.regions.layout import row_major
from regiontensor.regions.rows import Rows
from regiontensor.regions.sources import Chunks, Extent, Source, Unreadable


class Absent(File):
    """Stands in for the file of a leaf made by hand, so that its reads can be planned and counted."""

    gap = 0

    def __init__(self, source: Source) -> None:
        self.name, self.size = source.name, prod(source.shape) * source.dtype.itemsize

    def open(self) -> NoReturn:
        reason = f"the leaf {self.name!r} has no file behind it. Pass its tensor to `materialize` by name."
        raise unsupported("Reading values", reason)


class Locator:
    """Rewrites blocks until each source's origin is an `Extent`, a tensor or a `Result`."""

    def __init__(self, leaves: Mapping[str, Source]) -> None:
        self._leaves = leaves
        self._parts: dict[Source, Source | Contents] = {}
        self.absent: list[Absent] = []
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
        if isinstance(origin, Unreadable):
            raise CheckpointError(origin.reason)
        if isinstance(origin, Rows):
            return Source(name, shape, dtype, origin.extent)
        if isinstance(origin, Chunks):
            strides, blocks = row_major(shape, dtype).strides, []
            for chunk in origin.chunks:
                start = sum([offset * stride for offset, stride in zip(chunk.offsets, strides)])
                nest = coalesce(strided(chunk.shape, (start, strides), (0, chunk.strides)))
                blocks.append(Block(nest, (Source(name, chunk.shape, dtype, chunk.extent),)))
            return Contents(blocks, prod(shape), dtype)
        if origin is not None:
            self.met_calls |= isinstance(origin, Result)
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
