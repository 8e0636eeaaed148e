"""Blocks that take turns element by element, as blocks of wider elements: torch stores with gaps one at a time."""

from contextlib import suppress
from functools import cache

import torch

from regiontensor.algebra.nest import Loop, Nest, count, is_ordered, span
from regiontensor.algebra.split import TooFragmented
from regiontensor.regions.blocks import Block, Contents, elementwise, then
from regiontensor.regions.layout import RAW
from regiontensor.regions.operations import BoundOperator, Operation, Slot, bitcast, cast

_LANES = {1: (2, 4), 2: (2,)}
"""By itemsize: how many elements are worth joining. Arithmetic on 8 bytes is no faster than the gaps."""

_UNSIGNED = {1: torch.uint8, 2: torch.uint16}
_WORTH_JOINING = 1 << 16


def interleaved(blocks: list[Block], dtype: torch.dtype) -> list[tuple[torch.dtype, list[Block]]]:
    """Blocks that write the same bytes as `blocks`, with the dtype of their elements."""
    for lanes in _LANES.get(dtype.itemsize, ()):
        chosen = [block for block in blocks if _pitch(block) == lanes]
        size = sum([count(block.nest) for block in chosen])
        if len(chosen) >= lanes and size >= _WORTH_JOINING * len(chosen) // lanes:
            with suppress(TooFragmented):
                joined = _joined(chosen, dtype.itemsize, lanes)
                if lanes * sum([count(block.nest) for block in joined]) == size:
                    others = [block for block in blocks if _pitch(block) != lanes]
                    return [(RAW[dtype.itemsize * lanes], joined), (dtype, others)]
    return [(dtype, blocks)]


def _pitch(block: Block) -> int:
    return block.nest.loops[-1].steps[0] if block.nest.loops and is_ordered(block.nest) else 1


def _joined(blocks: list[Block], itemsize: int, lanes: int) -> list[Block]:
    """The wide elements whose every part is in `blocks`."""
    wide, size = RAW[itemsize * lanes], max([span(block.nest, 0).stop for block in blocks]) // lanes
    contents = Contents(then(then(blocks, bitcast(_UNSIGNED[itemsize])), cast(wide)), (size + 1) * lanes, wide)
    joined, *others = [contents.read(Nest((0, lane), (Loop(size, (1, lanes)),))) for lane in range(lanes)]
    for lane, part in enumerate(others, 1):
        joined = elementwise(_adding(wide, 256 ** (itemsize * lane)), [joined, part], size)
    return joined


@cache
def _adding(dtype: torch.dtype, factor: int) -> Operation:
    return Operation("add", BoundOperator(torch.ops.aten.add.Tensor, (Slot(0), Slot(1)), {"alpha": factor}), dtype)
