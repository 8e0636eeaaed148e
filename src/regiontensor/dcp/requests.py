"""What to ask a storage reader for: boxes that go straight into place, and boxes that a plan then reads."""

import math
from collections import Counter, defaultdict
from collections.abc import Mapping
from typing import NamedTuple

import torch

from regiontensor.algebra.nest import select
from regiontensor.dcp.boxes import Box, boxes_of, covering, volume
from regiontensor.dcp.leaves import ReaderChunk
from regiontensor.planning.destinations import bounds_of
from regiontensor.planning.locate import Locator
from regiontensor.planning.schedule import Output
from regiontensor.regions.blocks import Block, Contents
from regiontensor.regions.deferred import Call, Result, all_blocks
from regiontensor.regions.expressions import flatten
from regiontensor.regions.layout import Shape, layout_of, row_major
from regiontensor.regions.operations import cast
from regiontensor.regions.sources import Chunk, Source
from regiontensor.regions.values import Value

_SLICE = 8 << 20
"""Bytes in a staged box, where the reader can slice: little memory, and still little of the time is Python's."""

_WORTH_AN_ITEM = 64 << 10


class Request(NamedTuple):
    chunk: ReaderChunk
    box: Box
    target: torch.Tensor | Call
    """A view of the destination, or the call whose result the box is."""


class _Placed(Value):
    """Its blocks have the addresses of the destination already."""

    def blocks_at(self, strides: Shape, offset: int = 0) -> list[Block]:
        return self.contents.blocks


def request(
    outputs: list[Output], leaves: Mapping[str, Source], slices: bool, limit: int
) -> tuple[list[Request], list[Output]]:
    """The requests, and the outputs without what those write. Each chunk learns which of its boxes are staged.

    Args:
        slices: Whether the reader reads only the box asked for. If it loads the whole chunk, fewer boxes are better.
        limit: The bytes of the largest staged box.
    """
    locator, limit = Locator(leaves), min(limit, _SLICE) if slices else limit
    placed = []
    for _, value, destination in outputs:
        assert isinstance(destination, torch.Tensor)
        layout, _, _, expanded, ordered = bounds_of(layout_of(destination))
        is_plain = ordered and not (expanded or layout.conjugate or layout.negative)
        blocks = value.blocks_at(layout.strides, layout.offset) if is_plain else value.blocks
        placed.append((destination.detach() if is_plain else None, locator.locate(blocks)))
    written = [block for _, blocks in placed for block in blocks]
    operands = locator.locate(all_blocks(written)[len(written) :])
    uses = Counter([source.origin for block in written + operands for source in block.sources])

    requests, left, staged = [], [], operands
    for (name, value, destination), (tensor, blocks) in zip(outputs, placed):
        own = []
        for block in blocks:
            straight = None if tensor is None else _straight(block, tensor)
            if straight and (uses[straight.chunk] == 1 or (slices and _nbytes(straight) >= _WORTH_AN_ITEM)):
                requests.append(straight)
                own.append(Block(select(block.nest, [0]), ()))
            else:
                staged.append(block)
                own.append(block)
        left.append(
            (name, value if tensor is None else _Placed(value.layout, Contents(own, 0, value.dtype)), destination)
        )
    return requests + _staged(staged, limit, _WORTH_AN_ITEM if slices else math.inf), left


def _nbytes(request: Request) -> int:
    return volume(request.box) * request.chunk.dtype.itemsize


def _straight(block: Block, tensor: torch.Tensor) -> Request | None:
    """The reader's own `copy_` can copy, transpose and cast a box."""
    nest, sources, expression = block
    if len(sources) == 1 and type(chunk := sources[0].origin) is ReaderChunk:
        if [instruction.operation for instruction in flatten(expression, 1)] in ([], [cast(tensor.dtype)]):
            (box, strides), *others = boxes_of(nest, 1, chunk.shape)
            if strides is not None and not others:
                return Request(chunk, box, tensor.as_strided(tuple(map(len, box)), strides, nest.starts[0]))
    return None


def _staged(blocks: list[Block], limit: int, gap: float) -> list[Request]:
    wanted: defaultdict[ReaderChunk, list[Box]] = defaultdict(list)
    for nest, sources, _ in blocks:
        for column, source in enumerate(sources, 1):
            if type(chunk := source.origin) is ReaderChunk:
                wanted[chunk] += [box for box, _ in boxes_of(nest, column, chunk.shape)]
    requests = []
    # Small chunks first: a scale that is there already lets each box of its weight go as soon as it comes.
    for chunk in sorted(wanted, key=lambda chunk: math.prod(chunk.shape) * chunk.dtype.itemsize > limit // 8):
        for box in covering(wanted[chunk], limit // chunk.dtype.itemsize, gap / chunk.dtype.itemsize):
            layout = row_major(tuple(map(len, box)), chunk.dtype)
            call = Call(chunk.index.fqn, None, [], [layout], line="")
            chunk.staged.append(Chunk(tuple([side.start for side in box]), *layout[:2], Result(call, 0)))
            requests.append(Request(chunk, box, call))
    return requests
