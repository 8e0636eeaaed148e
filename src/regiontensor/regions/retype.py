"""The same bytes as elements of another dtype."""

import torch

from regiontensor.algebra.nest import Loop, Nest, coalesce, combine, shift
from regiontensor.regions.blocks import Block, Contents, elementwise, then
from regiontensor.regions.operations import bitcast, pack, part


def retype(contents: Contents, dtype: torch.dtype) -> Contents:
    if dtype == contents.dtype:
        return contents
    size = contents.size * contents.dtype.itemsize // dtype.itemsize
    if dtype.itemsize <= contents.dtype.itemsize:
        return Contents(narrow(contents.blocks, contents.dtype, dtype), size, dtype)
    ratio = dtype.itemsize // contents.dtype.itemsize
    views = [coalesce(Nest((0, index), (Loop(size, (1, ratio)),))) for index in range(ratio)]
    return Contents(elementwise(pack(dtype), [contents.read(view) for view in views], size), size, dtype)


def narrow(blocks: list[Block], old: torch.dtype, new: torch.dtype) -> list[Block]:
    """Blocks of `old` elements as blocks of `new` ones, which are no wider."""
    ratio = old.itemsize // new.itemsize
    if ratio == 1:
        return blocks if old == new else then(blocks, bitcast(new))
    spread = [block._replace(nest=spread_out(block.nest, ratio)) for block in blocks]
    return [
        block._replace(nest=shift(block.nest, 0, index))
        for index in range(ratio)
        for block in then(spread, part(new, index))
    ]


def spread_out(nest: Nest, ratio: int) -> Nest:
    """The same points, with column 0 multiplied by `ratio`."""
    width = len(nest.starts)
    return combine(nest, [[(row == column) * (1 if row else ratio) for column in range(width)] for row in range(width)])
