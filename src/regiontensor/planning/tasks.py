"""Turning blocks into tasks: what one thread reads, and then computes, in one go."""

import sys
from bisect import bisect
from collections.abc import Iterator
from math import prod
from operator import itemgetter
from typing import NamedTuple

import numpy as np
import torch

from regiontensor.algebra.compress import expand
from regiontensor.algebra.nest import count
from regiontensor.io.file import File, Positions
from regiontensor.io.rows import RowFile
from regiontensor.planning.destinations import Memory
from regiontensor.planning.programs import HOARDED, Program, program
from regiontensor.planning.tiles import Input, Tiling, tiles, tiling_of, transposes
from regiontensor.regions.blocks import Block
from regiontensor.regions.sources import Extent, Source

TILE = 2 << 20
"""Bytes: a tile and its temporaries stay in the cache, and Python's share of its time is small."""

RUN = 8 << 20
"""Bytes read straight into place at once: few calls, yet enough tasks to balance the threads."""

_ALIGNMENT = 64
MOST_SHARED = 4
_MOST_WORKING = 6
"""Tiles shrink where their temporaries would take more than this many, so that enough threads fit the budget."""

_MOST_TARGETS = 256
"""Of one local read. More views of memory, alive at once, would set off Python's cycle collector."""

_WORTH_A_TABLE = (1 << 12, 1 << 18)
"""Elements that pay for a table over one byte, and over two."""

_LONG_ROW = 64 << 10


class Piece(NamedTuple):
    """Blocks of `dtype` elements, whose column 0 is an address in the storage of `memory`."""

    memory: Memory | None
    """None is the staging buffer of the thread."""

    dtype: torch.dtype
    blocks: list[Block]


class _Scratch:
    """The buffer of the thread for bytes that do not go straight into place."""


SCRATCH = _Scratch()
Target = tuple[Memory | _Scratch | None, int, int]
"""A buffer, and an offset and a length in bytes."""


class Transfer(NamedTuple):
    """Runs of `length` bytes, from `position` on and `repeats` apart, that fill `targets` in turn."""

    file: File
    position: int
    length: int
    repeats: tuple[tuple[int, int], ...]
    targets: list[Target]

    @property
    def nbytes(self) -> int:
        return self.length * prod([length for length, _ in self.repeats])


class Tile(NamedTuple):
    memory: Memory | None
    start: int
    tiling: Tiling
    program: Program
    inputs: list[tuple[Source | None, int]]
    """For each read, a source in memory or else the scratch buffer, and the address there in elements."""

    working: int


class Spread(NamedTuple):
    """Run `i` of the scratch buffer becomes run `places[i]` of those that lie end to end from byte `start` on."""

    memory: Memory | None
    start: int
    length: int
    places: Positions


class Task(NamedTuple):
    transfers: list[Transfer]
    tiles: list[Tile]
    scratch: int
    nbytes: int
    """Of the destination."""

    spread: Spread | None = None
    working: int = 0
    """Bytes that computing its tiles takes, besides the scratch buffer."""

    hoards: bool = False
    """Whether those stay with the thread afterwards, since torch allocated them."""


class _Fetch(NamedTuple):
    """What a tile needs from a file, before it has a place in the scratch buffer."""

    order: int
    position: int
    length: int
    repeats: tuple[tuple[int, int], ...]
    nbytes: int
    itemsize: int
    file: File
    tile: Tile
    read: int


Placed = tuple[Memory | None, torch.dtype, Block]
Run = tuple[int, int, int, File, Memory | None, int, torch.dtype, Block]


def tiled_tasks(others: list[Placed], tile_size: int) -> list[Task]:
    found, buffered = [], []
    for memory, dtype, block in others:
        if ordered := _in_file_order(memory, dtype, block, tile_size):
            found += ordered
            continue
        for tile, fetches in _tiles(memory, dtype, block, tile_size):
            size = tile.tiling.size * dtype.itemsize
            if fetches and fetches[0].repeats and tile.program.copies and tile.tiling.in_place:
                _, position, length, repeats, _, itemsize, file, _, _ = fetches[0]
                transfer = Transfer(file, position, length, repeats, [(memory, tile.start * itemsize, size)])
                found.append(Task([transfer], [], 0, size))
            else:
                largest = max(fetches, key=itemgetter(4)) if fetches else (0, 0, 0)
                buffered.append((*largest[:3], size, tile, fetches))
    buffered.sort(key=itemgetter(0, 1))
    return found + list(_buffered_tasks(buffered, tile_size))


def direct_tasks(runs: list[Run]) -> Iterator[Task]:
    """Tasks that read sorted runs straight into place, with one call for those that are neighbours."""
    transfers: list[Transfer] = []
    targets: list[Target] = []
    current: File | None = None
    first = end = size = scratch = 0
    for _, position, length, file, memory, offset, _, _ in runs:
        while length:
            gap = position - end
            # Only a round trip is worth reading what nobody wants.
            continues = file is current and (0 <= gap <= file.gap if file.remote else not gap)
            taken = length if length < RUN else RUN
            full = size + taken > RUN
            continues &= len(targets) < _MOST_TARGETS or file.remote
            if current is not None and (full or not continues):
                transfers.append(Transfer(current, first, end - first, (), targets))
                if full or current.remote:
                    yield Task(transfers, [], scratch, size)
                    transfers, size, scratch = [], 0, 0
            if full or not continues:
                current, first, targets = file, position, []
            elif gap:
                targets.append((SCRATCH, 0, gap))
                scratch = max(scratch, gap)
            targets.append((memory, offset, taken))
            position = end = position + taken
            offset, length, size = offset + taken, length - taken, size + taken
    if current is not None:
        yield Task([*transfers, Transfer(current, first, end - first, (), targets)], [], scratch, size)


def _in_file_order(memory: Memory | None, dtype: torch.dtype, block: Block, tile_size: int) -> list[Task]:
    """Tasks that read shuffled rows in the order of the file, and then spread them. None for any other block."""
    extent = None if block.expression else block.sources[0].origin
    if type(extent) is not Extent or not isinstance(extent.file, RowFile):
        return []
    [(tile, [fetch])] = _tiles(memory, dtype, block, sys.maxsize)
    length, file = fetch.length, extent.file.file
    if not tile.tiling.in_place or len(fetch.repeats) != 1 or length > min(_LONG_ROW, tile_size):
        return []
    positions = extent.file.resolve(expand(fetch.position, fetch.repeats))
    order, found = np.argsort(positions), []
    for first in range(0, len(order), tile_size // length):
        places = order[first : first + tile_size // length]
        starts, size = positions[places], len(places) * length
        targets: list[Target] = [(SCRATCH, 0, size)]
        if (np.diff(starts) == length).all():
            transfer = Transfer(file, int(starts[0]), size, (), targets)
        else:
            transfer = Transfer(RowFile(file, starts, length), 0, length, ((len(places), length),), targets)
        found.append(Task([transfer], [], size, size, Spread(memory, tile.start * dtype.itemsize, length, places)))
    return found


def _tiles(
    memory: Memory | None, dtype: torch.dtype, block: Block, tile_size: int
) -> Iterator[tuple[Tile, list[_Fetch]]]:
    nest, sources, expression = block
    moving = [any(loop.steps[column] for loop in nest.loops) for column in range(1, 1 + len(sources))]
    key_bytes = bisect(_WORTH_A_TABLE, count(nest)) if expression else 0
    code = program(expression, tuple([source.dtype for source in sources]), dtype, key_bytes, tuple(moving))
    extents = [source.origin if type(source.origin) is Extent else None for source in sources]
    inputs = tuple(
        [Input(source.dtype.itemsize, extent and extent.file.gap) for source, extent in zip(sources, extents)]
    )
    whole = tiling_of(nest.loops, inputs)
    if code.copies and extents[0] and not extents[0].file.remote and whole.in_place:
        tile_size *= 4  # runs that are gathered straight into place need not fit the cache
    flipped = [source.itemsize for source, access in zip(inputs, whole.accesses) if access.flips]
    working = code.working + 2 * code.itemsize * transposes(nest) + HOARDED * max(flipped, default=0) + sum(flipped)
    tile_size = max(tile_size * _MOST_WORKING * code.itemsize // max(working, _MOST_WORKING * code.itemsize), 1)
    for starts, tiling in tiles(nest, inputs, code.itemsize, tile_size):
        tile, fetches = Tile(memory, starts[0], tiling, code, [], working * tiling.size), []
        for read, (source, extent, access) in enumerate(zip(sources, extents, tiling.accesses)):
            address, itemsize = starts[1 + read] + access.lowest, source.dtype.itemsize
            tile.inputs.append((source, address))
            if extent is not None:
                repeats = tuple([(length, step * itemsize) for length, step in access.repeats])
                place = id(extent.file), extent.position + address * itemsize, access.run * itemsize, repeats
                fetches.append(_Fetch(*place, access.fetched * itemsize, itemsize, extent.file, tile, read))
        yield tile, fetches


def _buffered_tasks(buffered: list[tuple[int, int, int, int, Tile, list[_Fetch]]], tile_size: int) -> Iterator[Task]:
    """Tasks of sorted tiles. Small tiles go together, and so do tiles that read the same bytes."""
    batch: list[Tile] = []
    fetches: list[_Fetch] = []
    size = cost = 0
    end = (0, 0)
    for order, position, length, nbytes, tile, own in buffered:
        fetched = sum([fetch.nbytes for fetch in own])
        own_cost, limit = max(nbytes, fetched), tile_size
        added = own_cost
        if order == end[0] and position + length // 2 < end[1]:
            limit = MOST_SHARED * max(tile_size, own_cost)
            if not any(fetch.repeats for fetch in own):
                added = max(nbytes, fetched - min(length, end[1] - position))
        waits = own and own[0].file.remote and (order != end[0] or position > end[1] + own[0].file.gap)
        if batch and (waits or cost + added > limit):
            yield _buffered_task(batch, fetches, size)
            batch, fetches, size, cost = [], [], 0, 0
        cost += added if batch else own_cost
        end = max(end, (order, position + length)) if batch else (order, position + length)
        batch.append(tile)
        fetches += own
        size += nbytes
    if batch:
        yield _buffered_task(batch, fetches, size)


def _buffered_task(batch: list[Tile], fetches: list[_Fetch], size: int) -> Task:
    """Give each fetch a place in the scratch buffer, where those that touch share one read."""
    fetches.sort(key=itemgetter(0, 3, 1))
    transfers: list[Transfer] = []
    base = used = 0
    for _, position, length, repeats, nbytes, itemsize, file, tile, read in fetches:
        last = transfers[-1] if transfers else None
        lead = position - last.position if last and last.file is file and last.repeats == repeats else -1
        if last and lead >= 0 and lead % itemsize == 0 and lead <= last.length and not repeats:
            length = nbytes = max(last.length, lead + length)
            position = transfers.pop().position
        elif last and lead == 0 and length == last.length:
            transfers.pop()
        else:
            base, lead = -(-used // _ALIGNMENT) * _ALIGNMENT, 0
        transfers.append(Transfer(file, position, length, repeats, [(SCRATCH, base, nbytes)]))
        used = base + nbytes
        tile.inputs[read] = (None, (base + lead) // itemsize)
    hoards = any(tile.program.allocates or tile.tiling.flips for tile in batch)
    return Task(transfers, batch, used, size, None, max([tile.working for tile in batch]), hoards)
