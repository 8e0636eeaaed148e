"""Turning blocks into tasks: what one thread reads, and then computes, in one go."""

from bisect import bisect
from collections.abc import Iterator
from enum import Enum, auto
from operator import itemgetter
from typing import NamedTuple

import numpy as np
import torch

from regiontensor.algebra.nest import Nest, count
from regiontensor.io.file import File, Positions
from regiontensor.planning.destinations import Memory
from regiontensor.planning.programs import HOARDED, Program, program
from regiontensor.planning.tiles import Input, Tiling, cut, rows_of, tiling_of, transposes, with_shared_runs
from regiontensor.regions.blocks import Block
from regiontensor.regions.layout import CPU
from regiontensor.regions.rows import Rows
from regiontensor.regions.sources import Extent, Origin, offsets_of

TILE = 2 << 20
"""Bytes: a tile and its temporaries stay in the cache, and Python's share of its time is small."""

RUN = 8 << 20
"""Bytes of one request to a server: few round trips, yet enough of them to keep many in flight."""

_ALIGNMENT = 64
MOST_SHARED = 4
_MOST_WORKING = 6
"""Tiles shrink where their temporaries would take more than this many, so that enough threads fit the budget."""

_MOST_TARGETS = 256
"""Of one local read. More views of memory, alive at once, would set off Python's cycle collector."""

_WORTH_A_TABLE = (1 << 12, 1 << 18)
"""Elements that pay for a table over one byte, and over two."""

_SHORT_ROW, _LONG_ROW = 1 << 10, 64 << 10


class Own(Enum):
    """The buffers of a thread that bytes are read into."""

    SCRATCH = auto()  # what does not go straight into place
    STAGING = auto()  # a window of a file


Sink = Memory | Own
Placed = tuple[Sink, torch.dtype, Block]
"""A block of elements of that dtype, whose column 0 is an address in the storage of the sink."""

Run = tuple[int, int, int, File, Sink, int, torch.dtype, Block]


class Transfer(NamedTuple):
    """Runs of `length` bytes, at `position` or at `offsets` from there, that fill `targets` in turn."""

    file: File
    position: int
    length: int
    offsets: Positions | None
    targets: list[tuple[Sink, int, int]]
    """Each with an offset and a length in bytes."""

    step: int = 0
    """How far `position` moves with each repeat of the task."""

    @property
    def run_count(self) -> int:
        return 1 if self.offsets is None else len(self.offsets)


class Tile(NamedTuple):
    sink: Sink
    start: int
    tiling: Tiling
    program: Program
    inputs: list[tuple[Origin | None, int]]
    """For each read, an origin that lends its memory or else the scratch buffer, and the address there in elements."""

    steps: tuple[int, ...]
    """How far the start and each address in an origin move with each repeat of the task."""

    working: int


class Scatter(NamedTuple):
    """The task's one transfer is cut into runs of `length` bytes, and run `i` goes to byte `start + places[i]`."""

    sink: Sink
    start: int
    length: int
    places: Positions


class Task(NamedTuple):
    transfers: list[Transfer]
    tiles: list[Tile]
    scratch: int
    nbytes: int
    """Of the destination, for each repeat."""

    working: int = 0
    """Bytes that computing its tiles takes, besides the scratch buffer."""

    repeats: range = range(1)
    scatter: Scatter | None = None


class _Fetch(NamedTuple):
    """What a tile needs from a file, before it has a place in the scratch buffer."""

    order: tuple[int, int, int]
    """Equal for those that may share a read."""

    transfer: Transfer
    nbytes: int
    itemsize: int
    tile: Tile
    read: int


_Fetching = tuple[Tile, list[_Fetch]]


def is_addressable(sink: Sink) -> bool:
    """Whether bytes can be read straight into it."""
    return type(sink) is not Memory or sink.device == CPU


def direct_tasks(runs: list[Run], size: int) -> Iterator[Task]:
    """Tasks of up to `size` bytes that read sorted runs straight into place, with one call for neighbours."""
    transfers: list[Transfer] = []
    targets: list[tuple[Sink, int, int]] = []
    current: File | None = None
    first = end = held = scratch = 0
    for _, position, length, file, sink, offset, _, _ in runs:
        limit = RUN if file.remote else size
        while length:
            gap = position - end
            # Only a round trip is worth reading what nobody wants.
            continues = file is current and (0 <= gap <= file.gap if file.remote else not gap)
            taken = length if length < limit else limit
            full = held + taken > limit
            continues &= len(targets) < _MOST_TARGETS or file.remote
            if current is not None and (full or not continues):
                transfers.append(Transfer(current, first, end - first, None, targets))
                if full or current.remote:
                    yield Task(transfers, [], scratch, held)
                    transfers, held, scratch = [], 0, 0
            if full or not continues:
                current, first, targets = file, position, []
            elif gap:
                targets.append((Own.SCRATCH, 0, gap))
                scratch = max(scratch, gap)
            targets.append((sink, offset, taken))
            position = end = position + taken
            offset, length, held = offset + taken, length - taken, held + taken
    if current is not None:
        yield Task([*transfers, Transfer(current, first, end - first, None, targets)], [], scratch, held)


def tiled_tasks(group: list[Placed], tile_size: int) -> Iterator[Task]:
    """A block that shares its reads with no other makes the tasks of a few tiles, and repeats them."""
    buffered: list[_Fetching] = []
    for placed in group:
        tiler = _Tiler(*placed, tile_size)
        if ordered := tiler.in_file_order(tile_size):
            yield from ordered
            continue
        if len(group) == 1 and (scattered := tiler.scattered()):
            yield from scattered
            continue
        nests = [placed[2].nest]
        if len(group) == 1 and tiler.is_regular and not tiler.gathers:
            nests.clear()
            for nest, times, steps in cut(placed[2].nest, *tiler.limits, MOST_SHARED):
                if times > 1:
                    yield _buffered_task(list(tiler.tiles(nest, steps)), times)
                else:
                    nests.append(nest)
        for tile, fetches in (each for nest in nests for each in tiler.tiles(nest)):
            if tiler.gathers and tile.tiling.in_place and (transfer := fetches[0].transfer).offsets is not None:
                transfer.targets.append((tile.sink, tile.start * fetches[0].itemsize, fetches[0].nbytes))
                yield Task([transfer], [], 0, fetches[0].nbytes)
            else:
                buffered.append((tile, fetches))
    yield from _buffered_tasks(buffered, tile_size)


class _Tiler:
    """How one block is cut and computed."""

    def __init__(self, sink: Sink, dtype: torch.dtype, block: Block, tile_size: int) -> None:
        self._sink, (self._nest, self._sources, expression) = sink, block
        nest, dtypes = self._nest, tuple([source.dtype for source in self._sources])
        moving = [any(loop.steps[column] for loop in nest.loops) for column in range(1, 1 + len(dtypes))]
        key_bytes = bisect(_WORTH_A_TABLE, count(nest)) if expression else 0
        self._program = code = program(expression, dtypes, dtype, key_bytes, tuple(moving))
        self._extents = [each.origin if isinstance(each.origin, Extent) else None for each in self._sources]
        # For each read, the first read of the same stored tensor.
        stored = list(zip(self._extents, dtypes))
        self._firsts = tuple([stored.index(each) if each[0] else read for read, each in enumerate(stored)])
        inputs = tuple(
            [
                Input(each.dtype.itemsize, at.file.gap if at else None, each.slices)
                for each, at in zip(self._sources, self._extents)
            ]
        )
        self._whole = whole = tiling_of(nest.loops, inputs)
        self.is_regular = not any(type(at) is Rows or at.file.remote for at in self._extents if at)
        self._direct = self._extents[0] if code.copies and is_addressable(sink) else None
        self.gathers = bool(self._direct and whole.accesses[0].repeats)
        """Whether some tiles may be runs that go straight into place."""
        flipped = [source.itemsize for source, access in zip(inputs, whole.accesses) if access.flips]
        self._working = code.working + HOARDED * max(flipped, default=0) + sum(flipped)
        if transposes(nest):  # whole rows are cheaper to read, and a tile needs many
            self._working, tile_size = self._working + 2 * code.itemsize, 2 * tile_size
        if self._direct and not self._direct.file.remote and whole.in_place:
            tile_size *= 4  # runs that go straight into place need not fit the cache
        most = _MOST_WORKING * code.itemsize
        self.limits = inputs, code.itemsize, max(tile_size * most // max(self._working, most), 1)
        if any(source.slices for source in inputs):  # codes and their scales are cut alike, and so share their reads
            self.limits = inputs, torch.float32.itemsize, tile_size

    def tiles(self, nest: Nest, steps: tuple[int, ...] = ()) -> Iterator[_Fetching]:
        steps = steps or (0,) * len(nest.starts)
        for starts, loops in (piece for series in cut(nest, *self.limits) for piece in series.nests()):
            tiling = tiling_of(loops, self.limits[0])
            if len(set(self._firsts)) < len(self._firsts) and any(access.repeats for access in tiling.accesses):
                leads = tuple([starts[1 + read] - starts[1 + first] for read, first in enumerate(self._firsts)])
                tiling = with_shared_runs(tiling, self._firsts, leads)
            tile = Tile(self._sink, starts[0], tiling, self._program, [], steps, self._working * tiling.largest)
            fetches = []
            for read, (source, extent, access) in enumerate(zip(self._sources, self._extents, tiling.accesses)):
                address, itemsize = starts[1 + read] + access.lowest, source.dtype.itemsize
                tile.inputs.append((source.origin, address))
                if extent is not None:
                    position, offsets = extent.runs(address, access.repeats, itemsize)
                    step = steps[1 + read] * itemsize
                    transfer = Transfer(extent.file, position, access.run * itemsize, offsets, [], step)
                    order = id(extent.file), id(offsets), step
                    fetches.append(_Fetch(order, transfer, access.fetched * itemsize, itemsize, tile, read))
            yield tile, fetches

    def scattered(self) -> list[Task]:
        """Tasks that read ranges of a file and scatter their rows, if the block only rearranges long rows."""
        found, itemsize = [], self._program.itemsize
        if self._direct is None or self._whole.in_place or rows_of(self._whole, _SHORT_ROW // itemsize) is None:
            return []
        for tile, [fetch] in self.tiles(self._nest):
            if (rows := rows_of(tile.tiling, 1)) is None:
                return []
            fetch.transfer.targets.append((Own.SCRATCH, 0, fetch.nbytes))
            length, places = tile.tiling.shape[-1] * itemsize, offsets_of(rows, itemsize)
            scatter = Scatter(self._sink, tile.start * itemsize, length, places)
            found.append(Task([fetch.transfer], [], fetch.nbytes, fetch.nbytes, scatter=scatter))
        return found

    def in_file_order(self, tile_size: int) -> list[Task]:
        """Tasks that read shuffled rows in the order of the file, and then scatter them. None for any other block."""
        if type(rows := self._direct) is not Rows or not self._whole.in_place:
            return []
        [access], itemsize = self._whole.accesses, self._program.itemsize
        if len(access.repeats) != 1 or (length := access.run * itemsize) > min(_LONG_ROW, tile_size):
            return []
        position, offsets = rows.runs(self._nest.starts[1] + access.lowest, access.repeats, itemsize)
        assert offsets is not None
        order, found = np.argsort(offsets), []
        for first in range(0, len(order), tile_size // length):
            places = order[first : first + tile_size // length]
            starts, size = offsets[places], len(places) * length
            transfer = Transfer(rows.file, position, length, starts, [(Own.SCRATCH, 0, size)])
            if (np.diff(starts) == length).all():
                transfer = transfer._replace(position=position + int(starts[0]), length=size, offsets=None)
            scatter = Scatter(self._sink, self._nest.starts[0] * itemsize, length, places * length)
            found.append(Task([transfer], [], size, size, scatter=scatter))
        return found


def _buffered_tasks(buffered: list[_Fetching], tile_size: int) -> Iterator[Task]:
    """Tasks in the order of the files. Small tiles go together, and so do tiles that read the same bytes."""
    ordered = []
    for fetching in buffered:
        largest = max(fetching[1], key=itemgetter(2)).transfer if fetching[1] else None
        ordered.append(
            (id(largest.file), largest.position, largest.length, fetching) if largest else (0, 0, 0, fetching)
        )
    ordered.sort(key=itemgetter(0, 1))
    batch: list[_Fetching] = []
    cost, end = 0, (0, 0)
    for file, position, length, (tile, own) in ordered:
        nbytes, fetched = tile.tiling.size * tile.program.dtype.itemsize, sum([fetch.nbytes for fetch in own])
        own_cost, limit = max(nbytes, fetched), tile_size
        added = own_cost
        if file == end[0] and position + length // 2 < end[1]:
            limit = MOST_SHARED * max(tile_size, own_cost)
            if all(fetch.transfer.offsets is None for fetch in own):
                added = max(nbytes, fetched - min(length, end[1] - position))
        waits = own and (first := own[0].transfer.file).remote and (file != end[0] or position > end[1] + first.gap)
        if batch and (waits or cost + added > limit):
            yield _buffered_task(batch)
            batch, cost = [], 0
        cost += added if batch else own_cost
        end = max(end, (file, position + length)) if batch else (file, position + length)
        batch.append((tile, own))
    if batch:
        yield _buffered_task(batch)


def _buffered_task(batch: list[_Fetching], times: int = 1) -> Task:
    """Give each fetch a place in the scratch buffer, where those that touch share one read."""
    fetches = sorted([fetch for _, own in batch for fetch in own], key=lambda at: (at.order, at.transfer.position))
    transfers: list[Transfer] = []
    base, used, last_order = 0, 0, None
    for order, (file, position, length, offsets, _, step), nbytes, itemsize, tile, read in fetches:
        lead = position - transfers[-1].position if order == last_order else -1
        if lead >= 0 and lead % itemsize == 0 and lead <= transfers[-1].length and offsets is None:
            length = nbytes = max(transfers[-1].length, lead + length)
            position = transfers.pop().position
        elif lead == 0 and length == transfers[-1].length:
            transfers.pop()
        else:
            base, lead = -(-used // _ALIGNMENT) * _ALIGNMENT, 0
        transfers.append(Transfer(file, position, length, offsets, [(Own.SCRATCH, base, nbytes)], step))
        used, last_order = base + nbytes, order
        tile.inputs[read] = (None, (base + lead) // itemsize)
    tiles = [tile for tile, _ in batch]
    nbytes = sum([tile.tiling.size * tile.program.dtype.itemsize for tile in tiles])
    return Task(transfers, tiles, used, nbytes, max([tile.working for tile in tiles]), range(times))
