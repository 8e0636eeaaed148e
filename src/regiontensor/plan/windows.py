"""Destinations that cannot be read into, files and devices, are filled one window of bytes at a time."""

import sys
from collections.abc import Iterable, Iterator
from typing import NamedTuple

from regiontensor.algebra.nest import Nest, coalesce, shift, span
from regiontensor.algebra.split import clip
from regiontensor.plan.destinations import FileRange, Memory
from regiontensor.plan.tasks import Piece
from regiontensor.plan.tiles import transposes
from regiontensor.regions.blocks import Block, Contents
from regiontensor.regions.deferred import Call, calls_of

WINDOW = 4 << 20
_PART = 256 << 10


class DeviceRange(NamedTuple):
    """The elements of a tensor from the row-major address `start` on."""

    memory: Memory
    start: int


class Window(NamedTuple):
    """`pieces` fill the first `nbytes` of the staging buffer, which then go to `destination`."""

    destination: FileRange | DeviceRange
    nbytes: int
    pieces: list[Piece]
    needs: tuple[Call, ...]


def windows(outputs: Iterable[tuple[FileRange | Memory, Contents]], largest: int) -> Iterator[Window]:
    """Windows over row-major contents. Small neighbours in a file share one, if they wait for the same calls."""
    pending: Window | None = None
    for destination, contents in outputs:
        itemsize = contents.dtype.itemsize
        limit = min(WINDOW if contents.size * itemsize <= WINDOW else _worthwhile(contents), largest)
        each = max(limit // itemsize, 1)
        for start in range(0, contents.size, each):
            stop = min(start + each, contents.size)
            nbytes, lead = (stop - start) * itemsize, 0
            place: FileRange | DeviceRange
            if isinstance(destination, Memory):
                place = DeviceRange(destination, start)
            else:
                place = FileRange(destination.output, destination.position + start * itemsize)
                if pending and pending.nbytes + nbytes <= limit and pending.nbytes % itemsize == 0:
                    if pending.destination == (place.output, place.position - pending.nbytes):
                        lead = pending.nbytes
            piece = Piece(None, contents.dtype, _between(contents, start, stop, lead // itemsize))
            needs = calls_of(piece.blocks)
            if pending and lead and needs == pending.needs:
                pending.pieces.append(piece)
                pending = Window(pending.destination, lead + nbytes, pending.pieces, needs)
            else:
                if pending:
                    yield pending
                if lead:
                    piece = Piece(None, contents.dtype, _between(contents, start, stop, 0))
                pending = Window(place, nbytes, [piece], needs)
    if pending:
        yield pending


def _worthwhile(contents: Contents) -> int:
    """A window takes a part of each block that crosses it, and a run from each source row of a transposition."""
    if any(transposes(block.nest) for block in contents.blocks):
        return sys.maxsize
    end = WINDOW // contents.dtype.itemsize
    spans = [span(block.nest, 0) for block in contents.near(range(end))]
    return max(WINDOW, _PART * sum(end in addresses for addresses in spans))


def _between(contents: Contents, start: int, stop: int, base: int) -> list[Block]:
    """The blocks from `start` up to `stop`, moved to begin at `base`."""
    whole = stop - start == contents.size
    return [
        Block(shift(piece, 0, base - start), sources, expression)
        for nest, sources, expression in contents.near(range(start, stop))
        for piece in ((nest,) if whole else _clipped(nest, start, stop))
    ]


def _clipped(nest: Nest, start: int, stop: int) -> list[Nest]:
    return [coalesce(piece) for piece in clip(nest, 0, start, stop)[0]]
